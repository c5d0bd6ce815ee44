"""Where one instance's time and memory go."""

from collections import defaultdict

from costmodel.arrays import one
from costmodel.kernel_time import Op
from costmodel.memory import expert_side_memory
from costmodel.serving import Estimates
from costmodel.specs import GIB, Spec
from studies.pools import Cause


class OperatorTime(Spec):
    name: str
    call_us: float  # for one microbatch in one layer
    step_ms: float  # over all its calls in a step, hidden or not
    bound: Cause


class Breakdown(Spec):
    """The time and memory of a prefill pass or a decode step. For an aggregated instance it is the decode step."""

    step_ms: float
    operators: list[OperatorTime]
    causes_ms: dict[str, float]  # adds up to step_ms
    memory_gib: dict[str, float]
    expert_gpu_gib: float | None = None  # where the experts have GPUs of their own; the rest is of an attention GPU


def breakdown(e: Estimates) -> Breakdown:
    """The breakdown of one candidate. Operators of one name in different kinds of layer are merged."""

    def bound(op: Op) -> Cause:
        if op.on_link:
            return "communication"
        if one(op.fixed_s) > max(one(op.compute_s), one(op.memory_s)):
            return "overhead"
        return "compute" if one(op.compute_s) > one(op.memory_s) else "memory_bandwidth"

    named = defaultdict(list)
    for op in e.step.ops:
        if one(op.time_s) > 0:
            named[op.name].append(
                (one(op.time_s * e.step.calibrated * e.step.calls(op)), one(e.step.calls(op)), bound(op))
            )
    operators = []
    for name, parts in named.items():
        total_s = sum(part[0] for part in parts)
        calls = sum(part[1] for part in parts)
        operators.append(
            OperatorTime(name=name, call_us=total_s / calls * 1e6, step_ms=total_s * 1e3, bound=max(parts)[2])
        )
    system = e.step.work.system
    c = e.step.work.c
    return Breakdown(
        expert_gpu_gib=one(expert_side_memory(system, c).total) / GIB if one(c.expert_gpus) else None,
        step_ms=one(e.step.time_s) * 1e3,
        operators=operators,
        causes_ms={cause: one(seconds) * 1e3 for cause, seconds in e.step.causes().items()},
        memory_gib={part: one(size) / GIB for part, size in e.memory._asdict().items()},
    )
