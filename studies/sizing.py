"""The fewest GPUs that meet a demand."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from costmodel.errors import Infeasible
from costmodel.limits import MAX_GPUS
from optimizer.diagnosis import diagnose, smallest_budget
from optimizer.fleet import fluid_tok_s
from optimizer.objective import Objective
from optimizer.option import Menu
from optimizer.placer import Effort
from optimizer.search import Search
from optimizer.task import Budget, Supply, Task
from studies.planning import Method, Outcome, best_plan
from studies.pools import Pool

NEAR_MISS = 0.98  # of the demand; from there a final placement may close the gap


def smallest_plan(task: Task, like: Budget, tok_s: float, objective: Objective, method: Method) -> Outcome:
    """The best fleet in the smallest budget, of the same supplies, that serves `tok_s`.

    The budget is planned afresh, so `--gpus` gives the same plan for it.
    """
    budgets = _budgets(Search.start(task, objective), like, tok_s)
    outcomes = (best_plan(task, budget, objective, method) for budget in budgets)
    return next(outcome for outcome in outcomes if objective.serves(outcome.fleet, tok_s))


def _budgets(search: Search, like: Budget, tok_s: float) -> Iterator[Budget]:
    """The smallest that works with quick placements; then larger ones, should its final plan fall just short."""
    unlimited = like.resized(*(MAX_GPUS for _ in like.supplies))
    if not (smallest := smallest_budget(search, like)):
        raise Infeasible(diagnose(search, unlimited))

    def works(index: int, gpus: int) -> bool:
        budget = like.resized(*sizes[:index], gpus, *sizes[index + 1 :])
        fleet = search.best_placed_fleet(budget, Effort.QUICK)
        if fleet and NEAR_MISS * tok_s <= fleet.tok_s < tok_s:
            fleet = search.best_placed_fleet(budget, Effort.FINAL, min_effort=Effort.QUICK)
        return fleet is not None and search.objective.serves(fleet, tok_s)

    menus = [[search.options(part) for part in own.parts] for own in search.arrangements]
    least_gpus = min(option.gpus for menu in menus for options in menu for option in options)
    steps = [min(supply.gpu.gpus_per_node, least_gpus) for supply in like.supplies]
    floors = [max(_fluid_gpus(menus, supply, tok_s), supply.gpus) for supply in smallest.supplies]
    sizes = [min(MAX_GPUS, int(3 * floor) + 1024) for floor in floors]  # ample, until each supply is sized in turn
    for index, (floor, step) in enumerate(zip(floors, steps, strict=True)):
        sizes[index] = _least(partial(works, index), floor, step)
    for more in range(max(sizes[0] // steps[0], 8)):
        yield like.resized(*(size + more * step for size, step in zip(sizes, steps, strict=True)))
    raise _out_of_reach(2 * sizes[0])


def _fluid_gpus(menus: Sequence[Menu], supply: Supply, tok_s: float) -> float:
    """What a supply's phases would need in fractions of instances."""
    own = ([options for options in menu if options[0].phase in supply.phases] for menu in menus if all(menu))
    return tok_s * MAX_GPUS / max(fluid_tok_s(menu, Budget((supply._replace(gpus=MAX_GPUS),))) for menu in own)


def _least(works: Callable[[int], bool], floor: float, step: int) -> int:
    """The least multiple of `step` that works while the one below it does not; none below `floor` can."""
    low = max(int(floor / step) - 1, 0)  # fails
    stride = max(1, low // 200)
    while not works((high := min(low + stride, MAX_GPUS // step)) * step):
        if high * step > min(MAX_GPUS - step, 8 * floor + 1024):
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
    """The SLOs that keep some pool from a larger batch."""
    return sorted({pool.batch_limited_by for pool in pools} & {"tpot", "ttft"})
