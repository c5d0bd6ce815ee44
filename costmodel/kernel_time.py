"""An operator, and the fitted kernel forms that turn its FLOPs and bytes into time.

No share of a peak exceeds 1 and a p-norm is at least its largest term, so no time beats its physical bound.
"""

from typing import Literal, NamedTuple

import numpy as np

from costmodel.arrays import Values
from costmodel.specs import WIRE_BYTES, Family, Form, MathDtype, WeightFormat
from costmodel.system import System
from costmodel.work import Work

# `qkv` comes before core attention; `attention` runs from there to the router. A layer of either kind pays `reduce`.
Stage = Literal["qkv", "attention", "shared", "dispatch", "experts", "combine", "reduce", "dense", "head", "sends"]

TILE_ROWS = 64  # tensor cores take no less time for fewer rows
STREAMING_SHARE = 0.8  # of peak bandwidth, for elementwise kernels


class Op(NamedTuple):
    """One operator of one microbatch in one layer, on the busiest GPU."""

    name: str
    stage: Stage
    time_s: Values
    fixed_s: Values  # the part of time_s that does not depend on the work
    flops: Values = 0.0
    compute_s: Values = 0.0
    memory_s: Values = 0.0
    on_link: bool = False
    layer_share: float = 1.0  # share of the layers that have it, where they differ in their attention


def compute_rate(w: Work, system: System, form: Form, dtype: MathDtype, slowdown: Values) -> Values:
    share = np.minimum(1.0, form.compute * system.kernels.compute_share / slowdown)
    return system.gpu.flops_per_s(dtype) * share * w.compute_share


def memory_rate(system: System, share: float, slowdown: Values) -> Values:
    return system.gpu.hbm_bytes_per_s * np.minimum(1.0, share / slowdown)


def p_norm(p: Values | None, compute_s: Values, memory_s: Values, floor_s: Values = 0.0) -> Values:
    if p is None:
        return np.maximum(compute_s, memory_s)
    if isinstance(p, float) and p == 1.5:  # Hopper's FP8 GEMM; roots take half the time of powers
        total = compute_s * np.sqrt(compute_s) + memory_s * np.sqrt(memory_s) + floor_s * np.sqrt(floor_s)
        return np.square(np.cbrt(total))
    return (compute_s**p + memory_s**p + floor_s**p) ** (1 / p)


def gemm(
    w: Work, name: str, stage: Stage, m: Values, k: Values, n: Values, weights: WeightFormat, batch: Values = 1
) -> Op:
    """The operator for `batch` products of [m, k] and [k, n]."""
    system = w.groups.attention.system
    parameters = system.parameters
    form, dtype = system.kernels.form("gemm", system.math_dtype(weights))
    s_per_flop = 1 / compute_rate(w, system, form, dtype, parameters.gemm_compute)
    s_per_byte = 1 / memory_rate(system, form.memory, parameters.gemm_memory)
    row_flops = 2 * batch * k * n
    compute_s = np.maximum(m, TILE_ROWS) * (row_flops * s_per_flop)
    row_s = (k * (WIRE_BYTES[dtype] / 2) + n) * (2 * s_per_byte * batch)
    memory_s = row_flops * (weights.bytes / 2 * s_per_byte) + m * row_s
    fixed_s = form.t0_us * 1e-6 * parameters.gemm_latency
    floor_s = k * (form.a * 1e-9 * parameters.gemm_latency)  # few tiles cannot fill the GPU, and each walks all of k
    time_s = fixed_s + p_norm(form.p, compute_s, memory_s, floor_s)
    return Op(name, stage, time_s, fixed_s, m * row_flops, compute_s, memory_s)


def core_attention(w: Work, family: Family, dtype: MathDtype, flops: Values, read: Values, padding: Values = 1.0) -> Op:
    """`padding` is how many times its useful FLOPs the kernel executes."""
    system = w.groups.attention.system
    parameters = system.parameters
    form, dtype = system.kernels.form(family, dtype)
    if form.k0:  # short sequences waste more on tile edges; a causal token attends to half its sequence
        padding = padding * (1 + form.k0 / (2 * w.context))
    slowdown = parameters.prefill_attention_compute if w.prefill else parameters.decode_attention_compute
    compute_s = flops * padding / compute_rate(w, system, form, dtype, slowdown)
    memory_s = read / memory_rate(system, form.memory, parameters.attention_memory)
    fixed_s = form.t0_us * 1e-6 * parameters.attention_latency
    time_s = fixed_s + p_norm(form.p, compute_s, memory_s)
    return Op("core attention", "attention", time_s, fixed_s, flops, compute_s, memory_s)


def indexer(w: Work, dtype: MathDtype, flops: Values, read: Values) -> Op:
    system = w.groups.attention.system
    parameters = system.parameters
    form, _ = system.kernels.form("indexer", dtype)
    compute_s = flops / compute_rate(w, system, form, dtype, parameters.indexer_time)
    memory_s = read / memory_rate(system, form.memory, parameters.indexer_time)
    fixed_s = (form.t0_us * 1e-6 + 4 * parameters.small_latency) * parameters.indexer_time
    time_s = fixed_s + p_norm(form.p, compute_s, memory_s)
    return Op("indexer", "attention", time_s, fixed_s, flops, compute_s, memory_s)


def streaming(w: Work, name: str, stage: Stage, kernels: int, moved: Values, slowdown: Values | None = None) -> Op:
    """Small kernels that only stream bytes."""
    system = w.groups.attention.system
    parameters = system.parameters
    memory_s = moved / memory_rate(system, STREAMING_SHARE, parameters.small_traffic if slowdown is None else slowdown)
    fixed_s = kernels * parameters.small_latency
    return Op(name, stage, fixed_s + memory_s, fixed_s, memory_s=memory_s)
