"""One pool through the day: the instances that it needs, those that it runs, and what they cost."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from costmodel.arrays import Floats, Ints, one
from costmodel.limits import MAX_GPUS
from costmodel.serving import estimate
from optimizer.option import Option, instances_of
from studies.day.counts import Changes, cheapest_counts, started, stopped, trailing_max
from studies.day.curve import Day


@dataclass(frozen=True)
class Timetable:
    """Arrays are [window]."""

    option: Option
    day: Day
    capacity: Floats  # requests per second of one instance, at full load
    most_load: Floats  # the share of that which it may be given
    changes: Changes
    spare: int = 0  # instances that run beside those that are needed, in case nodes are lost

    def with_load(self, load: float, windows: Ints) -> Self:
        most_load = self.most_load.copy()
        most_load[windows] = load
        return replace(self, most_load=most_load)

    @cached_property
    def tpot_s(self) -> float:
        """The slowest that its answers run: the SLO, or without one, its pace at full load. 0 in prefill."""
        system = self.option.space.system
        limit_s = one(self.option.space.task.slo.tpot_s)
        if not system.role.decodes:
            return 0.0
        return limit_s if math.isfinite(limit_s) else one(estimate(system, instances_of([self.option])).tpot_s)

    @property
    def drain_s(self) -> float:
        """How long an instance is still paid for after its last request came."""
        return self.day.longest_output * self.tpot_s

    @cached_property
    def needed(self) -> Ints:
        """The fewest instances in each window.

        An instance's batch empties at the pace of the answers that it holds, which may be of an earlier window.
        """
        day = self.day
        reach = min(1 + math.ceil(day.output_len.max() * self.tpot_s / day.window_s), len(self.capacity))
        for_the_rate = day.requests_per_s * trailing_max(1 / self.capacity, reach) / self.most_load
        fewest = self.option.fewest if self.option.fewest > 1 else 0
        for_the_prefixes = fewest * day.input_len / day.input_len[day.busiest]
        instances = np.maximum(for_the_rate, for_the_prefixes) * (1 - 1e-9)
        return np.ceil(instances.clip(1, MAX_GPUS + 1)).astype(np.int64)

    @cached_property
    def counts(self) -> Ints:
        changes = replace(self.changes, drain_s=self.drain_s)
        return cheapest_counts(self.needed, self.option.gpus, self.day.window_s, changes) + self.spare

    @property
    def load(self) -> Floats:
        return self.day.requests_per_s / ((self.counts - self.spare) * self.capacity)

    @property
    def gpu_hours(self) -> Floats:
        """The GPU-hours of each window, with the starts that it needs and the drains that begin with it."""
        idle_s = started(self.counts) * self.changes.start_s + stopped(self.counts) * self.drain_s
        return self.option.gpus * (self.counts * self.day.window_s + idle_s) / 3600

    @property
    def starts(self) -> int:
        """The number of instance starts. There are as many stops."""
        return int(started(self.counts).sum())

    @property
    def peak_gpus(self) -> int:
        return self.option.gpus * int(self.counts.max())

    @cached_property
    def cost(self) -> float:
        return float(self.gpu_hours.sum()) + 2 * self.starts * self.changes.gpu_hours
