"""The lower precisions that a problem's GPUs and engine run, and what each one risks."""

from collections.abc import Iterable

from costmodel.specs import WeightDtype
from costmodel.system import System
from moeplan.documents import tasks
from moeplan.documents.problem import Problem

RISKS = {
    "kv_dtype": "An FP8 cache may lower the quality of answers, above all to long prompts, so test it on your own.",
    "expert_dtype": "Experts in a lower precision need a checkpoint that is quantized so, whose answers may be worse.",
}
BITS: dict[WeightDtype, int] = {"bf16": 16, "fp8": 8, "int8": 8, "nvfp4": 4, "mxfp4": 4, "int4": 4}


def lower_precisions(problem: Problem) -> dict[str, str]:
    """The lowest `kv_dtype` and `expert_dtype` that run, where they are below the problem's. Either goes alone too."""
    systems = list(tasks.systems(problem).values())
    current = systems[0]
    lower: dict[str, str] = {}
    fixed_by_model = any(getattr(attention, "cache_dtype", None) for attention in current.model.attention)
    if current.kv_dtype == "bf16" and not fixed_by_model and _runs(systems, {"kv_dtype": "fp8"}):
        lower["kv_dtype"] = "fp8"
    for dtype in _native_dtypes(current):
        everywhere = all(dtype in _native_dtypes(system) for system in systems)
        if everywhere and BITS[dtype] < BITS[current.precision.experts] and _runs(systems, {"expert_dtype": dtype}):
            return lower | {"expert_dtype": dtype}
    return lower


def _native_dtypes(system: System) -> list[WeightDtype]:
    """The formats below BF16 that the GPU has tensor cores for, lowest first."""
    dtypes: list[WeightDtype] = []
    if system.gpu.fp4_tflops:
        dtypes.append("nvfp4" if system.vendor == "nvidia" else "mxfp4")
    if system.gpu.fp8_tflops:
        dtypes.append("fp8")
    return dtypes


def _runs(systems: Iterable[System], dtypes: dict[str, str]) -> bool:
    """Whether the engine takes these formats in every phase."""
    for system in systems:
        support = system.replace(**dtypes).single_gpu_support
        if system.vendor_fault or support.refuses or (support.unconfirmed and not system.allow_unconfirmed):
            return False
    return True
