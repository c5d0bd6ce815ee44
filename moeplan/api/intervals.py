"""The intervals of a plan's sizing and goodput, and its chances against its rivals."""

import math
from collections.abc import Iterable, Mapping, Sequence

from costmodel.delivery import Delivery
from optimizer.fleet import Fleet
from optimizer.search import Search
from optimizer.task import Task
from studies.outlook import Outlook, Promised, chances_of_first, outlooks
from studies.rivals import Rival
from studies.shortlist import Goodput, Label, Outcome, Shortlisted


def outlooks_of(task: Task, fleets: Sequence[tuple[Fleet, Delivery]]) -> list[Outlook]:
    return outlooks([Promised(fleet.deployment, delivery.workload, task.slo) for fleet, delivery in fleets])


def gpus_needed(outlook: Outlook, fleet: Fleet, demand: float) -> tuple[int, int | None]:
    """The GPUs needed at the two ends of the interval. Spare instances, such as those for lost nodes, are kept."""
    loads = [min(demand / option.rate, count) for option, count in zip(fleet.options, fleet.counts, strict=True)]
    spare = [count - math.ceil(load - 1e-9) for load, count in zip(loads, fleet.counts, strict=True)]
    return outlook.gpus_needed(loads, spare)


def with_interval(goodput: Goodput, outlook: Outlook, search: Search, lost_nodes: int, capacity: float) -> Goodput:
    """The goodput with its interval, from a short replay of the deployment at each end.

    `capacity` is the requests per second at full load. The goodput's interval ends no higher than that one's.
    """
    from optimizer.replay import Attainment, Simulation

    def rate_at(slow: bool, near: float) -> float:
        if not (deployment := outlook.at_end(slow)):
            return 0.0
        simulation = Simulation(deployment.without(lost_nodes), search.task.traffic.at(near), search.seed)
        return Attainment(simulation, search.task.promise, confirms=False).highest_rate(near)

    rate = goodput.requests_per_s
    low, high = outlook.interval()
    slow_rate = rate_at(slow=True, near=rate * max(low, 0.1))
    fast_rate = min(rate_at(slow=False, near=rate * high), capacity * high)
    return goodput.replace(low=min(slow_rate, rate), high=max(fast_rate, rate))


def shortlisted(outcomes: Mapping[Label, Outcome], compared: Sequence[Outlook], per_gpu: bool) -> list[Shortlisted]:
    """The shortlist's entries. The first is the peak, and each other fleet has the chance that the peak is better."""
    entries = [outcome.shortlisted(label) for label, outcome in outcomes.items()]
    merits = [(entry.goodput or entry).tok_s / (entry.gpus if per_gpu else 1) for entry in entries]
    return [
        entry if entry.pools == entries[0].pools else entry.replace(chance_peak_is_better=chance)
        for entry, chance in zip(entries, chances_of_first(compared, merits), strict=True)
    ]


def mode_chance(task: Task, outlook: Outlook, tok_s: float, others: Iterable[Rival | None]) -> float | None:
    """The chance that the plan delivers more than the best fleet of the other mode, if that has one."""
    rival = next((other for other in others if other), None)
    if rival is None:
        return None
    compared = [outlook, *outlooks_of(task, [(rival.fleet, rival.delivery)])]
    return chances_of_first(compared, [tok_s, rival.delivery.tok_s])[1]
