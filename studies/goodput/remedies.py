"""Why no fleet attains the goal, and what would."""

import math
from collections.abc import Sequence

import numpy as np

from constraints import Slo
from costmodel.arrays import Floats, one
from optimizer.fleet import Fleet
from studies.goodput.goal import USED_MISSES, Goal

ROOM_FOR_LOAD = 1.5  # over what an idle fleet needs, in time or in misses, so that a loaded one has a chance


def why_none(goal: Goal, starts: Sequence[Fleet]) -> str:
    slo = goal.task.slo
    runs = (goal.steady(counts).idle() for counts in ({o.phase: o for o in f.options} for f in starts) for counts in [dict.fromkeys(counts.values(), 1)])
    idle = max(runs, key=lambda run: run.within(slo).mean())
    misses, asked = 1 - idle.within(slo).mean(), f"no fleet keeps {100 * goal.share:g}% of requests within the SLOs"
    fixes = []
    if idle.completed.mean() >= goal.aim:
        limits = [
            f"{name} {text}"
            for name, times_s, limit_s in (("--ttft", idle.ttft_s, slo.ttft_s), ("--slo", idle.tpot_s, one(slo.tpot_s)))
            if (text := _longer(times_s, limit_s, goal.aim))
        ]
        fixes += [" with ".join(limits)] * bool(limits)
    if (share := _rounded_down(1 - ROOM_FOR_LOAD * misses / USED_MISSES)) < goal.share and share > 0:
        fixes.append(f"--attain {share:g}")
    if goal.demand and any("instances" in pins for pins in goal.task.pins.values()) and not fixes:
        return f"{asked} at this demand with the pinned instances. Lower --demand, or drop that --pin."
    if not fixes:
        return f"{asked}. Give it more --trials, or looser limits."
    return f"{asked}: even on an idle one, {misses:.1%} miss them with the best layouts tried. Use {', or '.join(fixes)}."


def _longer(times_s: Floats, limit_s: float, aim: float) -> str | None:
    """A limit that all but a third of the allowed misses would keep, if the given one is tighter."""
    if np.isnan(times_s).all():
        return None
    needed_ms = 1e3 * ROOM_FOR_LOAD * np.nanquantile(times_s, 1 - (1 - aim) / 3)
    digit = 10 ** math.floor(math.log10(needed_ms) - 1)
    needed_ms = math.ceil(needed_ms / digit) * digit
    if needed_ms <= 1e3 * limit_s:
        return None
    return f"{needed_ms / 1e3:g}s" if needed_ms >= 1e3 else f"{needed_ms:g}ms"


def _rounded_down(share: float) -> float:
    scale = 100 if share < 0.99 else 1000
    return math.floor(share * scale) / scale
