"""How SGLang is to divide its memory, so that it holds what the plan counts on."""

from costmodel.specs import GIB
from moeplan.launch.process import Options
from moeplan.launch.service import Service, fraction

CONTEXT_GIB = 1  # the CUDA context; --mem-fraction-static is a share of the memory that is free after it


def options(service: Service) -> Options:
    shares, free = service.shares, 1 - CONTEXT_GIB / service.system.gpu.memory_gib
    return {
        "--swa-full-tokens-ratio": _window_ratio(service),
        "--mem-fraction-static": fraction((shares.weights + shares.cache_allocated) / free),
        **_host_cache(service),
    }


def environment(service: Service) -> dict[str, int]:
    return {}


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


def _window_ratio(service: Service) -> float | None:
    """The tokens that window layers keep, over those of the other layers."""
    if not (share := service.support.window_share):
        return None
    window = max(a.cache("bf16").window for a in service.system.model.attention)
    return min(1.0, fraction(share + window / service.workload.decode_context))
