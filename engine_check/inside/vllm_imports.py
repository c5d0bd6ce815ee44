"""What must be in place before the bulk of vLLM is imported."""

import importlib
import os
import sys

import torch


def _choose_cuda() -> None:
    platforms = importlib.import_module("vllm.platforms")
    vars(platforms)["resolve_current_platform_cls_qualname"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    vars(platforms)["_current_platform"] = None  # older releases have chosen already
    cuda = platforms.current_platform
    type(cuda).device_count = classmethod(lambda _: torch.cuda.device_count())
    for name, module in sys.modules.copy().items():
        if name.startswith("vllm.") and "current_platform" in vars(module):
            vars(module)["current_platform"] = cuda


def _inspect_models_here() -> None:
    """vLLM would start a process for it, which has no stand-ins."""
    vars(importlib.import_module("vllm.model_executor.models.registry"))["_run_in_subprocess"] = lambda run: run()


os.environ["VLLM_LOGGING_LEVEL"] = "WARNING"
os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"  # or it looks for them on the network, and does without their kernels
_choose_cuda()
_inspect_models_here()
