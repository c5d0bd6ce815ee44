"""What must be in place before SGLang is imported."""

import importlib.metadata
import importlib.util
import os
from contextlib import suppress
from pathlib import Path

import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from engine_check.inside.stand_ins import named

MODELS = (
    *("deepseek_v2", "deepseek_v4", "deepseek_nextn", "glm4_moe", "gpt_oss", "kimi_k25", "minimax_m2", "qwen3_"),
    "llama_eagle3",
)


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


def _replace(name: str, value: object, *modules: str) -> None:
    """Sets `name` in those of the modules that this release has."""
    for module in modules:
        with suppress(ModuleNotFoundError):
            vars(importlib.import_module(f"sglang.{module}"))[name] = value


def _memory_mib() -> float:
    """SGLang would ask nvidia-smi."""
    return torch.cuda.mem_get_info()[1] / 2**20


def _compiled(name: str, *_: object, **__: object) -> object:
    return named(f"jit.{name}")()


os.environ.update(SGLANG_JIT_DEEPGEMM_PRECOMPILE="0", SGLANG_FORCE_CONFIDENTIAL_COMPUTE="0")
_skip_other_models()
_report_pinned_versions()
_replace("get_nvgpu_memory_capacity", _memory_mib, "srt.utils.device", "srt.utils.common")
_replace("load_jit", _compiled, "kernels.jit.utils", "kernels.jit.utils.compile.loader")
