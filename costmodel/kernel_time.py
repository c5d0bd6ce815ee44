"""Operators, and the kernel forms that turn their FLOPs and bytes into time.

No share of a peak exceeds 1 and a p-norm is at least its largest term, so no time beats its physical bound.
"""

from typing import Literal, NamedTuple

import numpy as np

from costmodel.candidates import Array
from costmodel.specs.dtypes import WEIGHT_BYTES, WIRE_BYTES, MathDtype, WeightDtype
from costmodel.specs.kernels import Family, Form
from costmodel.work import Work

# `qkv` comes before core attention; `attention` runs from there to the router. A layer of either kind pays `reduce`.
Stage = Literal["qkv", "attention", "shared", "dispatch", "experts", "combine", "reduce", "dense", "head"]

TILE_ROWS = 64  # tensor cores take no less time for fewer rows
STREAMING_SHARE = 0.8  # of peak bandwidth, for elementwise kernels


class Op(NamedTuple):
    """One operator of one microbatch in one layer, on the busiest GPU."""

    name: str
    stage: Stage
    time_s: Array
    fixed_s: Array  # the part of time_s that does not depend on the work
    flops: Array = 0.0
    compute_s: Array = 0.0
    memory_s: Array = 0.0
    on_link: bool = False
    layer_share: float = 1.0  # share of the layers that have it, where they differ in their attention


def _compute_rate(w: Work, form: Form, dtype: MathDtype, slowdown: Array) -> Array:
    share = np.minimum(1.0, form.compute * w.system.kernels.compute_share / slowdown)
    return w.system.gpu.flops_per_s(dtype) * share * w.compute_share


def _memory_rate(w: Work, share: float, slowdown: Array) -> Array:
    return w.system.gpu.hbm_bytes_per_s * np.minimum(1.0, share / slowdown)


def _norm(p: Array, compute_s: Array, memory_s: Array, floor_s: Array = 0.0) -> Array:
    if p is None:
        return np.maximum(compute_s, memory_s)
    if isinstance(p, float) and p == 1.5:  # Hopper's FP8 GEMM; roots take half the time of powers
        total = compute_s * np.sqrt(compute_s) + memory_s * np.sqrt(memory_s) + floor_s * np.sqrt(floor_s)
        return np.square(np.cbrt(total))
    return (compute_s**p + memory_s**p + floor_s**p) ** (1 / p)


def gemm(w: Work, name: str, stage: Stage, m: Array, k: Array, n: Array, weights: WeightDtype, batch: Array = 1) -> Op:
    """`batch` products of [m, k] and [k, n]."""
    parameters = w.system.parameters
    form, dtype = w.system.kernels.form("gemm", w.system.math_dtype(weights))
    row_flops, s_per_byte = 2 * batch * k * n, 1 / _memory_rate(w, form.memory, parameters.gemm_memory)
    compute_s = np.maximum(m, TILE_ROWS) * row_flops * (1 / _compute_rate(w, form, dtype, parameters.gemm_compute))
    row_s = (k * (WIRE_BYTES[dtype] / 2) + n) * (2 * batch * s_per_byte)
    memory_s = row_flops * (WEIGHT_BYTES[weights] / 2 * s_per_byte) + m * row_s
    fixed_s = form.t0_us * 1e-6 * parameters.gemm_latency
    floor_s = k * (
        form.a * 1e-9 * parameters.gemm_latency
    )  # few output tiles cannot fill the GPU, and each walks all of k
    time_s = fixed_s + _norm(form.p, compute_s, memory_s, floor_s)
    return Op(name, stage, time_s, fixed_s, m * row_flops, compute_s, memory_s)


def routed_experts(w: Work) -> Op:
    """Both GEMMs, the activation and the permutation. An all-to-all hands its rows to kernels of their own."""
    system = w.system
    dtype = system.math_dtype(system.precision.experts)
    family: Family = "contiguous_experts" if w.prefill else "masked_experts"
    if dtype not in system.kernels.forms.get(family, ()) or not np.any(w.all_to_all):
        return _experts(w, "fused_experts", dtype)
    wide = _experts(w, family, dtype)
    if np.all(w.all_to_all):
        return wide
    fused = _experts(w, "fused_experts", dtype)
    return Op(
        wide.name, wide.stage, *(np.where(w.all_to_all, a, b) for a, b in zip(wide[2:7], fused[2:7], strict=True))
    )


