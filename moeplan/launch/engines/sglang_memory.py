"""How SGLang is to divide its memory, so that it holds what the plan counts on."""

import math

import numpy as np

from costmodel import cache
from costmodel.arrays import one
from costmodel.engine_cache import Pools, page_tokens, pools, prefix_bytes
from costmodel.specs import GIB
from moeplan.launch.engines.flags import SglangFlag as F
from moeplan.launch.process import Options
from moeplan.launch.service import Service, fraction

CONTEXT_GIB = 1  # the CUDA context; --mem-fraction-static is a share of the memory that is free after it


def options(service: Service, context: int) -> Options:
    system = service.system
    candidate = service.pool.candidate(service.workload)
    divided = _divided(service, context)
    has_states = "linear" in system.model.attention_kinds
    gpu_bytes = system.gpu.memory_bytes
    # Decode adds its further slots itself.
    states = int(one(divided.states)) if service.role.prefills else service.requests
    window_ratio = min(1.0, math.ceil(one(divided.window_tokens / divided.tokens) * 1e5) / 1e5)

    # Beside linear attention, it allocates the MTP layer's tokens without budgeting for them.
    unbudgeted = 0.0
    if has_states and service.mtp_layers > 0:
        unbudgeted = one(divided.tokens * cache.draft_token_bytes(system, candidate))
    static = service.shares.weights + service.shares.cache_allocated - unbudgeted / gpu_bytes
    return {
        "--mem-fraction-static": fraction(static / (1 - CONTEXT_GIB * GIB / gpu_bytes)),
        "--max-mamba-cache-size": states * service.pool.dp if has_states else None,
        "--swa-full-tokens-ratio": window_ratio or None,
        **_state_strategy(service),
        **_host_cache(service),
    }


def _divided(service: Service, context: int) -> Pools:
    """The cache's pools with the spare memory shared out: for one request of the context limit, then earlier prompts.

    Besides its tokens, each of those keeps the state or the window at its end.
    """
    system = service.system
    candidate = service.pool.candidate(service.workload)
    workload = service.workload
    needed = pools(system, candidate)
    page = page_tokens(system, candidate)
    spare = service.shares.cache_allocated * system.gpu.memory_bytes - needed.bytes
    for_longest = np.maximum(context / cache.SURE_SHARE + 2 * page - needed.tokens, 0) * needed.token_bytes

    prompt = workload.input_len + (workload.output_len if service.role.decodes else 0)
    tail = cache.window(system) + page
    end_bytes = needed.state_bytes + tail * needed.window_token_bytes
    prompts = min(
        one(spare / prefix_bytes(system, candidate, prompt)), one(spare - for_longest) / max(one(end_bytes), 1)
    )
    kept = max(math.floor(prompts), 0) if service.role.prefills else 0
    return needed._replace(
        tokens=needed.tokens + np.maximum(spare - kept * end_bytes, 0) / np.maximum(needed.token_bytes, 1),
        window_tokens=needed.window_tokens + (kept * tail if cache.window(system) > 0 else 0),
        states=needed.states + kept,
    )


def environment(service: Service, context: int) -> dict[str, int]:
    """A draft's config often names a short context, and the margin may take the limit just past the model's."""
    most = service.system.model.max_context or math.inf
    within_model = context - service.system.engine.unusable_context(service.drafts) <= most
    switches = {
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": within_model and (service.draft_model or context > most),
        "SGLANG_ENABLE_SPEC_V2": service.drafts and "--mamba-scheduler-strategy" in _state_strategy(service),
        "SGLANG_DISAGG_STAGING_BUFFER": service.system.stages_transfers,
    }
    return {name: 1 for name, is_on in switches.items() if is_on}


def _state_strategy(service: Service) -> Options:
    """How the states of linear attention are cached.

    Left to itself, SGLang takes pages of one token on Blackwell, which decode does not. 0.5.10 does so everywhere.
    """
    if "linear" not in service.system.model.attention_kinds or service.on_amd:
        return {}
    is_oldest = service.system.engine.version == "0.5.10"
    if not service.role.prefills:  # 0.5.10 refuses drafts before it sees that decode caches no prefixes
        return {F.NO_PREFIX_CACHE: is_oldest}
    return {"--mamba-scheduler-strategy" if is_oldest else "--mamba-radix-cache-strategy": "extra_buffer"}


def _host_cache(service: Service) -> Options:
    """The options of the host cache. Each GPU's process has its own, in whole GB."""
    size = service.pool.host_gib_per_gpu * GIB
    if not size:
        return {}
    ratio = size / (service.shares.cache_allocated * service.system.gpu.memory_bytes)
    by_ratio = service.support.host_cache_by_ratio
    return {
        F.HOST_CACHE: True,
        F.HOST_CACHE_GB: None if by_ratio else max(1, int(size / 1e9)),
        F.HOST_CACHE_RATIO: round(ratio, 2) if by_ratio else None,
        "--hicache-write-policy": "write_through",
    }
