"""One pool through the day: the instances that it needs, those that it runs, and what they cost."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.limits import MAX_GPUS
from optimizer.fleet import Fleet
from optimizer.option import Option
from optimizer.task import Budget
from studies.day.counts import Changes, cheapest_counts, started, stopped, trailing_max
from studies.day.curve import Day
from studies.pools import Pool, describe


@dataclass(frozen=True)
class Timetable:
    """Arrays are [window]."""

    option: Option
    day: Day
    capacity: Floats  # requests per second of one instance, at full load
    max_load: float  # the share of that which it is given at most
    changes: Changes

    @cached_property
    def pool(self) -> Pool:
        """Of one instance, in the busiest window."""
        return describe([Fleet({self.option: 1}, Budget(()), 0.0)], [self.option.space.task.slo])[0][0]

    @cached_property
    def needed(self) -> Ints:
        """An instance's batch empties at the pace of the answers that it holds, which may be of an earlier window."""
        day, decodes = self.day, self.option.space.system.role.decodes
        stay_s = decodes * day.output_len.max() * self.option.space.task.slo.tpot_s
        reach = min(1 + math.ceil(stay_s / day.window_s), len(self.capacity))
        instances = day.requests_per_s * trailing_max(1 / self.capacity, reach) / self.max_load
        return np.ceil(instances.clip(1, MAX_GPUS + 1)).astype(np.int64)

    @cached_property
    def counts(self) -> Ints:
        return cheapest_counts(self.needed, self.option.gpus, self.day.window_s, self.changes)

    @property
    def load(self) -> Floats:
        return self.day.requests_per_s / (self.counts * self.capacity)

    @property
    def gpu_hours(self) -> Floats:
        """With the starts that a window needs, and the drains that begin with it."""
        idle_s = started(self.counts) * self.changes.start_s + stopped(self.counts) * self.changes.drain_s
        return self.option.gpus * (self.counts * self.day.window_s + idle_s) / 3600

    @property
    def starts(self) -> int:
        """There are as many stops."""
        return int(started(self.counts).sum())

    @property
    def peak_gpus(self) -> int:
        return self.option.gpus * int(self.counts.max())

    @cached_property
    def cost(self) -> float:
        return float(self.gpu_hours.sum()) + 2 * self.starts * self.changes.gpu_hours
