"""What must be in place before SGLang is imported."""

import importlib.metadata
import importlib.util
import os
from pathlib import Path

import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from engine_check.inside.stand_ins import named

MODELS = ("deepseek_v2", "deepseek_v4", "deepseek_nextn", "glm4_moe", "gpt_oss", "kimi_k25", "minimax_m2", "qwen3_")


def _skip_other_models() -> None:
    spec = importlib.util.find_spec("sglang")
    assert spec and spec.origin
    files = (Path(spec.origin).parent / "srt/models").glob("*.py")
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(f.stem for f in files if not f.stem.startswith(MODELS))


def _report_pinned_versions() -> None:
    """SGLang checks the versions of its kernel libraries. A stand-in has the version that SGLang pins."""
    required = map(Requirement, importlib.metadata.requires("sglang") or ())
    pinned = {canonicalize_name(r.name): pin.version for r in required for pin in r.specifier if pin.operator == "=="}
    installed = importlib.metadata.version

    def version(distribution_name: str) -> str:
        name = canonicalize_name(distribution_name)
        is_stand_in = name.startswith(("sgl-", "sglang-kernel", "flashinfer")) and name in pinned
        return pinned[name] if is_stand_in else installed(distribution_name)

    importlib.metadata.version = version


def _answer_for_nvidia_smi() -> None:
    device = importlib.import_module("sglang.srt.utils.device")
    vars(device)["get_nvgpu_memory_capacity"] = lambda: torch.cuda.mem_get_info()[1] / 2**20
    os.environ["SGLANG_FORCE_CONFIDENTIAL_COMPUTE"] = "0"


def _compile_nothing() -> None:
    os.environ["SGLANG_JIT_DEEPGEMM_PRECOMPILE"] = "0"
    for module in ("sglang.kernels.jit.utils", "sglang.kernels.jit.utils.compile.loader"):
        vars(importlib.import_module(module))["load_jit"] = lambda name, *_, **__: named(f"jit.{name}")()


_skip_other_models()
_report_pinned_versions()
_answer_for_nvidia_smi()
_compile_nothing()
