"""Why no fleet keeps a share of the requests within the SLOs though some serve the mean request, and what would."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from costmodel.arrays import Floats, one
from optimizer.promise import Promise

if TYPE_CHECKING:
    from optimizer.replay.run import Run

ROOM_FOR_LOAD = 1.5  # over what an idle fleet needs, in time or in misses, so that a loaded one has a chance


def idle_remedies(promise: Promise, idle_runs: Sequence[Run]) -> str | None:
    """The cause and its remedies, if even the best idle fleet misses too often; else None."""
    slo = promise.slo
    share = promise.share or 0.0
    idle = min(idle_runs, key=lambda run: run.missed(slo).sum())
    missed = float(idle.missed(slo).sum())
    lower_share = _rounded_down(1 - ROOM_FOR_LOAD * missed)
    if lower_share >= share:
        return None
    if not idle.completed.all():
        return f"{1 - idle.completed.mean():.1%} of the requests are too long to be taken. Raise --max-context."

    fixes = []
    for option, times_s, limit_s in [("--ttft", idle.ttft_s, slo.ttft_s), ("--slo", idle.tpot_s, one(slo.tpot_s))]:
        needed_s = _needed_s(np.nan_to_num(times_s), share)
        if needed_s > limit_s:
            fixes.append(f"{option} {_text(needed_s)}")
    remedies = [" with ".join(fixes)] if fixes else []
    if lower_share > 0:
        remedies.append(f"--attain {lower_share:g}")
    return f"even on an idle one, {missed:.1%} miss them with the best layouts tried. Use {', or '.join(remedies)}."


def _needed_s(times_s: Floats, share: float) -> float:
    """A limit that only a third of the allowed misses would pass, with room for load, up to two digits."""
    seconds = ROOM_FOR_LOAD * float(np.quantile(times_s, 1 - (1 - share) / 3))
    digit = 10.0 ** math.floor(math.log10(seconds) - 1) if seconds else 1.0
    return math.ceil(seconds / digit) * digit


def _text(seconds: float) -> str:
    return f"{seconds:g}s" if seconds >= 1 else f"{seconds * 1e3:g}ms"


def _rounded_down(share: float) -> float:
    scale = 100 if share < 0.99 else 1000
    return math.floor(share * scale) / scale
