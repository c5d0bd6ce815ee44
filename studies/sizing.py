"""The fewest GPUs that meet a demand."""

from collections.abc import Callable, Sequence

from costmodel.errors import Infeasible
from costmodel.limits import MAX_GPUS
from optimizer.counting import fluid_tok_s
from optimizer.fleet import Fleet
from optimizer.packings import Effort
from optimizer.search import Arrangement, settle
from optimizer.task import Budget
from studies.pools import Pool

Enough = Callable[[Fleet], bool]


def size(ways: Sequence[Arrangement], tok_s: float, apart: bool, also: Enough | None = None) -> Budget:
    """The smallest budget whose best fleet gives `tok_s` and passes `also`. With `apart`, prefill has its own GPUs."""

    def works(budget: Budget) -> bool:
        fleet = settle(ways, budget, Effort.QUICK)
        if fleet and fleet.tok_s >= 0.98 * tok_s > fleet.tok_s - 0.02 * tok_s:  # a final placement may close the gap
            fleet = settle(ways, budget, Effort.FINAL, among=Effort.QUICK)
        return fleet is not None and fleet.tok_s >= tok_s and (also is None or also(fleet))

    def floor(index: int) -> float:
        """The GPUs that fractions of instances would need, for one part or, with -1 and no `apart`, for all."""
        ample = Budget(MAX_GPUS)
        parts = [[way.parts[index]] if apart else way.parts for way in ways]
        return tok_s * MAX_GPUS / max(fluid_tok_s([part.kinds() for part in own], ample) for own in parts)

    if not apart:
        return Budget(_least(lambda gpus: works(Budget(gpus)), floor(-1), _step(ways, -1)))
    ample_prefill = min(MAX_GPUS, int(3 * floor(0)) + 1024)
    gpus = _least(lambda gpus: works(Budget(gpus, ample_prefill)), floor(-1), _step(ways, -1))
    return Budget(gpus, _least(lambda own: works(Budget(gpus, own)), floor(0), _step(ways, 0)))


def _step(ways: Sequence[Arrangement], index: int) -> int:
    """A node, or less where an instance is smaller."""
    parts = [way.parts[index] for way in ways]
    return min(
        [
            parts[0].sweep.system.gpu.gpus_per_node,
            *(kind.gpus for way in ways for part in way.parts for kind in part.kinds()[:1]),
        ]
    )


def _least(works: Callable[[int], bool], floor: float, step: int) -> int:
    """The least multiple of `step` that works while the one below it does not; none below `floor` can."""
    low = max(int(floor / step) - 1, 0)  # fails
    stride = max(1, low // 200)
    while (high := low + stride) * step > MAX_GPUS or not works(high * step):
        if high * step > min(MAX_GPUS, 8 * floor + 1024):
            raise Infeasible(
                f"{min(high * step, MAX_GPUS):,} GPUs do not meet the demand, and more are unlikely to. Lower --demand "
                "or --attain, or drop a --pin. If the longest prompts miss --ttft even on an idle fleet, loosen it."
            )
        low, stride = high, 2 * stride
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if works(middle * step) else (middle, high)
    return high * step


def binding_slos(pools: Sequence[Pool]) -> list[str]:
    """The SLOs that keep some pool from a heavier load."""
    return sorted({pool.batch_limited_by for pool in pools} & {"tpot", "ttft"})
