"""From a task and a budget to the best fleet, with final placements and a bound on all others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from costmodel.errors import Infeasible
from optimizer.diagnosis import diagnose
from optimizer.fleet.fleet import Fleet
from optimizer.placer import Effort
from optimizer.progress import Progress
from optimizer.search import Arrangement, Mode, arrangements, best_fleet, mode_of, settle
from optimizer.storage import open_study
from optimizer.task import Budget, Task
from optimizer.trials import Search

TOLERANCE = 0.01  # the optimality gap that ends a search with trials to spare


@dataclass(frozen=True)
class Method:
    search: Literal["optuna", "exhaustive"] = "optuna"
    trials: int = 200
    storage: str | None = None
    study: str = "moeplan"
    fingerprint: str = ""  # of the problem, so that a study is never resumed for another
    seed: int = 0
    progress: Progress | None = None


@dataclass(frozen=True)
class Outcome:
    fleet: Fleet
    ways: Sequence[Arrangement]  # with all that the search has learnt
    bound_tok_s: float
    trials: int | None
    mode_tok_s: dict[Mode, float | None]  # the best of each mode that was searched; None where it has no plan


def choose(task: Task, budget: Budget, method: Method) -> Outcome:
    ways = arrangements(task)
    ceiling = best_fleet(ways, budget)
    fleet, trials = None, None
    if ceiling and method.search == "optuna":
        with open_study(method.storage, method.study, method.fingerprint, method.seed) as study:
            trials = Search(ways, budget, study).run(method.trials, method.progress)
        fleet = settle(ways, budget, Effort.FINAL, among=Effort.QUICK)
        if trials < method.trials and (fleet is None or ceiling.bound_tok_s > (1 + TOLERANCE) * fleet.tok_s):
            fleet, ways = None, arrangements(task)  # a layout that lost with its quick placement may win with its final
    if fleet is None:  # the exhaustive search; also where the trials leave too wide a gap
        fleet = ceiling = ceiling and settle(ways, budget, Effort.FINAL)
    if fleet is None or ceiling is None:
        raise Infeasible(diagnose(task, ways, budget))
    return Outcome(fleet, ways, max(ceiling.bound_tok_s, fleet.tok_s), trials, _modes(task, ways, fleet))


def _modes(task: Task, ways: Sequence[Arrangement], chosen: Fleet) -> dict[Mode, float | None]:
    result: dict[Mode, float | None] = {}
    for mode, phase in zip(get_args(Mode), ("decode", "aggregated"), strict=True):
        if phase in task.systems:
            own = [way for way in ways if way.mode == mode]
            fleet = chosen if mode == mode_of(chosen) else settle(own, chosen.budget, Effort.QUICK)
            result[mode] = fleet.tok_s if fleet else None
    return result
