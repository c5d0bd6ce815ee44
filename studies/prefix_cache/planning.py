"""The hit rate to plan with. It follows from the fleet's capacity, and the best fleet follows from it.

A hit rate takes a capacity. That sets the fewest instances of each layout (`Task.prefix_tokens`) and, for a trace past
its own rate, caps their request rate (`Task.retention`). Within that, the usual search weighs layouts and counts.
What is left to choose is the hit rate: a quick count proposes it, and each fleet that is found proposes the next.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Floats, Ints, one
from costmodel.candidates import Candidates
from costmodel.errors import Infeasible
from costmodel.roles import MODES, Mode
from optimizer.fleet import Fleet
from optimizer.objective import Objective
from optimizer.option import Option, candidates_of
from optimizer.placer import Effort
from optimizer.search import Arrangement, Part, Search, mode_of
from optimizer.space import Space
from optimizer.task import Budget, Task
from studies.planning import Outcome
from studies.pools import describe
from studies.prefix_cache.curve import HitCurve
from studies.prefix_cache.summary import capacity_tokens
from studies.sizing import budgets_for

COARSE, FINE = 81, 801  # hit rates that are tried for all leading layouts, and for one fleet
LEADING_AT = 5  # hit rates at which all layouts are scored
SEARCHES = 5
SETTLED = 0.005  # of the share that misses, and of the request rate


class Point(NamedTuple):
    rate: float  # requests per second
    gpus: float  # under a demand; else 0
    hit: float

    @property
    def merit(self) -> tuple[float, float, float]:
        return self.rate, -self.gpus, self.hit


class Planned(NamedTuple):
    task: Task
    fleet: Fleet | None = None  # with quick placements
    bound_tok_s: float = 0.0  # of fractions of instances in the budget, at any hit rate; 0 where the search's own holds


@dataclass(frozen=True)
class HitSearch:
    task: Task  # with the hits of a cache that never evicts
    curve: HitCurve
    budget: Budget
    objective: Objective
    demand: float | None  # requests per second
    allows: Callable[[Arrangement], bool] = bool
    _searches: dict[tuple[Mode, float | None], Search] = field(default_factory=dict)  # shared by copies of this

    def best(self) -> Planned:
        """Of all modes. Where even the ceiling has no plan, the search that follows will say why."""
        if not (found := [planned for mode in self.task.modes if (planned := self._in_mode(mode))]):
            return Planned(self._at(None))
        best = max(found, key=lambda planned: self._merit(planned.fleet))
        if not best.fleet:
            raise Infeasible(
                "the SLOs can be met only with more cache hits than the fleet has room for. "
                "Raise --host-cache-gib or the budget, or loosen --ttft."
            )
        return best._replace(bound_tok_s=max(planned.bound_tok_s for planned in found))

    def best_fleet(self) -> Fleet | None:
        with suppress(Infeasible):
            return self.best().fleet
        return None

    def beside(self, chosen: Fleet, allows: Callable[[Arrangement], bool]) -> Fleet | None:
        """The best of some arrangements in that fleet's budget, at its own hit rate."""
        return replace(self, budget=chosen.budget, demand=None, allows=allows).best_fleet()

    def mode_tok_s(self, chosen: Fleet) -> dict[Mode, float | None]:
        """The best of each mode; None where it has no plan."""

        def best(mode: Mode) -> Fleet | None:
            return chosen if mode == mode_of(chosen) else self.beside(chosen, lambda own: own.mode == mode)

        return {mode: fleet.tok_s if (fleet := best(mode)) else None for mode in self.task.modes}

    def _in_mode(self, mode: Mode) -> Planned | None:
        """None if it has no fleet even with an endless cache."""
        try:
            search = self._search(mode, None)
        except Infeasible:
            return None
        if not (ample := self._fleet(search)):
            return None
        tried, top = dict[float, Fleet | None](), self.curve.ceiling
        if self._settled(ample) == top:
            tried[top] = self._fleet(self._search(mode, top))
            (score, spare), (most, most_spare) = self._merit(tried[top]), self._merit(ample)
            if score >= most * (1 - SETTLED) and spare >= most_spare:
                return Planned(self._at(top), tried[top])
        whole, fluid = self._counted(search)
        queue = [point.hit for point in (whole, fluid) if point.rate]
        while queue and len(tried) < SEARCHES:
            hit = queue.pop(0)
            if not any(math.isclose(1 - hit, 1 - other, rel_tol=SETTLED) for other in tried):
                tried[hit] = fleet = self._fleet(self._search(mode, hit))
                queue[:0] = [self._settled(fleet)] if fleet else []
        hit = max(tried, key=lambda hit: (self._merit(tried[hit]), hit), default=top)
        return Planned(
            self._at(hit), tried.get(hit), 0.0 if self.demand else fluid.rate * self.task.workload.output_len
        )

    def _search(self, mode: Mode, hit: float | None) -> Search:
        if (mode, hit) not in self._searches:
            task = replace(self._at(hit), systems={role.phase: self.task.systems[role.phase] for role in MODES[mode]})
            sweeps = {} if hit is None else self._search(mode, None).sweeps
            unchanged = {phase: sweep for phase, sweep in sweeps.items() if not _prefills(sweep.space)}
            self._searches[mode, hit] = Search.start(task, self.objective, unchanged)
        search = self._searches[mode, hit].under(self.objective)
        return replace(search, arrangements=list(filter(self.allows, search.arrangements)))

    def _at(self, hit: float | None) -> Task:
        """Without a hit rate, as if nothing were ever evicted."""
        tokens = 0.0 if hit is None else one(self.curve.tokens_for(hit, 0.0))
        workload = self.curve.workload(self.task.workload, self.curve.ceiling if hit is None else hit)
        return replace(self.task, workload=workload, prefix_tokens=tokens, retention=tokens / self.curve.own_rate)

    def _merit(self, fleet: Fleet | None) -> tuple[float, float]:
        if not fleet:
            return 0.0, 0.0
        score = self.objective.score(fleet)
        return (self.demand, -fleet.gpus * (fleet.surviving_tok_s / score)) if self.demand else (score, 0.0)

    def _hits(self, count: int) -> Floats:
        """In equal ratios of the tokens that are left to compute."""
        return np.append(1 - np.geomspace(1, 1 - self.curve.ceiling, count)[:-1], self.curve.ceiling)

    def _fleet(self, search: Search) -> Fleet | None:
        budget: Budget | None = self.budget
        if self.demand:
            budget = next(budgets_for(search, self.budget, self.demand * self.task.workload.output_len), None)
        return search.best_placed_fleet(budget, Effort.QUICK) if budget else None

    def _settled(self, fleet: Fleet) -> float:
        """The hit rate at which this fleet sustains the most, of those that its capacity allows."""
        hits, options = self._hits(FINE), [o for o in fleet.options if _prefills(o.space)]
        rates, tokens = self._by_hit(options[0].space, candidates_of(options), hits)
        gpus = np.array([option.gpus * fleet.counts[option] for option in options])
        left = np.maximum(gpus - self._lost_gpus(options[0].space, np.array([option.gpus for option in options])), 1)
        decoded = [tok_s for phase, tok_s in fleet.phase_tok_s.items() if phase != options[0].phase]
        rates = np.minimum(left @ rates, min(decoded, default=np.inf) / self.task.workload.output_len)
        rates = np.minimum(rates, self.curve.most_rate(hits, left @ tokens))
        rates = np.minimum(rates, self.demand or np.inf)
        return float(hits[np.flatnonzero(rates == rates.max())[-1]])

    def _lost_gpus(self, space: Space, gpus: Floats) -> Floats:
        """With the nodes that must be survived, for instances of these sizes."""
        return self.objective.survive * np.maximum(gpus, space.system.gpu.gpus_per_node)

    def _counted(self, search: Search) -> tuple[Point, Point]:
        """The best with one layout for each phase and no racks: in whole instances, and in fractions of them."""
        points = zip(*(self._counted_for(own.prefilling, own.decoding) for own in search.arrangements), strict=True)
        whole, fluid = (max(own, key=lambda point: point.merit) for own in points)
        return whole, fluid

    def _counted_for(self, prefilling: Part, decoding: Part) -> tuple[Point, Point]:
        hits, space = self._hits(COARSE), prefilling.space
        leaders, decoders = self._leaders(prefilling), self._affordable(decoding)
        rates, tokens = self._by_hit(space, prefilling.sweep.candidates(leaders), hits)
        decoded = decoding.sweep.tok_s_per_gpu[decoders] / self.task.workload.output_len
        if not (rates.any() and decoded.any()):
            return Point(0.0, 0.0, 0.0), Point(0.0, 0.0, 0.0)

        def gpus_for(rate: float, whole: bool) -> tuple[Floats, float]:
            """For the prefilling phase, [hit], and the other. Fractions hold the hit rate below, to give a bound."""

            def least(need: Floats, own: Space, sizes: Floats) -> Floats:
                return (np.ceil(need / sizes) * sizes + self._lost_gpus(own, sizes) if whole else need).min(axis=0)

            holding = self.curve.tokens_for(hits if whole else np.append(0, hits[:-1]), rate) / np.maximum(tokens, 1e-9)
            need = np.maximum(rate / np.maximum(rates, 1e-12), holding)
            other = decoding is not prefilling and least(rate / decoded, decoding.space, decoding.space.gpus[decoders])
            return least(need, space, space.gpus[leaders, None]), float(other)

        def point(whole: bool) -> Point:
            def fits(rate: float) -> bool:
                own, other = gpus_for(rate, whole)
                gpus = {decoding.space.phase: other} | {space.phase: own.min()}
                return all(sum(gpus.get(phase, 0) for phase in s.phases) <= s.gpus for s in self.budget.supplies)

            rate, too_high = self.demand or 0.0, self.demand or rates.max() * self.budget.total
            while too_high - rate > 1e-4 * too_high > 1e-12:
                rate, too_high = (middle, too_high) if fits(middle := (rate + too_high) / 2) else (rate, middle)
            own, other = gpus_for(rate, whole)
            return Point(rate, own.min() + other if self.demand else 0, float(hits[own.argmin()]))

        return point(whole=True), point(whole=False)

    def _affordable(self, part: Part) -> Ints:
        most = np.inf if self.demand else self.budget.of(part.space.phase).gpus
        return part.rows[(part.space.gpus[part.rows] <= most) & (part.sweep.batch[part.rows] > 0)]

    def _leaders(self, part: Part) -> Ints:
        """The layouts that no other of their size beats in both speed and capacity, at some hit rate."""
        rows, leaders = self._affordable(part), [np.zeros(0, int)]
        each, sizes = (
            self._by_hit(part.space, part.sweep.candidates(rows), self._hits(LEADING_AT).clip(1e-3)),
            part.space.gpus[rows],
        )
        for rates, tokens in zip(*map(np.transpose, each), strict=True):
            order = np.lexsort((-tokens, -rates, sizes))
            rising = np.maximum.accumulate((tokens + sizes * (tokens.max(initial=0) + 1))[order])
            leaders.append(rows[order[np.unique(rising, return_index=True)[1]]])
        return np.unique(np.concatenate(leaders))

    def _by_hit(self, space: Space, c: Candidates, hits: Floats) -> tuple[Floats, Floats]:
        """Requests per second, and tokens of capacity; both per GPU, [layout, hit]."""
        if not (layouts := len(c)):
            return np.zeros((0, len(hits))), np.zeros((0, len(hits)))
        row, hit = np.repeat(np.arange(layouts), len(hits)), np.tile(hits, layouts)
        c = c[row].replace(new_len=self.task.workload.input_len * (1 - hit), **self.curve.contexts_at(hit))
        batcher = replace(space.batcher, retention=0.0)
        batch, tok_s = batcher.max_batch(c, self.task.slo)
        tokens = batcher.prefix_tokens(c, batch)
        rates = tok_s / (c.output_len if space.system.role.decodes else c.new_len)
        return rates.reshape(layouts, -1), (tokens * (batch > 0)).reshape(layouts, -1)


def at_its_own_hit(outcome: Outcome, curve: HitCurve, rate: float) -> Outcome:
    """A fleet that was chosen by replay, scored with the hits that its capacity gives at this rate."""
    task, fleet = outcome.search.task, outcome.fleet
    hit = one(curve.hit_with(capacity_tokens(task, describe([fleet], [task.slo])[0]), rate))
    search = Search.start(replace(task, workload=curve.workload(task.workload, hit)), outcome.search.objective)
    search.place(fleet.options, Effort.FINAL)

    def rescored(option: Option) -> Option:
        sweep = search.sweeps[option.phase]
        e, _ = sweep.space.batcher.score(sweep.candidates(np.array([option.row])), option.batch, task.slo)
        return sweep.option_with(option.row, option.batch, one(e.tok_s_per_gpu))

    fleet = replace(fleet, counts={rescored(option): count for option, count in fleet.counts.items()}, shared=None)
    return replace(outcome, fleet=fleet, search=search, bound_tok_s=max(outcome.bound_tok_s, fleet.tok_s))


def _prefills(space: Space) -> bool:
    return space.system.role.prefills
