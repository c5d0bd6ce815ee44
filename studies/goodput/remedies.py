"""Why no fleet attains the goal, and what would."""

import math
from collections.abc import Sequence

import numpy as np

from costmodel.arrays import Floats, one
from optimizer.fleet import Fleet
from studies.goodput.goal import USED_MISSES, Goal
from studies.idle import idle_times
from studies.pools import describe

ROOM_FOR_LOAD = 1.5  # over what an idle fleet needs, in time or in misses, so that a loaded one has a chance


def why_none(goal: Goal, starts: Sequence[Fleet]) -> str:
    task, slo = goal.task, goal.task.slo
    asked = f"no fleet keeps {100 * goal.share:g}% of the requests within the SLOs"
    idles = (idle_times(pools, task.systems, goal.traffic.sample) for pools in describe(starts, [slo] * len(starts)))
    idle = min(idles, key=lambda own: own.missed(slo))
    share = _rounded_down(1 - ROOM_FOR_LOAD * idle.missed(slo) / USED_MISSES)
    if share >= goal.share and goal.demand and any("instances" in pins for pins in task.pins.values()):
        return f"{asked} at this demand with the pinned instances. Lower --demand, or drop that --pin."

    limits = {"--ttft": (idle.ttft_s, slo.ttft_s), "--slo": (idle.tpot_s, one(slo.tpot_s))}
    needed = {name: _needed_s(times_s, goal.aim) for name, (times_s, _) in limits.items()}
    looser = [f"{name} {_text(needed[name])}" for name, (_, limit_s) in limits.items() if needed[name] > limit_s]
    fixes = [" with ".join(looser)] * bool(looser) + [f"--attain {share:g}"] * (0 < share < goal.share)
    if not fixes:
        return f"{asked}, though an idle one would. Loosen --slo, or lower --attain."
    cause = f"even on an idle one, {idle.missed(slo):.1%} miss them with the best layouts tried"
    return f"{asked}: {cause}. Use {', or '.join(fixes)}."


def _needed_s(times_s: Floats, aim: float) -> float:
    """A limit that only a third of the allowed misses would pass, with room for load, up to two digits."""
    seconds = ROOM_FOR_LOAD * float(np.quantile(times_s, 1 - (1 - aim) / 3))
    digit = 10.0 ** math.floor(math.log10(seconds) - 1) if seconds else 1.0
    return math.ceil(seconds / digit) * digit


def _text(seconds: float) -> str:
    return f"{seconds:g}s" if seconds >= 1 else f"{seconds * 1e3:g}ms"


def _rounded_down(share: float) -> float:
    scale = 100 if share < 0.99 else 1000
    return math.floor(share * scale) / scale
