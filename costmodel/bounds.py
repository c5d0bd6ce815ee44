"""Ideal bounds: the useful work at data-sheet rates, evenly routed. No fitted coefficient enters them."""

from collections import defaultdict
from typing import NamedTuple

from costmodel import routing
from costmodel.arrays import Values
from costmodel.kernel_time import Op
from costmodel.schedule import Pass
from costmodel.specs import USUAL_FORMATS, WIRE_BYTES, Gpu, MathDtype, Model, WeightDtype

BARE_BYTES: dict[MathDtype, float] = {"bf16": 2.0, "fp8": 1.0, "fp4": 0.5}  # an activation without its scales


class ExpertLayer(NamedTuple):
    """Seconds that one GPU needs for each resource of a layer's shared and routed experts."""

    compute: Values
    weight_read: Values
    communication: Values


def layer_flops(step: Pass) -> dict[str, Values]:
    """FLOPs by operator, for one microbatch on the mean GPU, in the mean layer that has it."""
    flops: dict[str, Values] = defaultdict(float)
    for op in step.ops:
        flops[op.name] += _mean_flops(step, op) * op.layer_share
    return dict(flops)


def token_flops(step: Pass) -> Values:
    """FLOPs of the whole pass, for one token of an instance with data-parallel attention."""
    total = sum(_mean_flops(step, op) * step.calls(op) for op in step.ops)
    return total / (step.work.tokens * step.work.c.microbatches)


def _mean_flops(step: Pass, op: Op) -> Values:
    return op.flops * (step.work.mean_rows / step.work.rows if op.stage == "experts" else 1.0)


def compute_ceiling(step: Pass) -> Values:
    """Tokens per second and GPU, were every FLOP run at the peak of the experts' format."""
    system = step.work.system
    return system.gpu.flops_per_s(system.math_dtype(system.formats.experts)) / token_flops(step)


def exchange_bytes(model: Model, copies: Values, dtype: MathDtype, scales: bool = True) -> Values:
    """Bytes of one dispatch or combine that carries this many copies of tokens."""
    return copies * model.hidden * (WIRE_BYTES if scales else BARE_BYTES)[dtype]


def network_ceiling(model: Model, copies: Values, combine: MathDtype, bytes_per_s: float) -> Values:
    """Tokens per second and GPU, where a token leaves `copies` times in a pass, as bare FP8, and each copy returns."""
    return bytes_per_s / sum(exchange_bytes(model, copies, dtype, scales=False) for dtype in ("fp8", combine))


def reuse_threshold(gpu: Gpu, weights: WeightDtype, math: MathDtype) -> float:
    """Rows per expert above which its arithmetic, 2 FLOPs per weight and row, takes longer than reading it."""
    return USUAL_FORMATS[weights].bytes / 2 * gpu.flops_per_s(math) / gpu.hbm_bytes_per_s


def expert_layer(step: Pass, bytes_per_s: float) -> ExpertLayer:
    """The bounds with every expert read once, and one copy of a token per expert over a link of this speed."""
    w = step.work
    system = step.work.system
    model = step.work.system.model
    math = system.math_dtype(system.formats.experts)
    flops = sum(_mean_flops(step, op) for op in step.ops if op.stage in ("shared", "experts"))
    routed_bytes = w.slots * model.expert_params * system.formats.experts.bytes
    shared_bytes = 3 * model.hidden * model.shared_width * system.formats.shared.bytes
    copies = w.ffn_tokens * routing.copies(model.top_k, w.c.ep)
    return ExpertLayer(
        compute=flops / system.gpu.flops_per_s(math),
        weight_read=(routed_bytes + shared_bytes) / system.gpu.hbm_bytes_per_s,
        communication=sum(exchange_bytes(model, copies, d) for d in (math, system.combine_dtype)) / bytes_per_s,
    )
