"""The fewest GPUs that meet a demand."""

from collections.abc import Callable, Iterator, Sequence

from costmodel.errors import Infeasible
from costmodel.limits import MAX_GPUS
from optimizer.diagnosis import diagnose, smallest_budget
from optimizer.fleet.counts import fluid_tok_s
from optimizer.fleet.fleet import Fleet
from optimizer.placer import Effort
from optimizer.search import Arrangement, arrangements, settle
from optimizer.task import Budget, Task
from studies.planning import Method, Outcome, choose
from studies.pools import Pool

NEAR_MISS = 0.98  # of the demand; from there a final placement may close the gap


def size(task: Task, tok_s: float, apart: bool, method: Method, also: Callable[[Fleet], bool]) -> Outcome:
    """The best fleet in the smallest budget where it gives `tok_s` and passes `also`.

    With `apart`, prefill has GPUs of its own. The budget is planned afresh, so `--gpus` gives the same plan for it.
    """
    outcomes = (choose(task, budget, method) for budget in _budgets(task, tok_s, apart, also))
    return next(outcome for outcome in outcomes if outcome.fleet.tok_s >= tok_s and also(outcome.fleet))


def _budgets(task: Task, tok_s: float, apart: bool, also: Callable[[Fleet], bool]) -> Iterator[Budget]:
    """The smallest that works with quick placements; then larger ones, should its final plan fall just short."""
    ways = arrangements(task)
    smallest = smallest_budget(ways, apart)
    if smallest is None:
        raise Infeasible(diagnose(task, ways, Budget(MAX_GPUS, MAX_GPUS if apart else None)))

    def works(budget: Budget) -> bool:
        fleet = settle(ways, budget, Effort.QUICK)
        if fleet and NEAR_MISS * tok_s <= fleet.tok_s < tok_s:
            fleet = settle(ways, budget, Effort.FINAL, among=Effort.QUICK)
        return fleet is not None and fleet.tok_s >= tok_s and also(fleet)

    def floor(parts: slice, fewest: int) -> float:
        """The GPUs that these parts would need in fractions of instances."""
        best = max(fluid_tok_s([part.kinds() for part in way.parts[parts]], Budget(MAX_GPUS)) for way in ways)
        return max(tok_s * MAX_GPUS / best, fewest)

    step, own_step = _step(ways, -1), _step(ways, 0)
    if smallest.prefill_gpus:
        own_floor = floor(slice(1), smallest.prefill_gpus)
        ample = min(MAX_GPUS, int(3 * own_floor) + 1024)
        gpus = _least(lambda gpus: works(Budget(gpus, ample)), floor(slice(1, 2), smallest.gpus), step)
        own = _least(lambda own: works(Budget(gpus, own)), own_floor, own_step)
    else:
        gpus, own = _least(lambda gpus: works(Budget(gpus)), floor(slice(2), smallest.gpus), step), None
    for more in range(max(gpus // step, 8)):
        yield Budget(gpus + more * step, own and own + more * own_step)
    raise _out_of_reach(2 * gpus)


def _step(ways: Sequence[Arrangement], index: int) -> int:
    """A node of the GPUs of one part, or less where an instance is smaller."""
    smallest = [kind.gpus for way in ways for part in way.parts for kind in part.kinds()[:1]]
    return min([ways[0].parts[index].sweep.system.gpu.gpus_per_node, *smallest])


def _least(works: Callable[[int], bool], floor: float, step: int) -> int:
    """The least multiple of `step` that works while the one below it does not; none below `floor` can."""
    low = max(int(floor / step) - 1, 0)  # fails
    stride = max(1, low // 200)
    while (high := low + stride) * step > MAX_GPUS or not works(high * step):
        if high * step > min(MAX_GPUS, 8 * floor + 1024):
            raise _out_of_reach(high * step)
        low, stride = high, 2 * stride
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if works(middle * step) else (middle, high)
    return high * step


def _out_of_reach(gpus: int) -> Infeasible:
    return Infeasible(
        f"{min(gpus, MAX_GPUS):,} GPUs do not meet the demand, and more are unlikely to. With --attain, the longest "
        "requests probably miss an SLO even on an idle fleet: plan without it, and `moeplan replay` at a low --rate "
        "shows the --ttft and --slo that they need. Otherwise lower --demand, or drop any --pin."
    )


def binding_slos(pools: Sequence[Pool]) -> list[str]:
    """The SLOs that keep some pool from a heavier load."""
    return sorted({pool.batch_limited_by for pool in pools} & {"tpot", "ttft"})
