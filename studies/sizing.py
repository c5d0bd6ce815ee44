"""The fewest GPUs that meet a demand."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from costmodel.errors import Infeasible
from costmodel.limits import MAX_GPUS
from optimizer.diagnosis import diagnose, start
from optimizer.fleet import fluid_tok_s
from optimizer.objective import Objective
from optimizer.option import Menu
from optimizer.placer import Effort
from optimizer.reach import smallest_budget
from optimizer.remedies import Demand, Question
from optimizer.search import Search
from optimizer.task import Budget, Supply, Task
from studies.planning import Method, Outcome, best_plan
from studies.pools import Pool

NEAR_MISS = 0.98  # of the demand; from there a final placement may close the gap
LARGER_BUDGETS = 12  # tried at most, for an objective that values more than output


def smallest_plan(
    task: Task, like: Budget, tok_s: float, objective: Objective, method: Method, given_demand: float | None = None
) -> Outcome:
    """The best fleet in the smallest budget, of the same supplies, that serves `tok_s`.

    The budget is planned afresh, so `--gpus` gives the same plan for it. `given_demand` is the --demand behind `tok_s`.
    """
    demand = Demand(tok_s, given_demand)
    search = start(task, objective, like, demand)
    for budget in budgets_for(search, like, tok_s):
        if objective.serves((outcome := best_plan(task, budget, objective, method)).fleet, tok_s):
            return outcome
    if Question(task, like, objective.survive, demand).has_plan:
        raise Infeasible("no fleet that was tried meets the demand, though some have the capacity for it.")
    raise Infeasible(diagnose(search, like, demand))


def budgets_for(search: Search, like: Budget, tok_s: float) -> Iterator[Budget]:
    """The one that is worth most with quick placements; then larger ones, should its final plan fall just short."""
    if not (smallest := smallest_budget(search, like)):
        return

    def works(index: int, gpus: int) -> bool:
        budget = like.resized(*sizes[:index], gpus, *sizes[index + 1 :])
        fleet = search.best_placed_fleet(budget, Effort.QUICK)
        if fleet and NEAR_MISS * tok_s <= fleet.surviving_tok_s < tok_s:
            fleet = search.best_placed_fleet(budget, Effort.FINAL, min_effort=Effort.QUICK)
        return fleet is not None and search.objective.serves(fleet, tok_s)

    menus = [[search.options(part) for part in own.parts] for own in search.arrangements]
    least_gpus = min(option.gpus for menu in menus for options in menu for option in options)
    steps = [min(supply.gpu.gpus_per_node, least_gpus) for supply in like.supplies]
    floors = [max(_fluid_gpus(menus, supply, tok_s), supply.gpus) for supply in smallest.supplies]
    pinned = any("instances" in pins for pins in search.task.pins.values())  # only larger instances can then add output
    sizes = [MAX_GPUS if pinned else min(MAX_GPUS, int(8 * floor) + 1024) for floor in floors]  # until each is sized
    for index, (floor, step) in enumerate(zip(floors, steps, strict=True)):
        if not (least := _least(partial(works, index), floor, sizes[index], step)):
            return
        sizes[index] = least

    def larger(more: int) -> Budget:
        return like.resized(*(min(size + more * step, MAX_GPUS) for size, step in zip(sizes, steps, strict=True)))

    first = _worth_most(search, map(larger, range(LARGER_BUDGETS)), tok_s)
    yield from map(larger, range(first, first + max(sizes[0] // steps[0], 8)))


def _worth_most(search: Search, budgets: Iterable[Budget], tok_s: float) -> int:
    """Which of some growing budgets to take: the first, unless the objective would pay more GPUs for a better fleet.

    It pays as large a share in GPUs as it would give up in output.
    """
    objective, best, least_cost = search.objective, 0, math.inf
    for index, budget in enumerate(budgets):
        if budget.total >= least_cost:
            break
        fleet = search.best_placed_fleet(budget, Effort.QUICK)
        if fleet and (index == 0 or objective.serves(fleet, tok_s)):
            cost = budget.total * fleet.surviving_tok_s / objective.score(fleet)
            best, least_cost = (index, cost) if cost < least_cost else (best, least_cost)
    return best


def _fluid_gpus(menus: Sequence[Menu], supply: Supply, tok_s: float) -> float:
    """What a supply's phases would need in fractions of instances."""
    own = ([options for options in menu if options[0].phase in supply.phases] for menu in menus if all(menu))
    return tok_s * MAX_GPUS / max(fluid_tok_s(menu, Budget((supply._replace(gpus=MAX_GPUS),))) for menu in own)


def _least(works: Callable[[int], bool], floor: float, most: int, step: int) -> int | None:
    """The least multiple of `step` up to `most` that works while the one below does not; none below `floor` can."""
    low = max(int(floor / step) - 1, 0)  # fails
    stride = max(1, low // 200)
    while not works((high := min(low + stride, most // step)) * step):
        if high == most // step:
            return None
        low, stride = high, 2 * stride
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if works(middle * step) else (middle, high)
    return high * step


def binding_slos(pools: Sequence[Pool]) -> list[str]:
    """The SLOs that keep some pool from a larger batch."""
    return sorted({pool.batch_limited_by for pool in pools} & {"tpot", "ttft"})
