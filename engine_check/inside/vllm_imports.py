"""What must be in place before the bulk of vLLM is imported."""

import importlib
import os

import torch


def _choose_cuda() -> None:
    platforms = importlib.import_module("vllm.platforms")
    vars(platforms)["resolve_current_platform_cls_qualname"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    platform = type(platforms.current_platform)
    platform.device_count = classmethod(lambda _: torch.cuda.device_count())


def _inspect_models_here() -> None:
    """vLLM would start a process for it, which has no stand-ins."""
    vars(importlib.import_module("vllm.model_executor.models.registry"))["_run_in_subprocess"] = lambda run: run()


os.environ["VLLM_LOGGING_LEVEL"] = "WARNING"
_choose_cuda()
_inspect_models_here()
