"""Requests to replay: any number of them at any rate, from a trace or from fixed lengths."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from costmodel.arrays import Ints
from costmodel.specs import Trace, Workload


def subset(trace: Trace, index: Ints) -> Trace:
    return Trace(**{name: values[index] for name, values in vars(trace).items()})


def mean_rate(trace: Trace) -> float:
    """Requests per second; infinite where all come at once."""
    span_s = float(trace.arrival_s[-1] - trace.arrival_s[0])
    return (len(trace) - 1) / span_s if span_s else math.inf


@dataclass(frozen=True)
class Traffic:
    sample: Trace
    seed: int = 0

    @classmethod
    def of(cls, trace: Trace | None, workload: Workload, seed: int = 0) -> Self:
        """Of the trace, or else of the workload's mean request."""
        prompt, output = round(workload.input_len), round(workload.output_len)
        cached = min(round(prompt * workload.cache_hit), prompt - 1)
        return cls(trace or Trace(np.zeros(1), np.array([prompt]), np.array([output]), np.array([cached])), seed)

    def recorded(self, count: int) -> Trace:
        """The first `count` requests at their own times; the sample starts again when it ends."""
        laps, index = np.divmod(np.arange(count), len(self.sample))
        requests = subset(self.sample, index)
        return replace(requests, arrival_s=requests.arrival_s + laps * (len(self.sample) / mean_rate(self.sample)))

    def at(self, rate: float, count: int) -> Trace:
        """The same with the clock rescaled, which keeps order and bursts. Without times, arrivals are Poisson."""
        requests = self.recorded(count)
        if math.isfinite(own := mean_rate(requests)):
            return replace(requests, arrival_s=requests.arrival_s * (own / rate))
        return replace(requests, arrival_s=np.random.default_rng(self.seed).exponential(size=count).cumsum() / rate)
