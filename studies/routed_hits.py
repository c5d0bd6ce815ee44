"""Cache hits under a router that cannot send a prompt to the cache that has its prefix.

The router of some engines reaches an instance, but not its DP ranks. A fleet then either prefills without DP attention,
or does without the hits. Either may be much faster, so both are tried.
"""

from collections.abc import Callable
from dataclasses import replace

from costmodel.errors import Infeasible
from optimizer.goal import Goal
from optimizer.search import Search
from optimizer.space import router_bars_layouts
from optimizer.task import Task


def with_routed_hits(task: Task, goal: Goal, start: Callable[[Task], Search]) -> Search:
    """The search that promises more: of the layouts whose caches the router reaches, or of all with no hits.

    A trace or conversations are replayed with their own prefixes, so they always get the first.
    """
    is_barred = any(router_bars_layouts(task, system) for system in task.systems.values())
    if not is_barred or task.traffic.requests_differ:
        return start(task)
    without_hits = start(replace(task, traffic=task.traffic.with_hits(0.0)))
    decoding = [sweep for sweep in without_hits.sweeps.values() if not sweep.space.system.role.prefills]
    try:
        with_hits = Search.start(task, without_hits.seed, unchanged=decoding)
    except Infeasible:
        if not _merit(without_hits, goal) and _merit(start(replace(task, trusts_router=True)), goal):
            return start(task)  # only the router is at fault, and this error says so
        return without_hits
    return max(with_hits, without_hits, key=lambda search: _merit(search, goal))


def _merit(search: Search, goal: Goal) -> float:
    """Of the search's best fleet at full load: its score in a budget, or the inverse of its size for a demand."""
    fleet = search.at_full_load().propose(goal)
    if not fleet:
        return 0.0
    return goal.preference.score(fleet) if goal.demand is None else 1 / fleet.budget.total
