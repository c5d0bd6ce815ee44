"""The Pareto front of throughput against speed per user: the best fleet for each of a range of speeds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from constraints import Slo
from costmodel.calibration.evidence import interval_factor
from costmodel.serving import CHUNK
from optimizer.fleet import Fleet
from optimizer.max_batch import chunks
from optimizer.objective import Objective
from optimizer.option import Option
from optimizer.placer import Effort
from optimizer.reach import quickest
from optimizer.search import Part, Search
from optimizer.task import Budget
from studies.pools import FrontPoint, Pool, describe

SPEEDS = 24
CURVE_POINTS = 8


class Curves:
    """Time per token against batch for the layouts of a part, at a few batches, to tell which is best at any speed."""

    def __init__(self, part: Part, budget: Budget) -> None:
        self.sweep, space = part.sweep, part.space
        rows = part.rows[space.gpus[part.rows] <= budget.of(space.phase).gpus]
        most, _ = space.batcher.max_batch(part.sweep.candidates(rows), Slo(ttft_s=space.task.slo.ttft_s))
        self.rows = rows[most > 0]
        self.batch = np.round(most[most > 0, None] ** np.linspace(0, 1, CURVE_POINTS))  # [row, point]
        self.tpot_s, self.rate = np.empty((2, *self.batch.shape))
        for chunk in chunks(len(self.rows), 2 * CHUNK // CURVE_POINTS):
            e, _ = space.batcher.score(part.sweep.candidates(self.rows[chunk]), self.batch[chunk].T.copy(), Slo())
            self.tpot_s[chunk].T[:], self.rate[chunk].T[:] = e.tpot_s, e.tok_s_per_gpu  # a pinned batch has one value

    def options(self, objective: Objective, tpot_s: float) -> list[Option]:
        """By interpolation: time per token is nearly linear in the batch."""
        passed = (self.tpot_s <= tpot_s * (1 + 1e-9)).sum(axis=1)
        rows = np.arange(len(passed))
        low, high = (rows, np.maximum(passed - 1, 0)), (rows, np.minimum(passed, CURVE_POINTS - 1))
        span = self.batch[high] - self.batch[low]
        slope = (self.tpot_s[high] - self.tpot_s[low]) / np.maximum(span, 1)
        more = np.floor(np.clip((tpot_s - self.tpot_s[low]) / np.maximum(slope, 1e-12), 0, span))
        rate = self.rate[low] * (1 + more / self.batch[low]) / (1 + more * slope / self.tpot_s[low])
        return objective.options(self.sweep, self.rows, self.batch[low] + more, rate * (passed > 0))


def front(search: Search, budget: Budget) -> list[FrontPoint]:
    """Points that real placements reach, from the speed of the most throughput to the fastest that is reachable."""
    ttft_s, objective = search.task.slo.ttft_s, search.objective
    fastest_s = quickest(search, budget, "tpot_s", Slo(ttft_s=ttft_s))
    curves = [Curves(arrangement.decoding, budget) for arrangement in search.arrangements]

    def best(tpot_s: float) -> Fleet | None:
        menus = [
            [curve.options(objective, tpot_s) if part is own.decoding else search.options(part) for part in own.parts]
            for own, curve in zip(search.arrangements, curves, strict=True)
        ]
        if fleet := objective.best_fleet(menus, budget):
            search.place(fleet.options, Effort.QUICK)
        return fleet

    if not (unlimited := best(np.inf)):
        return []
    placed = {replace(o, packing=search.rescored(o).packing): count for o, count in unlimited.counts.items()}
    slowest_s = max(pool.tpot_ms or 0.0 for pool in describe([replace(unlimited, counts=placed)], [Slo()])[0]) / 1e3
    limits = np.unique(np.geomspace(max(slowest_s, fastest_s), fastest_s, SPEEDS))
    fleets = _with_exact_batches(search, {limit: fleet for limit in limits if (fleet := best(limit))})
    kept = {limit: fleet for limit, fleet in fleets.items() if fleet.tok_s and all(o.batch for o in fleet.options)}
    pools = describe(list(kept.values()), [Slo(limit, ttft_s) for limit in kept])
    return [point(fleet, own) for fleet, own in zip(kept.values(), pools, strict=True)]


def _with_exact_batches(search: Search, fleets: dict[float, Fleet]) -> dict[float, Fleet]:
    """By TPOT limit: the same counts of the same layouts, each at its largest batch under its real placement."""
    exact: dict[tuple[Option, float], Option] = {}
    for phase, sweep in search.sweeps.items():
        own = [(option, limit) for limit, fleet in fleets.items() for option in fleet.options if option.phase == phase]
        rows, limits = np.array([option.row for option, _ in own], int), np.array([limit for _, limit in own])
        slo, near = Slo(limits, search.task.slo.ttft_s), np.array([option.batch for option, _ in own], float)
        batches, rates = sweep.space.batcher.max_batch(sweep.candidates(rows), slo, near)
        exact |= zip(own, map(sweep.option_with, rows, batches, rates), strict=True)
    return {
        limit: replace(fleet, counts={exact[option, limit]: count for option, count in fleet.counts.items()})
        for limit, fleet in fleets.items()
    }


def point(fleet: Fleet, pools: list[Pool]) -> FrontPoint:
    """Its speed is that of its slowest pool, and its interval that of its least certain one."""
    factor = max(interval_factor(option.space.system, option.trust) for option in fleet.options)
    return FrontPoint(
        tok_s=fleet.tok_s,
        tok_s_per_user=1e3 / max(pool.tpot_ms or 0.0 for pool in pools),
        tok_s_per_gpu=fleet.tok_s / fleet.gpus,
        tok_s_low=fleet.tok_s / factor,
        tok_s_high=fleet.tok_s * factor,
        pools=pools,
    )


def undominated(points: Sequence[FrontPoint]) -> list[FrontPoint]:
    """By rising speed. Of equal points, the first stays."""
    kept: list[FrontPoint] = []
    for candidate in sorted(points, key=lambda p: (-p.tok_s_per_user, -p.tok_s)):
        if not kept or candidate.tok_s > kept[-1].tok_s:
            kept.append(candidate)
    return kept[::-1]
