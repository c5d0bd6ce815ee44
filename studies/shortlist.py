"""A few fleets that answer one question under different objectives, so that a user sees what each gives up."""

from dataclasses import replace
from typing import Literal, Self

from costmodel.specs import Spec
from optimizer.dependable import Dependable
from optimizer.fleet import Fleet
from optimizer.objective import Objective
from optimizer.placer import Effort
from optimizer.search import Search
from optimizer.task import Budget
from optimizer.ties import plainest
from studies.planning import Outcome
from studies.pools import Pool, describe
from studies.prefix_cache import HitSearch
from studies.sizing import budgets_for

Preference = Literal["peak", "dependable"]
Label = Literal["peak", "survive", "dependable", "goodput"]


class NodeLoss(Spec):
    """What the failure of one node costs at worst, since it stops a whole instance."""

    tok_s: float
    share: float

    @classmethod
    def of(cls, fleet: Fleet) -> Self:
        lost = fleet.tok_s - fleet.tok_s_without(1)
        return cls(tok_s=lost, share=lost / fleet.tok_s)


class Shortlisted(Spec):
    label: Label
    gpus: int
    tok_s: float
    surviving_tok_s: float | None
    node_loss: NodeLoss
    pools: list[Pool]


def objectives(survive: int) -> dict[Label, Objective]:
    surviving: dict[Label, Objective] = {"survive": Objective(survive)} if survive else {}
    return {"peak": Objective(), **surviving, "dependable": Dependable(survive)}


def label_of(prefer: Preference, survive: int) -> Label:
    return "survive" if survive and prefer == "peak" else prefer


def with_ties_broken(outcome: Outcome) -> Outcome:
    fleet = plainest(outcome.search, outcome.fleet, Effort.FINAL)
    return replace(outcome, fleet=fleet, bound_tok_s=max(outcome.bound_tok_s, fleet.tok_s))


def shortlist(outcome: Outcome, own: Label, survive: int, demand_tok_s: float | None = None) -> list[Shortlisted]:
    """The outcome under its `own` label, and the others' fleets for the same budget, or sized for the same demand.

    Beside a peak plan they get quick placements, as the front does. Beside any other, the peak must not be understated.
    """
    search, budget = outcome.search, outcome.fleet.budget
    effort = Effort.QUICK if own == "peak" else Effort.FINAL
    found = {
        label: outcome.fleet if label == own else _best(search.under(objective), budget, demand_tok_s, effort)
        for label, objective in objectives(survive).items()
    }
    return [shortlisted(label, fleet, survive) for label, fleet in found.items() if fleet]


def shortlist_by_hits(fleet: Fleet, own: Label, survive: int, search: HitSearch) -> list[Shortlisted]:
    """The same where hits follow from capacity, so that each objective has a hit rate of its own."""
    found = {
        label: fleet if label == own else replace(search, objective=objective).best_fleet()
        for label, objective in objectives(survive).items()
    }
    return [shortlisted(label, fleet, survive) for label, fleet in found.items() if fleet]


def shortlisted(label: Label, fleet: Fleet, survive: int) -> Shortlisted:
    return Shortlisted(
        label=label,
        gpus=fleet.gpus,
        tok_s=fleet.tok_s,
        surviving_tok_s=fleet.tok_s_without(survive) if survive else None,
        node_loss=NodeLoss.of(fleet),
        pools=describe([fleet], [fleet.options[0].space.task.slo])[0],
    )


def _best(search: Search, budget: Budget, demand_tok_s: float | None, effort: Effort) -> Fleet | None:
    """It goes on from the placements of the plan's own search."""

    def best_in(budget: Budget) -> Fleet | None:
        quick = search.best_placed_fleet(budget, Effort.QUICK)
        return quick if effort == Effort.QUICK else search.best_placed_fleet(budget, effort, min_effort=Effort.QUICK)

    if demand_tok_s is None:
        fleet = best_in(budget)
    else:
        fleets = map(best_in, budgets_for(search, budget, demand_tok_s))
        fleet = next((own for own in fleets if own and search.objective.serves(own, demand_tok_s)), None)
    return fleet and plainest(search, fleet, Effort.QUICK)
