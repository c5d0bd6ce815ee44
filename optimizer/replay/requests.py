"""Requests to replay: any number of them at any rate, drawn from a sample."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.specs import Trace, Workload
from costmodel.traffic import Scale

# A finer rate curve would take the chance arrivals of a thin trace for bursts, and multiply them.
LEAST_BIN_S, LEAST_BIN_REQUESTS = 5.0, 20


def subset(trace: Trace, index: Ints) -> Trace:
    """The requests at `index`, without the blocks, which only the caches need."""
    arrays: dict[str, Any] = {name: values for name, values in vars(trace).items() if isinstance(values, np.ndarray)}
    return Trace(**{name: values[index] for name, values in arrays.items()})


def mean_request(workload: Workload) -> Trace:
    prompt = round(workload.input_len)
    cached = min(round(prompt * workload.cache_hit), prompt - 1)
    return Trace(np.zeros(1), np.array([prompt]), np.array([round(workload.output_len)]), np.array([cached]))


class Turns(NamedTuple):
    """Of every round of the router, only the turns of the instances that are simulated are kept."""

    kept: int = 1
    instances: int = 1


@dataclass(frozen=True)
class Requests:
    sample: Trace
    seed: int = 0
    scale: Scale = "rate"
    first: int = 0  # requests of the sample that an earlier part of the replay has taken

    @cached_property
    def base_rate(self) -> float:
        """Requests per second of the sample as it was recorded; infinite where all come at once."""
        return self.sample.rate

    def recorded(self, count: int) -> Trace:
        """The next `count` requests at their own times; the sample starts again when it ends."""
        laps, index = np.divmod(np.arange(self.first, self.first + count), len(self.sample))
        requests = subset(self.sample, index)
        return replace(requests, arrival_s=requests.arrival_s + laps * (len(self.sample) / self.base_rate))

    def recorded_rate(self, count: int) -> float:
        """The mean rate of the first `count` requests."""
        if count == 1 or math.isinf(self.base_rate):
            return math.inf
        ends = np.concatenate([replace(self, first=first).recorded(1).arrival_s for first in (0, count - 1)])
        return (count - 1) / float(np.ptp(ends)) if np.ptp(ends) else math.inf

    def shuffled(self, count: int) -> Trace:
        """The sample again and again, each time in another order, and all arriving at once."""
        size = len(self.sample)
        laps = np.tile(np.arange(size), (-(-count // size), 1))
        order = np.random.default_rng([self.seed, 4]).permuted(laps, axis=1).ravel()[:count]
        return replace(subset(self.sample, order), arrival_s=np.zeros(count))

    @property
    def follows_curve(self) -> bool:
        return self.scale == "rate" and math.isfinite(self.base_rate)

    def lap(self, rate: float) -> int:
        """Requests that arrive while the sample plays once."""
        return math.ceil(len(self.sample) * (rate / self.base_rate if self.follows_curve else 1))

    def at(self, rate: float, count: int, turns: Turns = Turns()) -> Trace:  # noqa: B008
        """Requests at this mean rate. Arrivals are Poisson, along the sample's rate curve if it has times."""
        if self.scale == "clock" and math.isfinite(recorded_rate := self.recorded_rate(count)):
            requests = self.recorded(count)
            return replace(requests, arrival_s=requests.arrival_s * recorded_rate / rate * turns.instances / turns.kept)
        arrived = self._gaps(count, turns).cumsum()
        arrival_s = self._along_curve(arrived * self.base_rate / rate) if self.follows_curve else arrived / rate
        return replace(self.shuffled(count), arrival_s=arrival_s)

    def _gaps(self, count: int, turns: Turns) -> Floats:
        """The gaps between arrivals, in mean gaps of the whole stream.

        Taking turns steadies arrivals; following prefixes does not.
        """
        rng = np.random.default_rng(self.seed)
        if self.sample.home is not None:
            return rng.exponential(turns.instances / turns.kept, count)
        gaps = rng.exponential(size=count)
        after_skipped = gaps[:: turns.kept]
        after_skipped += rng.gamma(turns.instances - turns.kept, size=len(after_skipped))
        return gaps

    def _along_curve(self, position: Floats) -> Floats:
        """The times by which so many of the sample's requests had arrived.

        Less than a lap is taken from the busiest stretch, so that a short run does not flatter.
        """
        edges_s, arrived = self._curve
        size = len(self.sample)

        def time_s(position: Floats) -> Floats:
            laps, rest = np.divmod(position, size)
            return laps * edges_s[-1] + np.interp(rest, arrived, edges_s)

        busiest = arrived[np.argmin(time_s(arrived + position[-1]) - time_s(arrived))]
        return time_s(position + (busiest if position[-1] < size else 0.0))

    @cached_property
    def _curve(self) -> tuple[Floats, Floats]:
        """The edges of equal bins of time, and the requests that had arrived by each."""
        lap_s = len(self.sample) / self.base_rate
        since_s = self.sample.arrival_s - self.sample.arrival_s[0]
        bins = max(1, int(min(lap_s / LEAST_BIN_S, len(self.sample) / LEAST_BIN_REQUESTS)))
        counts, edges_s = np.histogram(since_s, bins, (0, lap_s))
        return edges_s, np.concatenate([[0.0], counts.cumsum()])
