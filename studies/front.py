"""The Pareto front of throughput against speed per user: the best fleet for each of a range of speeds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from constraints.load import Slo
from costmodel.calibration.uncertainty import interval
from optimizer.diagnosis import quickest
from optimizer.fleet.fleet import Fleet, Group
from optimizer.max_batch import chunks
from optimizer.placer import Effort
from optimizer.search import Arrangement, Part, best_of, place
from optimizer.sweep import Kind
from optimizer.task import Budget
from studies.pools import FrontPoint, Pool, describe

SPEEDS = 24
CURVE_POINTS = 8


class Curves:
    """Time per token against load for the layouts of a part, at a few loads, to tell which is best at any speed."""

    def __init__(self, part: Part, budget: Budget) -> None:
        self.sweep = sweep = part.sweep
        rows = part.rows[sweep.layouts.gpus[part.rows] <= budget.gpus]
        self.most, _ = sweep.loader.heaviest(sweep.placed(rows), Slo(ttft_s=sweep.task.slo.ttft_s))
        self.rows, self.most = rows[self.most > 0], self.most[self.most > 0]
        self.steps = np.round(self.most[:, None] ** np.linspace(0, 1, CURVE_POINTS))  # [row, point]
        self.tpot_s, self.rate = np.empty((2, *self.steps.shape))
        for part_rows in chunks(len(self.rows)):
            c = sweep.placed(self.rows[part_rows])
            for point in range(CURVE_POINTS):
                e, _ = sweep.loader.score(c, self.steps[part_rows, point], Slo())
                self.tpot_s[part_rows, point], self.rate[part_rows, point] = e.tpot_s, e.tok_s_per_gpu

    def kinds(self, tpot_s: float) -> list[Kind]:
        """The best of each size, by interpolation: time per token is nearly linear in the load."""
        passed = (self.tpot_s <= tpot_s * (1 + 1e-9)).sum(axis=1)
        rows, low, high = np.arange(len(passed)), np.maximum(passed - 1, 0), np.minimum(passed, CURVE_POINTS - 1)
        steps, times = (
            (self.steps[rows, low], self.steps[rows, high]),
            (self.tpot_s[rows, low], self.tpot_s[rows, high]),
        )
        slope = (times[1] - times[0]) / np.maximum(steps[1] - steps[0], 1)
        more = np.floor(np.clip((tpot_s - times[0]) / np.maximum(slope, 1e-12), 0, steps[1] - steps[0]))
        rate = self.rate[rows, low] * (1 + more / steps[0]) / (1 + more * slope / times[0])
        return self.sweep.kinds(self.rows, steps[0] + more, rate * (passed > 0))


def front(ways: Sequence[Arrangement], budget: Budget) -> list[FrontPoint]:
    """Points that real placements reach, from the speed of the most throughput to the fastest that is reachable."""
    ttft_s = ways[0].parts[0].sweep.task.slo.ttft_s
    fastest_s = quickest(ways, budget, "tpot_s", ttft_s)
    curves = [Curves(way.parts[-1], budget) for way in ways]

    def best(tpot_s: float) -> Fleet | None:
        options = [
            [*(part.kinds() for part in way.parts[:-1]), curve.kinds(tpot_s)]
            for way, curve in zip(ways, curves, strict=True)
        ]
        fleet = best_of(options, budget)
        if fleet:
            place([kind for kind, _ in fleet.groups], Effort.QUICK)
        return fleet

    unlimited = best(np.inf)
    if unlimited is None:
        return []
    slowest_s = max(pool.tpot_ms or 0.0 for pool in describe([unlimited], [Slo()])[0]) / 1e3
    limits = np.geomspace(max(slowest_s, fastest_s), fastest_s, SPEEDS)
    found = [(fleet, Slo(limit, ttft_s)) for limit in np.unique(limits) if (fleet := best(limit))]
    fleets = _loaded_exactly([fleet for fleet, _ in found], [slo for _, slo in found])
    kept = [
        (fleet, slo)
        for fleet, (_, slo) in zip(fleets, found, strict=True)
        if fleet.tok_s and all(k.steps for k, _ in fleet.groups)
    ]
    pools = describe([fleet for fleet, _ in kept], [slo for _, slo in kept])
    return [point(fleet, own) for (fleet, _), own in zip(kept, pools, strict=True)]


def _loaded_exactly(fleets: list[Fleet], slos: list[Slo]) -> list[Fleet]:
    """The same counts of the same layouts, each at its heaviest load under its real placement."""
    entries = [(kind, slo.tpot_s) for fleet, slo in zip(fleets, slos, strict=True) for kind, _ in fleet.groups]
    exact: dict[tuple[Kind, float], Kind] = {}
    for sweep in {kind.sweep for kind, _ in entries}:
        own = [(kind, tpot_s) for kind, tpot_s in entries if kind.sweep is sweep]
        rows, limits = [kind.row for kind, _ in own], np.array([tpot_s for _, tpot_s in own])
        steps, rates = sweep.loader.heaviest(sweep.placed(rows), Slo(limits, sweep.task.slo.ttft_s))
        exact |= {
            key: Kind(sweep, row, int(n), float(rate))
            for key, row, n, rate in zip(own, rows, steps, rates, strict=True)
        }
    return [
        replace(fleet, groups=tuple(Group(exact[kind, slo.tpot_s], count) for kind, count in fleet.groups))
        for fleet, slo in zip(fleets, slos, strict=True)
    ]


def point(fleet: Fleet, pools: list[Pool]) -> FrontPoint:
    """Its speed is that of its slowest pool, and its interval that of its least certain one."""
    factor = max(interval(kind.sweep.system, pool.ep)[0] for (kind, _), pool in zip(fleet.groups, pools, strict=True))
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
