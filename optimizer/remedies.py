"""What to change so that a question without a plan has one. Every remedy is tried before it is offered."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from constraints import Slo
from costmodel.errors import Infeasible
from costmodel.limits import MAX_GPUS
from costmodel.system import System
from optimizer.budget import Budget
from optimizer.fleet import Fleet, Preference
from optimizer.goal import Goal
from optimizer.reach import quickest
from optimizer.search import Search
from optimizer.space import router_bars_layouts
from optimizer.task import Task

# A limit is one of these, or the name of a pin.
BUDGET, DEMAND, TPOT, TTFT, SURVIVE = "budget", "demand", "tpot", "ttft", "survive"
INSTANCE_GPUS, MARGIN, CONTEXT = "instance GPUs", "memory margin", "room for a long request"
ROUTER = "the reach of the router"
DEMAND_MARGIN = 0.95  # on a replayed rate that is offered as a demand, since sizing for it takes other replays
FOR_DYNAMO = "Give --allow-unconfirmed, and export for Dynamo: the engine's own router misses some caches."


@dataclass(frozen=True)
class Question:
    """Whether a task has a plan at full load: in a budget or, given a demand, in any budget of the same supplies."""

    task: Task
    budget: Budget
    survive: int = 0
    demand: float | None = None  # requests per second
    given_demand: float | None = None  # as --demand gave it, if it did

    @cached_property
    def search(self) -> Search | None:
        try:
            return Search.start(self.task).at_full_load()
        except Infeasible:
            return None

    @cached_property
    def fleet(self) -> Fleet | None:
        capacity = None if self.demand is None else self.demand / self.task.promise.most_load
        goal = Goal(self.budget, Preference(lost_nodes=self.survive), capacity)
        return self.search.propose_placed(goal) if self.search else None

    @property
    def has_plan(self) -> bool:
        return self.fleet is not None

    @property
    def room(self) -> Budget:
        return self.budget if self.demand is None else self.budget.resized(*(MAX_GPUS for _ in self.budget.supplies))

    @property
    def kept_context(self) -> int:
        return max(system.min_context for system in self.task.systems.values())

    @property
    def longest(self) -> int:
        return math.ceil(self.task.traffic.workload.longest)

    @property
    def limits(self) -> list[str]:
        """The limits that were given and could change. A user would rather keep the earlier ones."""
        task = self.task
        given = {
            BUDGET: self.demand is None,
            DEMAND: self.given_demand,
            TPOT: task.slo.tpot_s < math.inf,
            TTFT: task.slo.ttft_s < math.inf,
            SURVIVE: self.survive,
            INSTANCE_GPUS: task.max_instance_gpus,
            MARGIN: any(system.memory_margin > _usual_margin(system) for system in task.systems.values()),
            CONTEXT: self.kept_context > self.longest,
            ROUTER: any(router_bars_layouts(task, system) for system in task.systems.values()),
        }
        pins = [f"{phase}.{field}" for phase, phase_pins in task.pins.items() for field in phase_pins]
        return [limit for limit, applies in given.items() if applies] + pins

    def without(self, limits: Collection[str]) -> Self:
        task = self.with_context(self.longest).task if CONTEXT in limits else self.task
        slo = Slo(math.inf if TPOT in limits else task.slo.tpot_s, math.inf if TTFT in limits else task.slo.ttft_s)
        pins = {
            phase: {field: values for field, values in phase_pins.items() if f"{phase}.{field}" not in limits}
            for phase, phase_pins in task.pins.items()
        }
        largest = None if INSTANCE_GPUS in limits else task.max_instance_gpus
        if MARGIN in limits:
            task = replace(
                task, systems={p: s.replace(memory_margin=_usual_margin(s)) for p, s in task.systems.items()}
            )
        if ROUTER in limits:
            task = replace(task, systems={p: s.replace(allow_unconfirmed=True) for p, s in task.systems.items()})
        return replace(
            self,
            task=replace(task, promise=replace(task.promise, slo=slo), pins=pins, max_instance_gpus=largest),
            survive=0 if SURVIVE in limits else self.survive,
            demand=0.0 if BUDGET in limits or DEMAND in limits else self.demand,
        )

    def with_task(self, **changes: Any) -> Self:
        return replace(self, task=replace(self.task, **changes))

    def with_context(self, tokens: int) -> Self:
        systems = self.task.systems.items()
        return self.with_task(systems={p: s.replace(min_context=tokens, max_context=tokens) for p, s in systems})

    def with_slo(self, **changes: float) -> Self:
        return self.with_task(promise=replace(self.task.promise, slo=replace(self.task.slo, **changes)))


def _usual_margin(system: System) -> float:
    return system.engine.margin_on(system.gpu)


def remedies(question: Question) -> str:
    """The text that follows the cause in an error message."""
    alone = [words for limit in question.limits for words in changes(question, [limit])]
    if alone:
        return _listed("Any one of these gives a plan:", alone)
    limits = question.limits
    if not question.without(limits).has_plan:
        return " No other budget or SLO changes that." if question.search else ""
    for kept in question.limits:
        fewer = [limit for limit in limits if limit != kept]
        if question.without(fewer).has_plan:
            limits = fewer
    size = DEMAND if DEMAND in question.limits else BUDGET  # the quickest layouts may be too large or too slow for it
    together = changes(question, limits) or changes(question, [*limits, size])
    return _listed("No single change gives a plan; together, these do:", together)


def _listed(heading: str, sentences: list[str]) -> str:
    if len(sentences) > 1:
        return "\n  - ".join([f" {heading}", *sentences])
    return "".join(f" {sentence}" for sentence in sentences)


def changes(asked: Question, limits: Collection[str]) -> list[str]:
    """A sentence for each of these limits, with the nearest value that works; none if that gives no plan."""
    changed = asked.without(limits)
    sentences: list[str] = []
    for limit in reversed(asked.limits):
        if limit in limits:
            if not (changed.search and changed.has_plan):
                return []
            if nearest := NEAREST.get(limit):
                changed, sentence = nearest(asked, changed, changed.search)
            else:
                sentence = f"Drop --pin {limit}."
            sentences.insert(0, sentence)
    return sentences if changed.has_plan else []


# Each of these puts a limit back on a question that is free of it, as near as it can to what was asked.
Change = tuple[Question, str]


def _more_gpus(asked: Question, free: Question, search: Search) -> Change:
    budget = free.fleet.budget if free.fleet else asked.budget
    first, *others = budget.supplies
    rest = "".join(f" for {first.phases[0]} and {other.gpus:,} for {other.phases[0]}" for other in others)
    nodes = f", on {first.nodes:,} nodes" if first.nodes > 1 else ""
    unit = "GPUs" if first.gpus > 1 else "GPU"
    words = f"The smallest budget that works is {first.gpus:,} {unit}{rest or nodes}."
    return replace(free, budget=budget, demand=None), words


def _less_demand(asked: Question, free: Question, search: Search) -> Change:
    """The replays of a promise on a share may allow less than the capacity does."""
    best = Search.start(free.task).best(Goal(free.room, Preference(lost_nodes=free.survive)))
    margin = DEMAND_MARGIN if free.task.promise.share else 1.0
    rate = best.rate * margin if best else 0.0
    with_headroom = (asked.demand or 1.0) / (asked.given_demand or 1.0)
    most = _rounded_down(rate / with_headroom)
    words = f"A fleet can serve {most:.12g} requests/s; lower --demand to that."
    return replace(free, demand=most * with_headroom, given_demand=most) if most else asked, words


def _slower_tokens(asked: Question, free: Question, search: Search) -> Change:
    tpot_s = quickest(search, free.room, "tpot_s", free.task.slo, free.survive)
    speed = math.floor(10 / tpot_s) / 10 or _rounded_down(1 / tpot_s)
    words = f"The fastest reachable is {speed:g} tok/s ({np.ceil(tpot_s * 1e5) / 100:g} ms per token)"
    return free.with_slo(tpot_s=tpot_s), f"{words}; lower --slo to that."


def _later_first_token(asked: Question, free: Question, search: Search) -> Change:
    search = free.with_slo(ttft_s=asked.task.slo.ttft_s).search or search  # it tells quick receivers from slow ones
    ttft_ms = np.ceil(quickest(search, free.room, "ttft_s", free.task.slo, free.survive) * 1e3)
    words = f"The shortest reachable TTFT is {ttft_ms:.0f} ms; raise --ttft to that."
    return free.with_slo(ttft_s=ttft_ms / 1e3), words


def _fewer_lost_nodes(asked: Question, free: Question, search: Search) -> Change:
    most = bisect_left(range(1, asked.survive), True, key=lambda nodes: not replace(free, survive=nodes).has_plan)
    return replace(free, survive=most), f"Lower --survive to {most}." if most else "Drop --survive."


def _larger_instances(asked: Question, free: Question, search: Search) -> Change:
    sizes = sorted({int(gpus) for sweep in search.sweeps.values() for gpus in sweep.space.gpus})
    least = sizes[bisect_left(sizes[:-1], True, key=lambda gpus: free.with_task(max_instance_gpus=gpus).has_plan)]
    return free.with_task(max_instance_gpus=least), f"Raise --max-instance-gpus to {least}."


def _shorter_context(asked: Question, free: Question, search: Search) -> Change:
    halves = (asked.kept_context >> times for times in range(1, (asked.kept_context // asked.longest).bit_length()))
    most = next((tokens for tokens in halves if free.with_context(tokens).has_plan), asked.longest)
    words = f"Give --max-context {most}, in place of the room for a request of {asked.kept_context:,} tokens."
    return free.with_context(most), words


NEAREST: dict[str, Callable[[Question, Question, Search], Change]] = {
    BUDGET: _more_gpus,
    DEMAND: _less_demand,
    TPOT: _slower_tokens,
    TTFT: _later_first_token,
    SURVIVE: _fewer_lost_nodes,
    INSTANCE_GPUS: _larger_instances,
    ROUTER: lambda asked, free, search: (free, FOR_DYNAMO),
    CONTEXT: _shorter_context,
    MARGIN: lambda asked, free, search: (free, "Drop --memory-margin."),
}


def _rounded_down(value: float) -> float:
    """The value rounded down to three significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value or 1)) - 2)
    return math.floor(value / unit) * unit
