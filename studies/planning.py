"""From a task and a budget to the best fleet, with final placements and a bound on all others."""

from dataclasses import dataclass
from typing import Literal

from costmodel.errors import Infeasible
from costmodel.roles import Mode
from optimizer.diagnosis import diagnose, start
from optimizer.fleet import Fleet
from optimizer.objective import Objective
from optimizer.placer import Effort
from optimizer.progress import Progress
from optimizer.search import Search, mode_of
from optimizer.storage import open_study
from optimizer.task import Budget, Task
from optimizer.trials import Trials

MAX_GAP = 0.01  # a search with trials to spare goes on exhaustively if its optimality gap is wider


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
    search: Search  # with all the placements that it computed
    bound_tok_s: float  # of any fleet in the budget, whatever the objective
    trials: int | None
    exhaustive: bool  # the fleet came from the exhaustive search, not from the trials

    @property
    def mode_tok_s(self) -> dict[Mode, float | None]:
        """The best of each mode that was searched; None where it has no plan."""
        searched = self.search.task.modes
        others = (mode for mode in searched if mode != mode_of(self.fleet))
        fleets = {mode: self.search.of_mode(mode).best_placed_fleet(self.fleet.budget, Effort.QUICK) for mode in others}
        return {mode: fleet.tok_s if (fleet := fleets.get(mode, self.fleet)) else None for mode in searched}


def best_plan(task: Task, budget: Budget, objective: Objective, method: Method) -> Outcome:
    search, trials = start(task, objective, budget), None
    if method.search == "optuna" and (ceiling := search.best_fleet(budget)):
        bound_tok_s = _peak_bound(search, ceiling)
        with open_study(method.storage, method.study, method.fingerprint, method.seed) as study:
            trials = Trials(search, budget, study, method.trials, method.progress).run()
        fleet = search.best_placed_fleet(budget, Effort.FINAL, min_effort=Effort.QUICK)
        if fleet and (trials >= method.trials or ceiling.bound_tok_s <= (1 + MAX_GAP) * objective.score(fleet)):
            return Outcome(fleet, search, max(bound_tok_s, fleet.tok_s), trials, exhaustive=False)
        search = Search.start(task, objective)  # a layout that lost with its quick placement may win with its final
    if not (fleet := search.best_placed_fleet(budget, Effort.FINAL)):
        raise Infeasible(diagnose(search, budget))
    return Outcome(fleet, search, max(_peak_bound(search, fleet), fleet.tok_s), trials, exhaustive=True)


def _peak_bound(search: Search, best: Fleet) -> float:
    """The most output of any fleet, while no placement is a quick one. `best` is the search's own best."""
    if type(search.objective) is Objective and not search.objective.survive:
        return best.bound_tok_s
    return (search.under(Objective()).best_fleet(best.budget) or best).bound_tok_s
