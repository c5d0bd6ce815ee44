"""Requests to replay: any number of them at any rate, from a trace or from fixed lengths."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.specs import Trace, Workload

# How a trace is brought to another rate. `rate` keeps its clock, and so its bursts' length; `clock` rescales time.
Scale = Literal["rate", "clock"]
# A finer rate curve would take the chance arrivals of a thin trace for bursts, and multiply them.
LEAST_BIN_S, LEAST_BIN_REQUESTS = 5.0, 20


def subset(trace: Trace, index: Ints) -> Trace:
    """Without the blocks, which only the caches need."""
    arrays: dict[str, Any] = {name: values for name, values in vars(trace).items() if isinstance(values, np.ndarray)}
    return Trace(**{name: values[index] for name, values in arrays.items()})


@dataclass(frozen=True)
class Traffic:
    sample: Trace
    seed: int = 0
    scale: Scale = "clock"
    first: int = 0  # requests of the sample that an earlier part of the replay has taken

    @classmethod
    def of(cls, trace: Trace | None, workload: Workload, seed: int = 0, scale: Scale = "clock") -> Self:
        """Of the trace, or else of the workload's mean request."""
        prompt, output = round(workload.input_len), round(workload.output_len)
        cached = min(round(prompt * workload.cache_hit), prompt - 1)
        mean = Trace(np.zeros(1), np.array([prompt]), np.array([output]), np.array([cached]))
        return cls(trace or mean, seed, scale)

    @cached_property
    def own_rate(self) -> float:
        return self.sample.rate

    def recorded(self, count: int) -> Trace:
        """The next `count` requests at their own times; the sample starts again when it ends."""
        laps, index = np.divmod(np.arange(self.first, self.first + count), len(self.sample))
        requests = subset(self.sample, index)
        return replace(requests, arrival_s=requests.arrival_s + laps * (len(self.sample) / self.own_rate))

    def recorded_rate(self, count: int) -> float:
        """Of the first `count` requests."""
        if count == 1 or math.isinf(self.own_rate):
            return math.inf
        ends = np.concatenate([replace(self, first=first).recorded(1).arrival_s for first in (0, count - 1)])
        return (count - 1) / float(np.ptp(ends)) if np.ptp(ends) else math.inf

    def follows_curve(self, rate: float) -> bool:
        return self.scale == "rate" and math.isfinite(self.own_rate + rate)

    def lap(self, rate: float) -> int:
        """Requests that arrive while the sample plays once."""
        return math.ceil(len(self.sample) * (rate / self.own_rate if self.follows_curve(rate) else 1))

    def at(self, rate: float, count: int) -> Trace:
        """At this mean rate. Without times, arrivals are Poisson."""
        if self.follows_curve(rate):
            return self._along_curve(rate, count)
        requests = self.recorded(count)
        if math.isfinite(own := requests.rate):
            return replace(requests, arrival_s=requests.arrival_s * (own / rate))
        return replace(requests, arrival_s=np.random.default_rng(self.seed).exponential(size=count).cumsum() / rate)

    def _along_curve(self, rate: float, count: int) -> Trace:
        """Poisson arrivals at a multiple of the sample's rate curve, with its lengths in a random order.

        Fewer requests than a lap come from its busiest stretch, so that a short run does not flatter.
        """
        (times_s, arrived), size, rng = self._curve, len(self.sample), np.random.default_rng(self.seed)
        order = rng.permuted(np.tile(np.arange(size), (-(-count // size), 1)), axis=1).ravel()[:count]
        position = rng.exponential(self.own_rate / rate, count).cumsum()  # in the sample's requests

        def time_s(position: Floats) -> Floats:
            laps, rest = np.divmod(position, size)
            return laps * times_s[-1] + np.interp(rest, arrived, times_s)

        start = arrived[np.argmin(time_s(arrived + position[-1]) - time_s(arrived))] if count < self.lap(rate) else 0.0
        return replace(subset(self.sample, order), arrival_s=time_s(start + position))

    @cached_property
    def _curve(self) -> tuple[Floats, Floats]:
        """The edges of equal bins of time, and the requests that had arrived by each."""
        lap_s, since_s = len(self.sample) / self.own_rate, self.sample.arrival_s - self.sample.arrival_s[0]
        bins = max(1, int(min(lap_s / LEAST_BIN_S, len(self.sample) / LEAST_BIN_REQUESTS)))
        counts, edges_s = np.histogram(since_s, bins, (0, lap_s))
        return edges_s, np.concatenate([[0.0], counts.cumsum()])
