"""A few fleets that answer one question under different preferences, so that a user sees what each gives up."""

from dataclasses import replace
from typing import Literal, NamedTuple, Self

from costmodel.delivery import Delivery, is_exact
from costmodel.specs import Spec
from optimizer.fleet import Preference
from optimizer.fleet.preference import dependable_discount
from optimizer.goal import Goal
from optimizer.judges import Verdict, deliver
from optimizer.search import Search
from optimizer.ties import plainest
from studies.pools import PoolSummary, describe

Label = Literal["peak", "survive", "dependable", "goodput"]


class NodeLoss(Spec):
    """What the failure of one node costs at worst, since it stops a whole instance."""

    tok_s: float
    share: float


class Goodput(Spec):
    """The rate under --attain. Long replays with fresh seeds kept this share within the SLOs, a little above it."""

    requests_per_s: float
    tok_s: float
    attainment: float
    low: float | None = None  # the low end of the rate's 80% interval, which only the chosen plan has
    high: float | None = None


class Shortlisted(Spec):
    label: Label
    gpus: int
    tok_s: float
    surviving_tok_s: float | None
    node_loss: NodeLoss
    goodput: Goodput | None = None
    chance_peak_is_better: float | None = None  # None where it is the same fleet
    pools: list[PoolSummary]


class Outcome(NamedTuple):
    """A fleet that was chosen, and what its deployment delivers."""

    verdict: Verdict
    delivery: Delivery
    node_loss: NodeLoss
    surviving_tok_s: float | None
    goodput: Goodput | None

    @classmethod
    def of(cls, search: Search, verdict: Verdict, survive: int) -> Self:
        promise = search.task.promise
        deployment = verdict.fleet.deployment
        traffic = search.task.traffic.at(verdict.rate) if promise.share else search.task.traffic
        remains = {nodes: deployment.without(nodes) for nodes in (0, 1, survive)}
        serving = {nodes: left for nodes, left in remains.items() if all(pool.count for pool in left.pools)}
        deliveries = dict(zip(serving, deliver(list(serving.values()), traffic, search.seed), strict=True))
        tok_s = {nodes: deliveries[nodes].tok_s if nodes in serving else 0.0 for nodes in remains}
        lost_tok_s = max(tok_s[0] - tok_s[1], 0.0)
        goodput = None
        if verdict.attainment is not None and not promise.of_idle:
            good_tok_s = verdict.rate * traffic.workload.output_len
            goodput = Goodput(requests_per_s=verdict.rate, tok_s=good_tok_s, attainment=verdict.attainment)
        node_loss = NodeLoss(tok_s=lost_tok_s, share=lost_tok_s / tok_s[0])
        return cls(verdict, deliveries[0], node_loss, tok_s[survive] if survive else None, goodput)

    def shortlisted(self, label: Label) -> Shortlisted:
        return Shortlisted(
            label=label,
            gpus=self.verdict.fleet.gpus,
            tok_s=self.delivery.tok_s,
            surviving_tok_s=self.surviving_tok_s,
            node_loss=self.node_loss,
            goodput=self.goodput,
            pools=describe([self.verdict.fleet], [self.delivery])[0],
        )


def label_of(preference: Preference) -> Label:
    if preference.dependable:
        return "dependable"
    return "survive" if preference.lost_nodes else "peak"


def shortlist(search: Search, goal: Goal) -> dict[Label, Outcome]:
    """The best fleet under each preference that has one. All keep the same promise, in one budget or for one demand."""
    survive = goal.preference.lost_nodes
    strongest = Preference(False, survive)
    dependable = Preference(True, survive)
    found = {}
    for preference in dict.fromkeys([Preference(), strongest, dependable]):
        verdict = search.best(replace(goal, preference=preference))
        if not verdict:
            break
        if not search.judge.replays and is_exact(verdict.fleet.deployment, search.task.traffic):
            verdict = verdict._replace(fleet=plainest(search, verdict.fleet, preference))
        found[label_of(preference)] = Outcome.of(search, verdict, survive)
    if best := found.get(label_of(strongest)):
        found[label_of(strongest)], found["dependable"] = _ranked(best, found.get("dependable", best), goal)
    return found


def _ranked(strongest: Outcome, dependable: Outcome, goal: Goal) -> tuple[Outcome, Outcome]:
    """The strongest and the dependable outcome, by their real figures.

    Each was chosen by beliefs, so one may beat the other at its own aim. It then takes both places.
    """

    def strength(outcome: Outcome) -> float:
        return outcome.verdict.rate if goal.demand is None else 1 / outcome.verdict.fleet.budget.total

    def discounted(outcome: Outcome) -> float:
        return strength(outcome) * dependable_discount(outcome.node_loss.share)

    if strength(dependable) > strength(strongest):
        strongest = dependable
    if discounted(dependable) <= discounted(strongest):
        dependable = strongest
    return strongest, dependable
