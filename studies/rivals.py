"""What other ways to serve would deliver in a plan's budget, at full load."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from costmodel.delivery import Delivery, predict_all
from costmodel.roles import Mode
from optimizer.arrangements import Arrangement
from optimizer.fleet import Fleet, Preference
from optimizer.goal import Goal
from optimizer.judges import deliver
from optimizer.search import Search


class Rival(NamedTuple):
    fleet: Fleet
    delivery: Delivery
    surviving_tok_s: float


@dataclass(frozen=True)
class Rivals:
    search: Search  # at full load
    goal: Goal  # for the plan's budget
    chosen: Rival | None  # the plan; it stands for its own way to serve

    def best(self, allows: Callable[[Arrangement], bool]) -> Rival | None:
        """The best rival among the arrangements that `allows` accepts."""
        if self.chosen and allows(self.search.arrangement_of(self.chosen.fleet)):
            return self.chosen
        if not (fleet := self.search.only(allows).propose_placed(self.goal)):
            return None
        deployments = [fleet.deployment.without(nodes) for nodes in sorted({0, self.goal.lost_nodes})]
        traffic = self.search.task.traffic
        if traffic.requests_differ:
            deliveries = deliver(deployments, traffic, self.search.seed)
        else:  # near enough for a comparison, and it spares most plans the import of Numba
            deliveries = predict_all([(deployment, traffic) for deployment in deployments])
        return Rival(fleet, deliveries[0], deliveries[-1].tok_s)

    def by_mode(self) -> dict[Mode, Rival | None]:
        """The best of each mode that was searched; None where it has no plan."""

        def best(mode: Mode) -> Rival | None:
            return self.best(lambda way: way.mode == mode)

        return {mode: best(mode) for mode in self.search.task.modes}

    def bound_tok_s(self) -> float:
        """The output that no fleet in the budget exceeds, whatever its placements."""
        peak = self.search.at_bounds().propose(Goal(self.goal.budget, Preference()))
        return peak.rate() * self.search.task.traffic.workload.output_len if peak else 0.0
