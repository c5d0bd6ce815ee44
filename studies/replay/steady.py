"""A fleet once it has filled: what it sustains, and the highest rate that keeps the SLOs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from constraints import Slo
from costmodel.roles import Phase
from costmodel.specs import Workload
from costmodel.system import System
from studies.pools import Pool
from studies.replay.cluster import Cluster
from studies.replay.run import Run, Window
from studies.replay.traffic import Traffic

# A turnover is the requests that arrive while one is served. A steady run fills the fleet for a few, is measured for
# a few more, and goes on for one, so that no measured request gains from the drain.
FILL_TURNOVERS, MEASURED_TURNOVERS = 3, 3
LEAST_MEASURED = 20_000  # requests, so that 200 lie past the 99th percentile
MOST_OF_A_TRACE = 100_000  # requests
LARGEST_TURNOVER = 16_000  # past this, a part of the fleet stands for the whole
STABLE_SHARE = 0.98  # of the saturated rate; nearer to it, a run cannot tell whether the queue is bounded
RATE_TOLERANCE = 0.01


@dataclass(frozen=True)
class Steady:
    cluster: Cluster
    traffic: Traffic
    least_measured: int = LEAST_MEASURED

    @classmethod
    def of(
        cls, pools: Sequence[Pool], systems: Mapping[Phase, System], acceptance: Sequence[float], traffic: Traffic
    ) -> Self:
        return cls(Cluster.of(pools, systems, Workload.of_trace(traffic.sample), acceptance), traffic)

    def turnover(self, rate: float) -> int:
        """Long answers weigh more, since they take longer to settle."""
        output = self.traffic.sample.output_len
        stay_s = self.cluster.ttft_s + self.cluster.tpot_s * float(np.average(output, weights=output))
        return math.ceil(min(rate, self.cluster.requests_per_s) * stay_s)

    def window(self, rate: float, count: int) -> Window | None:
        """Of a run of `count` requests, if it is long enough to measure."""
        turnover = self.turnover(rate)
        window = Window(FILL_TURNOVERS * turnover, count - turnover, turnover)
        return window if window.stop - window.start >= max(MEASURED_TURNOVERS * turnover, LEAST_MEASURED) else None

    def tok_s(self, rate: float) -> float:
        run, window = self._run(rate)
        return run.tok_s(window)

    @cached_property
    def saturated_rate(self) -> float:
        """Requests per second that the fleet gets through before some instance's queue never empties."""
        if any(len(stage.counts) > 1 for stage in self.cluster.stages):
            return replace(self, cluster=self.cluster.as_its_slowest()).saturated_rate
        run, window = self._run(math.inf)
        tokens = float((run.output_len * run.completed)[window.start : window.stop].mean())
        return run.tok_s(window) / tokens if tokens else 0.0

    def is_stable(self, rate: float) -> bool:
        return rate <= STABLE_SHARE * self.saturated_rate

    def attainment(self, rate: float, slo: Slo) -> float:
        """The share of requests within the SLOs in the long run, which is none where the queue grows without bound."""
        if not self.is_stable(rate):
            return 0.0
        return float(self.measured(rate).within(slo).mean())

    def highest_rate(self, slo: Slo, share: float) -> float:
        """That keeps `share` of the requests within the SLOs; 0 if not even a hundredth of the saturated rate does."""
        low = 0.0
        high = rate = STABLE_SHARE * self.saturated_rate
        while high - low > RATE_TOLERANCE * high and high > RATE_TOLERANCE * self.saturated_rate:
            low, high = (rate, high) if self.attainment(rate, slo) >= share else (low, rate)
            rate = (low + high) / 2
        return low

    def measured(self, rate: float) -> Run:
        """The requests of a steady run that meet a filled fleet."""
        run, (start, stop, _) = self._run(rate)
        return run.of(slice(start, stop))

    def _run(self, rate: float) -> tuple[Run, Window]:
        """It measures whole laps of a trace's rate curve, where they are not too long."""
        traffic, curve = self.traffic, self.traffic.follows_curve(rate)
        part = self.cluster.one_in(
            math.ceil(max(self.turnover(rate) / LARGEST_TURNOVER, curve * traffic.lap(rate) / MOST_OF_A_TRACE))
        )
        share = part.stages[0].share if curve else 1.0  # the run would slow the clock instead, and stretch the bursts
        turnover, lap = math.ceil(self.turnover(rate) * part.decoding.share), traffic.lap(rate * share)
        measured = max(MEASURED_TURNOVERS * turnover, self.least_measured)
        measured = max(measured, min(-(-measured // lap) * lap if curve else lap, MOST_OF_A_TRACE))
        window = Window(FILL_TURNOVERS * turnover, FILL_TURNOVERS * turnover + measured, turnover)
        requests = traffic.at(rate * share, window.stop + turnover)
        return part.run(replace(requests, arrival_s=requests.arrival_s * share), traffic.seed), window
