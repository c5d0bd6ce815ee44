"""The Pareto front of throughput against speed per user: the best fleet for each of a range of speeds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from constraints import Slo
from costmodel.arrays import Floats
from costmodel.delivery import Delivery, predict
from costmodel.serving import CHUNK
from optimizer.arrangements import Part
from optimizer.budget import Budget
from optimizer.fleet import Fleet
from optimizer.goal import Goal
from optimizer.judges import deliver
from optimizer.max_batch import chunks
from optimizer.option import Option
from optimizer.placer import Effort
from optimizer.reach import quickest
from optimizer.search import Search
from optimizer.sweep import fastest
from optimizer.variants import at_hits, refitted
from studies.held_hits import with_held_hits
from studies.outlook import Outlook, Promised, outlooks
from studies.pools import FrontPoint, PoolSummary, describe

SPEEDS = 24
CURVE_POINTS = 8
HIT_RATIO = 1.3  # aggregated layouts are tried at hit rates that differ by this ratio in the tokens left to compute


class Curves:
    """Time per token against batch for the layouts of a part, at a few batches, to tell which is best at any speed."""

    def __init__(self, part: Part, budget: Budget) -> None:
        self.sweep = part.sweep
        space = part.space
        rows = part.rows[space.gpus[part.rows] <= budget.of(space.phase).gpus]
        most, _ = space.batcher.max_batch(part.sweep.candidates(rows), Slo(ttft_s=space.task.slo.ttft_s))
        self.rows = rows[most > 0]
        self.batch = np.round(most[most > 0, None] ** np.linspace(0, 1, CURVE_POINTS))  # [row, point]
        self.tpot_s, self.rate = np.empty((2, *self.batch.shape))
        for chunk in chunks(len(self.rows), 2 * CHUNK // CURVE_POINTS):
            layouts = part.sweep.candidates(self.rows[chunk])
            e, _, rate = space.batcher.score(layouts, self.batch[chunk].T.copy(), Slo())
            self.tpot_s[chunk].T[:], self.rate[chunk].T[:] = e.tpot_s, rate  # a pinned batch has one value

    def leaders(self, tpot_s: float) -> list[Option]:
        space = self.sweep.space
        batch, rate = self._interpolated(tpot_s)
        best = fastest((space.family if space.hit_curve else space.size)[self.rows], rate)
        slo = replace(space.task.slo, tpot_s=tpot_s)
        options = [o._replace(slo=slo) for o in self.sweep.options_with(self.rows[best], batch[best], rate[best])]
        return at_hits(options, space.hit_curve.levels(HIT_RATIO)) if space.hit_curve else options

    def _interpolated(self, tpot_s: float) -> tuple[Floats, Floats]:
        """Each layout's batch and rate. Time per token is nearly linear in the batch."""
        passed = (self.tpot_s <= tpot_s * (1 + 1e-9)).sum(axis=1)
        rows = np.arange(len(passed))
        low, high = (rows, np.maximum(passed - 1, 0)), (rows, np.minimum(passed, CURVE_POINTS - 1))
        span = self.batch[high] - self.batch[low]
        slope = (self.tpot_s[high] - self.tpot_s[low]) / np.maximum(span, 1)
        more = np.floor(np.clip((tpot_s - self.tpot_s[low]) / np.maximum(slope, 1e-12), 0, span))
        rate = self.rate[low] * (1 + more / self.batch[low]) / (1 + more * slope / self.tpot_s[low])
        return self.batch[low] + more, rate * (passed > 0)


def front(search: Search, goal: Goal) -> list[FrontPoint]:
    """The front of the goal's budget at full load, from the speed of the most throughput to the fastest reachable."""
    task = search.task
    ways = search.arrangements
    fastest_s = quickest(search, goal.budget, "tpot_s", Slo(ttft_s=task.slo.ttft_s), goal.lost_nodes)
    curves = [Curves(way.decoding, goal.budget) for way in ways]

    def best(tpot_s: float) -> Fleet | None:
        menus = [
            [*(part.leaders(Effort.BOUND, by_family=False) for part in way.parts[:-1]), curve.leaders(tpot_s)]
            for way, curve in zip(ways, curves, strict=True)
        ]
        if fleet := goal.best_fleet(menus):
            search.place(fleet.options, Effort.QUICK)
        return fleet

    if np.isinf(fastest_s):
        return []
    unlimited = best(np.inf)
    if not unlimited:
        return []
    placed = unlimited._replace(options=tuple(o._replace(packing=search.packing(o)) for o in unlimited.options))
    slowest_s = predict(placed.deployment, task.traffic).tpot_s
    limits = np.unique(np.geomspace(max(slowest_s, fastest_s), fastest_s, SPEEDS))
    proposals = [best(limit) for limit in limits.tolist()]
    fleets = _with_exact_batches(search, [fleet for fleet in proposals if fleet])
    deployments = [fleet.deployment for fleet in fleets]
    with_all_hits = deliver(deployments, task.traffic, search.seed)
    held = [with_held_hits(*pair, task) for pair in zip(deployments, with_all_hits, strict=True)]
    fleets = [fleet for fleet, delivery in zip(fleets, held, strict=True) if delivery]
    deliveries = [delivery for delivery in held if delivery]
    promised = [Promised(f.deployment, d.workload, f.options[-1].slo) for f, d in zip(fleets, deliveries, strict=True)]
    return list(map(point, fleets, deliveries, describe(fleets, deliveries), outlooks(promised)))


def _with_exact_batches(search: Search, fleets: Sequence[Fleet]) -> list[Fleet]:
    """The same counts of the same layouts, each at its largest batch under its real placement."""
    by_phase = defaultdict(list)
    for option in {option for fleet in fleets for option in fleet.options}:
        by_phase[option.phase].append(option)
    exact: dict[Option, Option] = {}
    for options in by_phase.values():
        exact |= zip(options, refitted([o._replace(packing=search.packing(o)) for o in options]), strict=True)
    fleets = [fleet._replace(options=tuple(exact[option] for option in fleet.options)) for fleet in fleets]
    return [fleet for fleet in fleets if fleet.rate()]


def point(fleet: Fleet, delivery: Delivery, pools: list[PoolSummary], outlook: Outlook) -> FrontPoint:
    low, high = outlook.interval()
    return FrontPoint(
        tok_s=delivery.tok_s,
        tok_s_per_user=1 / delivery.tpot_s,
        tok_s_per_gpu=delivery.tok_s / fleet.gpus,
        tok_s_low=delivery.tok_s * low,
        tok_s_high=delivery.tok_s * high,
        pools=pools,
    )


def undominated(points: Sequence[FrontPoint]) -> list[FrontPoint]:
    """The points that no other beats, by rising speed. Of equal points, the first stays."""
    kept: list[FrontPoint] = []
    for candidate in sorted(points, key=lambda p: (-round(p.tok_s_per_user, 9), -round(p.tok_s, 6))):
        if not kept or candidate.tok_s > kept[-1].tok_s * (1 + 1e-9):
            kept.append(candidate)
    return kept[::-1]
