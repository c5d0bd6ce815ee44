"""Helpers of the GPU libraries whose results the engines go on to use. These give results of the right shape."""

import importlib
import inspect
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from engine_check.inside.stand_ins import StandIn, announce, named

ActivationType = IntEnum(
    "ActivationType", "Gelu Relu Silu Swiglu Geglu SwigluBias Relu2 SwigluStep GegluTanh Identity Situ"
)


def _same(tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """Stands in for a shuffle of a tensor's elements."""
    return tensor


def _row_order(_: object, tensor: torch.Tensor, *__: Any, **___: Any) -> torch.Tensor:
    return torch.arange(len(tensor), device=tensor.device)


def _packed_scales(scales: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """Four exponents to an integer, in column-major order."""
    return scales.new_empty((*scales.shape[:-2], -(-scales.shape[-1] // 4), scales.shape[-2]), dtype=torch.int32).mT


def _scales_for_rows(sf: torch.Tensor, mn: int, k: int, recipe: tuple[int, ...], *_: Any, **__: Any) -> torch.Tensor:
    return _packed_scales(sf.new_empty((*sf.shape[:-2], mn, -(-k // recipe[-1]))))


def _blocks(tensor: torch.Tensor, width: int) -> torch.Tensor:
    return tensor.reshape(len(tensor), -1, width).transpose(0, 1).contiguous()


def _quantizer(per_byte: int, group: int, dtype: torch.dtype) -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
    def quantize(input: torch.Tensor, *_: Any, alignment: int = 1, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        *rows, width = input.shape
        width += -width % alignment
        values = input.new_empty((*rows, width // per_byte), dtype=dtype)
        return values, input.new_empty((*rows, width // group), dtype=torch.uint8)

    return quantize


def _layout(*_: Any, **__: Any) -> tuple[Any, dict[str, Any]]:
    return named("Layout"), {}


class Kernel:
    """A kernel of Triton or TileLang. Launching it writes nothing."""

    def __init__(self, function: Any) -> None:
        self.fn = function
        self.arg_names = list(inspect.signature(function).parameters)
        self.__name__ = function.__name__
        self.params = ()

    def __getitem__(self, grid: object) -> "Kernel":
        return self

    def __call__(self, *_: Any, **__: Any) -> None:
        announce(f"jit.{self.__name__}")


def _jit(function: Any = None, **_: Any) -> Any:
    return Kernel(function) if function else Kernel


class OneSided(StandIn):
    """FlashInfer's all-to-all over NVLink, which here brings no tokens from other ranks."""

    def __init__(self, _: object, params: Any, backend: Any) -> None:
        super().__init__()
        self.params = params
        self.config = backend

    def dispatch(self, rows: Any, ids: Any, weights: Any, hidden_states_scale: Any = None, **_: Any) -> Any:
        return SimpleNamespace(
            hidden_states=rows, hidden_states_scale=hidden_states_scale, topk_ids=ids, topk_weights=weights
        )


class Wrapped(StandIn):
    """A tensor of `triton_kernels`."""

    def __init__(self, tensor: Any, *_: Any, **__: Any) -> None:
        super().__init__()
        data = tensor if isinstance(tensor, torch.Tensor) else tensor.storage.data
        self.storage = SimpleNamespace(data=data)
        self.shape = data.shape
        self.dtype = data.dtype


def _quantize_by_slot(rows: torch.Tensor, *_: Any) -> tuple[torch.Tensor, ...]:
    """[slot, token, hidden] -> [token, packed hidden, slot]."""
    values, scales = _quantizer(2, 16, torch.uint8)(rows)
    return values.permute(1, 2, 0), scales.view(torch.float8_e4m3fn).permute(1, 2, 0)


def _triton_config(kwargs: dict[str, Any], num_warps: int = 4, num_stages: int = 3, **rest: Any) -> SimpleNamespace:
    return SimpleNamespace(kwargs=kwargs, num_warps=num_warps, num_stages=num_stages, **rest)


FLASHINFER = {
    "ActivationType": ActivationType,
    **dict.fromkeys(("block_scale_interleave", "nvfp4_block_scale_interleave"), lambda scales: scales.flatten()),
    **dict.fromkeys(("shuffle_matrix_a", "shuffle_matrix_sf_a", "reorder_rows_for_gated_act_gemm"), _same),
    **dict.fromkeys(("_maybe_get_cached_w3_w1_permute_indices", "get_w2_permute_indices_with_cache"), _row_order),
    **dict.fromkeys(("fp4_quantize", "nvfp4_quantize"), _quantizer(2, 16, torch.uint8)),
    "mxfp8_quantize": _quantizer(1, 32, torch.float8_e4m3fn),
    "scaled_fp4_grouped_quantize": _quantize_by_slot,
    "convert_to_block_layout": _blocks,
    "get_shuffle_matrix_a_row_indices": lambda tensor, *_: _row_order(None, tensor),
}
DEEP_GEMM = {
    "get_mn_major_tma_aligned_packed_ue8m0_tensor": _packed_scales,
    "get_mn_major_tma_aligned_tensor": _same,
    "transform_sf_into_required_layout": _scales_for_rows,
    "get_mk_alignment_for_contiguous_layout": lambda: 128,
    "get_theoretical_mk_alignment_for_contiguous_layout": lambda *_, **__: 128,
    "get_num_sms": lambda: torch.cuda.get_device_properties(0).multi_processor_count,
}
BY_MODULE: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("flashinfer", "flashinfer.fp4_quantization", "flashinfer.fused_moe"), FLASHINFER),
    **dict.fromkeys(("flashinfer.fused_moe.core", "flashinfer.quantization", "flashinfer.utils"), FLASHINFER),
    **dict.fromkeys(("deep_gemm", "deep_gemm.utils", "deep_gemm.utils.layout"), DEEP_GEMM),
    "flashinfer.moe_ep": {
        "NVLinkOneSidedAlltoAll": OneSided,
        "create_communication": OneSided,
        "MoEEpCommParams": partial(SimpleNamespace, dispatch_bytes_per_token=0),
        "NVLinkOneSidedConfig": SimpleNamespace,
    },
    "tilelang": {"jit": _jit},
    "triton_kernels.tensor": dict.fromkeys(("convert_layout", "wrap_torch_tensor"), Wrapped),
    "triton": {
        "cdiv": lambda a, b: -(-a // b),
        "next_power_of_2": lambda n: 1 << max(n - 1, 0).bit_length(),
        "jit": _jit,
        "Config": _triton_config,
    },
    "triton.backends": {"backends": {"nvidia": SimpleNamespace(driver=StandIn())}},
    "triton_kernels.tensor_details.layout": dict.fromkeys(
        ("make_default_matmul_mxfp4_w_layout", "make_default_matmul_mxfp4_w_scale_layout"), _layout
    ),
}


def install() -> None:
    for module, helpers in BY_MODULE.items():
        vars(importlib.import_module(module)).update(helpers)
