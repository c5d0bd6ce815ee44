"""The cheapest counts of one pool's instances, given the fewest that each window needs.

Every cost is per instance, so the k-th instance can be decided alone. It runs wherever k are needed, and it stays on
through a lull unless stopping and starting again is cheaper. Filling the short lulls is therefore exact.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import polars as pl

from costmodel.arrays import Floats, Ints

PerWindow = TypeVar("PerWindow", Floats, Ints)


@dataclass(frozen=True)
class Changes:
    """What it takes to start or stop one instance."""

    start_s: float  # it is paid for this long before it serves
    gpu_hours: float  # a penalty on each start and each stop
    drain_s: float = 0.0  # it is paid for this long after its last request came


def cheapest_counts(needed: Ints, gpus: int, window_s: float, changes: Changes) -> Ints:
    """The cheapest counts of instances of `gpus` GPUs that cover `needed`: [window] -> [window]."""
    restart_s = changes.start_s + changes.drain_s + 2 * changes.gpu_hours * 3600 / gpus
    lull = int(min(restart_s // window_s + 1, len(needed)))  # the fewest windows that are worth a stop
    return np.roll(-trailing_max(-trailing_max(needed, lull), lull), 1 - lull)


def trailing_max(values: PerWindow, windows: int) -> PerWindow:
    """The most of each window and those just before it, `windows` in all, around the clock."""
    if windows == 1:
        return values
    wrapped = pl.Series(np.concatenate([values[1 - windows :], values]))
    return wrapped.rolling_max(windows)[windows - 1 :].to_numpy()


def started(counts: Ints) -> Ints:
    return np.maximum(counts - np.roll(counts, 1), 0)


def stopped(counts: Ints) -> Ints:
    return np.maximum(np.roll(counts, 1) - counts, 0)