def _experts(w: Work, family: Family, dtype: MathDtype) -> Op:
    system, parameters, hidden = w.system, w.system.parameters, w.system.model.hidden
    form, dtype = system.kernels.form(family, dtype)
    slower_start, slower_compute, slower_memory = (
        (parameters.fused_latency, parameters.fused_compute, parameters.fused_memory)
        if family == "fused_experts"
        else (parameters.grouped_latency, parameters.grouped_compute, parameters.grouped_memory)
    )
    width = system.model.expert_width * w.c.ep / w.c.gpus
    params = 3 * hidden * width
    tiles = parameters.expert_tile * w.touched
    padded = np.maximum(w.rows + tiles / 2, tiles)  # each expert's last tile is half empty
    compute_s = 2 * params * padded / _compute_rate(w, form, dtype, slower_compute)
    weight_bytes = params * w.touched * WEIGHT_BYTES[system.precision.experts]
    memory_s = weight_bytes * (1 + parameters.narrow_width / width) / _memory_rate(w, form.memory, slower_memory)
    moved = w.rows * (hidden * (WIRE_BYTES[dtype] + 2) + width * (WIRE_BYTES[dtype] + 4))
    if family != "masked_experts":  # scatter from, and gather into, the tokens that this GPU received
        moved = moved + 4 * hidden * np.minimum(w.rows, w.instance_tokens)
    traffic_s = moved * (form.a * parameters.expert_traffic / system.gpu.hbm_bytes_per_s)
    fixed_s = form.t0_us * 1e-6 * slower_start
    # Hot experts wait for arithmetic and cold ones for reads, so uneven routing brings the norm nearer to a sum.
    p = form.p and 1 + (form.p - 1) * (np.where(w.c.balanced, 1.0, parameters.expert_mixing))
    time_s = fixed_s + _norm(p, compute_s, memory_s) + traffic_s
    return Op("routed experts", "experts", time_s, fixed_s, 2 * params * w.rows, compute_s, memory_s + traffic_s)


def core_attention(w: Work, family: Family, dtype: MathDtype, flops: Array, read: Array, padding: Array = 1.0) -> Op:
    """`padding` is how many times its useful FLOPs the kernel executes."""
    parameters = w.system.parameters
    form, dtype = w.system.kernels.form(family, dtype)
    if form.k0:  # short sequences waste more on tile edges; a causal token attends to half its sequence
        padding = padding * (1 + form.k0 / (2 * w.context))
    slowdown = parameters.prefill_attention_compute if w.prefill else parameters.decode_attention_compute
    compute_s = flops * padding / _compute_rate(w, form, dtype, slowdown)
    memory_s = read / _memory_rate(w, form.memory, parameters.attention_memory)
    fixed_s = form.t0_us * 1e-6 * parameters.attention_latency
    time_s = fixed_s + _norm(form.p, compute_s, memory_s)
    return Op("core attention", "attention", time_s, fixed_s, flops, compute_s, memory_s)


def indexer(w: Work, dtype: MathDtype, flops: Array, read: Array) -> Op:
    parameters = w.system.parameters
    form, _ = w.system.kernels.form("indexer", dtype)
    compute_s = flops / _compute_rate(w, form, dtype, parameters.indexer_time)
    memory_s = read / _memory_rate(w, form.memory, parameters.indexer_time)
    fixed_s = (form.t0_us * 1e-6 + 4 * parameters.small_latency) * parameters.indexer_time
    time_s = fixed_s + _norm(form.p, compute_s, memory_s)
    return Op("indexer", "attention", time_s, fixed_s, flops, compute_s, memory_s)


def streaming(w: Work, name: str, stage: Stage, kernels: int, moved: Array, slowdown: Array = None) -> Op:
    """Small kernels that only stream bytes."""
    parameters = w.system.parameters
    memory_s = moved / _memory_rate(w, STREAMING_SHARE, parameters.small_traffic if slowdown is None else slowdown)
    fixed_s = kernels * parameters.small_latency
    return Op(name, stage, fixed_s + memory_s, fixed_s, memory_s=memory_s)
