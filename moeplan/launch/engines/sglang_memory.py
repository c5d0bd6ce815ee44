"""How SGLang is to divide its memory, so that it holds what the plan counts on."""

import math

from costmodel import cache
from costmodel.arrays import one
from costmodel.engine_cache import Pools, page_tokens, pools, prefix_bytes
from costmodel.specs import GIB
from moeplan.launch.process import Options
from moeplan.launch.service import Service, fraction

CONTEXT_GIB = 1  # the CUDA context; --mem-fraction-static is a share of the memory that is free after it


def options(service: Service, context: int) -> Options:
    system, c = service.system, service.pool.candidate(service.workload)
    own, prefixes = _divided(service, context)
    has_states, has_compressors = (kind in system.model.attention_kinds for kind in ("linear", "compressed"))
    by_ratio, gpu_bytes = system.plainest.window_share > 0, system.gpu.memory_bytes

    # Beside linear attention, it allocates the MTP layer's tokens without budgeting for them.
    unbudgeted = own.tokens * one(cache.draft_token_bytes(system, c)) * (has_states and service.mtp_layers > 0)
    static = service.shares.weights + service.shares.cache_allocated - unbudgeted / gpu_bytes
    states = math.floor(own.states) if service.role.prefills else service.requests  # decode adds its further slots
    return {
        "--mem-fraction-static": fraction(static / (1 - CONTEXT_GIB * GIB / gpu_bytes)),
        "--max-mamba-cache-size": has_states and states * service.pool.dp,
        "--swa-full-tokens-ratio": by_ratio and min(1.0, math.ceil(own.window_tokens / own.tokens * 1e5) / 1e5),
        "--swa-prefix-tails": has_compressors and service.role.prefills and not by_ratio and prefixes,
        **_host_cache(service),
    }


def _divided(service: Service, context: int) -> tuple[Pools, int]:
    """The pools with the spare memory shared out, and how many earlier prompts that keeps.

    One request of the context limit comes first. Each prompt then needs its tokens, and a state or a window.
    """
    system, c = service.system, service.pool.candidate(service.workload)
    own, share = Pools(*map(one, pools(system, c))), system.plainest.window_share
    allocated = service.shares.cache_allocated * system.gpu.memory_bytes

    def with_tokens(own: Pools, more: float) -> Pools:
        return own._replace(tokens=own.tokens + more, window_tokens=own.window_tokens + share * more)

    page = one(page_tokens(system, c))
    longest = with_tokens(own, max(context * cache.CACHE_SLACK + 2 * page - own.tokens, 0))
    prompt = service.workload.input_len + service.workload.output_len * service.role.decodes
    prompt_bytes, tail = one(prefix_bytes(system, c, prompt)), cache.window(system) + page
    ends_bytes = own.state_bytes + tail * own.window_token_bytes
    most = min((allocated - own.bytes) / prompt_bytes, (allocated - longest.bytes) / max(ends_bytes, 1))
    prefixes = math.floor(max(most, 0)) * service.role.prefills
    own = own._replace(states=own.states + prefixes, window_tokens=own.window_tokens + prefixes * tail)
    token_bytes = own.token_bytes + share * own.window_token_bytes
    return with_tokens(own, max(allocated - own.bytes, 0) / max(token_bytes, 1)), prefixes


def environment(service: Service, context: int) -> dict[str, int]:
    """A draft's config often names a short context, and the margin may take the limit just past the model's."""
    most = service.system.model.max_context or math.inf
    within_model = context - service.system.engine.unusable_context(service.drafts) <= most
    return (
        {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": 1}
        if within_model and (service.draft_model or context > most)
        else {}
    )


def _host_cache(service: Service) -> Options:
    """Each GPU's process has its own, in whole GB."""
    if not (size := service.pool.host_gib_per_gpu * GIB):
        return {}
    ratio = size / (service.shares.cache_allocated * service.system.gpu.memory_bytes)
    by_ratio = service.support.host_cache_by_ratio
    return {
        "--enable-hierarchical-cache": True,
        "--hicache-size": not by_ratio and max(1, int(size / 1e9)),
        "--hicache-ratio": by_ratio and round(ratio, 2),
        "--hicache-write-policy": "write_through",
    }
