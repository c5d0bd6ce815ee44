"""The hit rate to plan with. It follows from the fleet's capacity, and the best fleet follows from it.

To keep a hit rate, an instance must hold each prompt for long enough, so its capacity caps its request rate. Under that
cap (`Task.retention`) the usual search weighs attention TP and instance counts against hits. What is left to choose is
the hit rate itself: first for fractions of instances, then for the whole fleets that the search finds near it.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Floats, Ints, one
from costmodel.candidates import Candidates
from costmodel.errors import Infeasible
from costmodel.memory import memory
from costmodel.prefix_cache import tokens_per_gpu
from optimizer.fleet import Fleet
from optimizer.objective import Objective
from optimizer.option import Option, candidates_of
from optimizer.placer import Effort
from optimizer.search import Part, Search
from optimizer.space import Space
from optimizer.task import Budget, Task
from studies.planning import Outcome
from studies.pools import describe
from studies.prefix_cache.curve import HitCurve
from studies.prefix_cache.summary import capacity_tokens
from studies.sizing import budgets_for

COARSE, FINE = 41, 401  # hit rates that are tried for all leading layouts, and for one fleet
ROUNDS = 4
SETTLED = 0.005  # of the hit rate, and of the request rate
SLACK = 1.01  # on the cap, so that a fleet that sits exactly on it is not lost to rounding


class Point(NamedTuple):
    rate: float  # requests per second
    gpus: float  # under a demand; else 0
    hit: float

    @property
    def merit(self) -> tuple[float, float, float]:
        return self.rate, -self.gpus, self.hit


class Planned(NamedTuple):
    task: Task
    bound_tok_s: float = 0.0  # of fractions of instances in the budget, at any hit rate; 0 where the search's own holds


@dataclass(frozen=True)
class HitSearch:
    task: Task  # with the hits of a cache that never evicts
    curve: HitCurve
    budget: Budget
    objective: Objective
    demand: float | None  # requests per second

    def best(self) -> Planned:
        """Where even the ceiling has no plan, the search that follows will say why."""
        task = replace(self.task, workload=self.curve.workload(self.task.workload, self.curve.ceiling))
        try:
            search = Search.start(task, self.objective)
        except Infeasible:
            return Planned(task)
        if not (fleet := self._fleet(search)):
            return Planned(task)
        found, ample = [self._settled(fleet)], self.demand or self._rate(fleet) * (1 - SETTLED)
        if found[0].hit >= self.curve.ceiling - SETTLED and found[0].rate >= ample:
            return Planned(self._at(found[0]))
        point = fluid = self._fluid(search)
        unchanged = {phase: sweep for phase, sweep in search.sweeps.items() if not sweep.space.system.role.prefills}
        for _ in range(ROUNDS):
            if not point.rate or not (fleet := self._fleet(Search.start(self._at(point), self.objective, unchanged))):
                break
            found.append(settled := self._settled(fleet))
            if abs(settled.hit - point.hit) < SETTLED and math.isclose(settled.rate, point.rate, rel_tol=SETTLED):
                break
            point = settled
        if not (best := max(found, key=lambda point: point.merit)).rate:
            raise Infeasible(
                "the SLOs can be met only with more cache hits than the fleet has room for. "
                "Raise --host-cache-gib or the budget, or loosen --ttft."
            )
        return Planned(self._at(best), 0.0 if self.demand else fluid.rate * self.task.workload.output_len)

    def _at(self, point: Point) -> Task:
        retention = one(self.curve.tokens_for(point.hit, point.rate)) / point.rate / SLACK
        return replace(self.task, workload=self.curve.workload(self.task.workload, point.hit), retention=retention)

    def _rate(self, fleet: Fleet) -> float:
        return fleet.tok_s / self.task.workload.output_len

    def _fleet(self, search: Search) -> Fleet | None:
        budget: Budget | None = self.budget
        if self.demand:
            budget = next(budgets_for(search, self.budget, self.demand * self.task.workload.output_len), None)
        return search.best_placed_fleet(budget, Effort.QUICK) if budget else None

    def _settled(self, fleet: Fleet) -> Point:
        """The most that this fleet sustains, at the best hit rate that its capacity allows."""
        hits, options = np.linspace(0, self.curve.ceiling, FINE), [o for o in fleet.options if _prefills(o.space)]
        gpus = np.array([option.gpus * fleet.counts[option] for option in options])
        rates, tokens = (gpus @ each for each in self._by_hit(options[0].space, candidates_of(options), hits))
        decoded = [tok_s for phase, tok_s in fleet.phase_tok_s.items() if phase != options[0].phase]
        rates = np.minimum(rates, min(decoded, default=np.inf) / self.task.workload.output_len)
        rates = np.minimum(rates, self.curve.most_rate(hits, tokens))
        if self.demand:
            rates = np.where(rates * SLACK >= self.demand * fleet.tok_s / fleet.surviving_tok_s, self.demand, 0.0)
        best = np.flatnonzero(rates == rates.max())[-1]
        return Point(float(rates[best]), fleet.gpus if self.demand else 0, float(hits[best]))

    def _fluid(self, search: Search) -> Point:
        points = (self._fluid_of(own.prefilling, own.decoding) for own in search.arrangements)
        return max(points, key=lambda point: point.merit)

    def _fluid_of(self, prefilling: Part, decoding: Part) -> Point:
        """With fractions of instances, and one layout for each phase."""
        hits, space = np.linspace(0, self.curve.ceiling, COARSE), prefilling.space
        rates, tokens = self._by_hit(space, prefilling.sweep.candidates(self._leaders(prefilling)), hits)
        decoded = decoding.sweep.tok_s_per_gpu[self._affordable(decoding)].max(initial=0)
        if not (rates.any() and decoded):
            return Point(0.0, 0.0, 0.0)
        decode_gpus = (decoding is not prefilling) * self.task.workload.output_len / decoded  # per request per second

        def prefill_gpus(rate: float) -> Floats:
            """[hit]."""
            holding = self.curve.tokens_for(hits, rate) / np.maximum(tokens, 1e-9)
            return np.maximum(rate / np.maximum(rates, 1e-12), holding).min(axis=0)

        def fits(rate: float) -> bool:
            gpus = {decoding.space.phase: rate * decode_gpus} | {space.phase: prefill_gpus(rate).min()}
            return all(sum(gpus.get(phase, 0) for phase in s.phases) <= s.gpus for s in self.budget.supplies)

        rate, too_high = self.demand or 0.0, self.demand or rates.max() * self.budget.total
        while too_high - rate > 1e-4 * too_high > 1e-12:
            rate, too_high = (middle, too_high) if fits(middle := (rate + too_high) / 2) else (rate, middle)
        gpus = prefill_gpus(rate)
        return Point(rate, gpus.min() + rate * decode_gpus if self.demand else 0, float(hits[gpus.argmin()]))

    def _affordable(self, part: Part) -> Ints:
        most = np.inf if self.demand else self.budget.of(part.space.phase).gpus
        return part.rows[(part.space.gpus[part.rows] <= most) & (part.sweep.batch[part.rows] > 0)]

    def _leaders(self, part: Part) -> Ints:
        """The layouts that no other beats in both speed and capacity, with few, half or all of the hits."""
        rows, leaders = self._affordable(part), []
        each = self._by_hit(part.space, part.sweep.candidates(rows), self.curve.ceiling * np.array([0.01, 0.5, 1]))
        for rates, tokens in zip(*map(np.transpose, each), strict=True):
            order = np.lexsort((-tokens, -rates))
            leaders.append(rows[order[np.unique(np.maximum.accumulate(tokens[order]), return_index=True)[1]]])
        return np.unique(np.concatenate(leaders))

    def _by_hit(self, space: Space, c: Candidates, hits: Floats) -> tuple[Floats, Floats]:
        """Requests per second, and tokens of capacity; both per GPU, [layout, hit]."""
        if not (layouts := len(c)):
            return np.zeros((0, len(hits))), np.zeros((0, len(hits)))
        row, hit = np.repeat(np.arange(layouts), len(hits)), np.tile(hits, layouts)
        c = c[row].replace(new_len=self.task.workload.input_len * (1 - hit), **self.curve.contexts_at(hit))
        batcher = replace(space.batcher, retention=0.0)
        batch, tok_s = batcher.max_batch(c, self.task.slo)
        tokens = tokens_per_gpu(space.system, c, memory(space.system, batcher.with_batch(c, np.maximum(batch, 1))))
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
