"""The routed experts of one layer, on the busiest GPU."""

import numpy as np

from costmodel.kernel_time import Op, compute_rate, memory_rate, p_norm
from costmodel.specs import WIRE_BYTES, Family, MathDtype
from costmodel.work import Work


def routed_experts(w: Work) -> Op:
    """Both GEMMs, the activation and the permutation. An all-to-all hands its rows to kernels of their own."""
    system = w.groups.experts.system
    dtype = system.math_dtype(system.formats.experts)
    family: Family = "contiguous_experts" if w.prefill else "masked_experts"
    if (
        not system.runs_grouped_kernels
        or dtype not in system.kernels.forms.get(family, ())
        or not np.any(w.groups.all_to_all)
    ):
        return _experts(w, "fused_experts", dtype)
    grouped = _experts(w, family, dtype)
    if np.all(w.groups.all_to_all):
        return grouped
    fused = _experts(w, "fused_experts", dtype)
    figures = ("time_s", "fixed_s", "flops", "compute_s", "memory_s")
    return grouped._replace(
        **{f: np.where(w.groups.all_to_all, getattr(grouped, f), getattr(fused, f)) for f in figures}
    )


def _experts(w: Work, family: Family, dtype: MathDtype) -> Op:
    system = w.groups.experts.system
    parameters = system.parameters
    hidden = system.model.hidden
    form, dtype = system.kernels.form(family, dtype)
    slower_start, slower_compute, slower_memory = (
        (parameters.fused_latency, parameters.fused_compute, parameters.fused_memory)
        if family == "fused_experts"
        else (parameters.grouped_latency, parameters.grouped_compute, parameters.grouped_memory)
    )
    width = system.model.expert_width / w.groups.experts.tp
    params = 3 * hidden * width
    tiles = parameters.expert_tile * w.touched
    padded = np.maximum(w.rows + tiles / 2, tiles)  # each expert's last tile is half empty
    compute_s = 2 * params * padded / compute_rate(w, system, form, dtype, slower_compute)
    weight_bytes = params * w.touched * system.formats.experts.bytes
    memory_s = weight_bytes * (1 + parameters.narrow_width / width) / memory_rate(system, form.memory, slower_memory)
    rows = w.rows
    if family == "fused_experts":  # its buffers have a row for every pair of token and expert, here or not
        idle = np.maximum(w.instance_tokens * system.model.top_k - rows, 0) * np.logical_not(w.groups.all_to_all)
        rows = rows + parameters.idle_rows * idle
    moved = rows * (hidden * (WIRE_BYTES[dtype] + 2) + width * (WIRE_BYTES[dtype] + 4))
    if family != "masked_experts":  # scatter from, and gather into, the tokens that this GPU received
        moved = moved + 4 * hidden * np.minimum(w.rows, w.instance_tokens)
    traffic_s = moved * (form.a * parameters.expert_traffic / system.gpu.hbm_bytes_per_s)
    fixed_s = form.t0_us * 1e-6 * slower_start
    # Hot experts wait for arithmetic and cold ones for reads, so uneven routing brings the norm nearer to a sum.
    p = None if form.p is None else 1 + (form.p - 1) * np.where(w.c.balanced, 1.0, parameters.expert_mixing)
    time_s = fixed_s + p_norm(p, compute_s, memory_s) + traffic_s
    return Op("routed experts", "experts", time_s, fixed_s, 2 * params * w.rows, compute_s, memory_s + traffic_s)
