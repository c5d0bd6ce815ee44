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
    system, c, own = service.system, service.pool.candidate(service.workload), _divided(service, context)
    has_states, gpu_bytes = "linear" in system.model.attention_kinds, system.gpu.memory_bytes
    states = int(one(own.states)) if service.role.prefills else service.requests  # decode adds its further slots itself
    window_ratio = min(1.0, math.ceil(one(own.window_tokens / own.tokens) * 1e5) / 1e5)

    # Beside linear attention, it allocates the MTP layer's tokens without budgeting for them.
    unbudgeted = one(own.tokens * cache.draft_token_bytes(system, c)) * (has_states and service.mtp_layers > 0)
    static = service.shares.weights + service.shares.cache_allocated - unbudgeted / gpu_bytes
    return {
        "--mem-fraction-static": fraction(static / (1 - CONTEXT_GIB * GIB / gpu_bytes)),
        "--max-mamba-cache-size": has_states and states * service.pool.dp,
        "--swa-full-tokens-ratio": window_ratio or None,
        **_state_strategy(service),
        **_host_cache(service),
    }


def _divided(service: Service, context: int) -> Pools:
    """With the spare memory shared out: first for one request of the context limit, and then for earlier prompts.

    Besides its tokens, each of those keeps the state or the window at its end.
    """
    system, c, workload = service.system, service.pool.candidate(service.workload), service.workload
    own, page = pools(system, c), page_tokens(system, c)
    spare = service.shares.cache_allocated * system.gpu.memory_bytes - own.bytes
    for_longest = np.maximum(context / cache.SURE_SHARE + 2 * page - own.tokens, 0) * own.token_bytes

    prompt, tail = workload.input_len + workload.output_len * service.role.decodes, cache.window(system) + page
    end_bytes = own.state_bytes + tail * own.window_token_bytes
    prompts = min(one(spare / prefix_bytes(system, c, prompt)), one(spare - for_longest) / max(one(end_bytes), 1))
    kept = max(math.floor(prompts), 0) * service.role.prefills
    return own._replace(
        tokens=own.tokens + np.maximum(spare - kept * end_bytes, 0) / np.maximum(own.token_bytes, 1),
        window_tokens=own.window_tokens + kept * tail * (cache.window(system) > 0),
        states=own.states + kept,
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
    """Left to itself, it takes pages of one token on Blackwell, which decode does not. 0.5.10 does so everywhere."""
    if "linear" not in service.system.model.attention_kinds or service.on_amd:
        return {}
    is_oldest = service.system.engine.version == "0.5.10"
    if not service.role.prefills:  # 0.5.10 refuses drafts before it sees that decode caches no prefixes
        return {F.NO_PREFIX_CACHE: is_oldest}
    return {"--mamba-scheduler-strategy" if is_oldest else "--mamba-radix-cache-strategy": "extra_buffer"}


def _host_cache(service: Service) -> Options:
    """Each GPU's process has its own, in whole GB."""
    if not (size := service.pool.host_gib_per_gpu * GIB):
        return {}
    ratio = size / (service.shares.cache_allocated * service.system.gpu.memory_bytes)
    by_ratio = service.support.host_cache_by_ratio
    return {
        F.HOST_CACHE: True,
        F.HOST_CACHE_GB: not by_ratio and max(1, int(size / 1e9)),
        F.HOST_CACHE_RATIO: by_ratio and round(ratio, 2),
        "--hicache-write-policy": "write_through",
    }
