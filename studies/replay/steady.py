"""A fleet once it has filled: what it sustains, and the highest rate that keeps the SLOs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from constraints import Slo
from costmodel.roles import Phase
from costmodel.specs import Trace, Workload
from costmodel.system import System
from studies.pools import Pool
from studies.replay.cluster import Cluster, PhaseServers
from studies.replay.run import Run, Window
from studies.replay.traffic import Traffic

STABLE_SHARE = 0.98  # of the saturated rate; nearer to it, a run cannot tell whether the queue is bounded
LIGHTEST_LOAD = 0.01  # of the saturated rate
RATE_STEP = 1.01


class Length(NamedTuple):
    """Of a steady run. A turnover is the requests that arrive while one is served.

    The run fills the fleet for a few, is measured for a few more, and goes on for one, so that no measured request
    gains from the drain.
    """

    fill_turnovers: int
    measured_turnovers: int
    least_measured: int  # requests
    most_of_a_trace: int  # requests
    largest_turnover: int  # past this, a part of the fleet stands for the whole


SHORT = Length(2, 1, 10_000, 20_000, 1_000)  # for a search's trials
LONG = Length(3, 3, 20_000, 100_000, 16_000)  # 200 requests lie past the 99th percentile
LONGEST = LONG._replace(least_measured=100_000)  # for the rate that a plan promises


@dataclass
class Steady:
    cluster: Cluster
    traffic: Traffic
    length: Length = LONG
    replayed: int = field(default=0, init=False)  # requests, in all its runs so far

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
        window = Window(self.length.fill_turnovers * turnover, count - turnover, turnover)
        return window if window.stop - window.start >= self._least_measured(turnover) else None

    def tok_s(self, rate: float) -> float:
        run, window = self._run(rate)
        return run.tok_s(window)

    @cached_property
    def saturated_rate(self) -> float:
        """Requests per second that the fleet gets through before some instance's queue never empties."""
        if any(len(stage.counts) > 1 for stage in self.cluster.stages):
            return replace(self, cluster=self.cluster.as_its_slowest()).saturated_rate
        run, window = self._run(math.inf)
        if not run.progress:  # prefill alone
            return run.completed.sum() / np.nanmax(run.ttft_s) / run.share if run.completed.any() else 0.0
        tokens = float((run.output_len * run.completed)[window.start : window.stop].mean())
        return run.tok_s(window) / tokens if tokens else 0.0

    @property
    def highest_stable_rate(self) -> float:
        return STABLE_SHARE * self.saturated_rate

    def is_stable(self, rate: float) -> bool:
        return rate <= self.highest_stable_rate * 1.002  # it moves about so much from one seed to another

    def attainment(self, rate: float, slo: Slo) -> float:
        """The share of requests within the SLOs in the long run, which is none where the queue grows without bound."""
        return float(self.measured(rate).within(slo).mean()) if self.is_stable(rate) else 0.0

    def highest_rate(self, slo: Slo, share: float, near: float | None = None) -> float:
        """That keeps `share` of the requests within the SLOs; 0 if not even a light load does.

        It is one of a fixed series of rates, so a guess that is `near` it only saves runs.
        """
        if not (top := self.highest_stable_rate):
            return 0.0
        rates = top * RATE_STEP ** -np.arange(math.log(1 / LIGHTEST_LOAD, RATE_STEP))
        fails, holds = -1, len(rates)  # indices
        probe, stride = (int((rates[:-1] > near).sum()), 2) if near else (0, 8)
        while holds - fails > 1:
            if self.attainment(rates[probe], slo) >= share:
                holds, probe = probe, max(probe - stride, (fails + probe) // 2)
            else:
                fails, probe = probe, min(probe + stride, (probe + holds) // 2)
            stride *= 2
        return float(rates[holds]) if holds < len(rates) else 0.0

    def measured(self, rate: float) -> Run:
        """The requests of a steady run that meet a filled fleet."""
        run, (start, stop, _) = self._run(rate)
        return run.of(slice(start, stop))

    def _least_measured(self, turnover: int) -> int:
        return max(self.length.measured_turnovers * turnover, self.length.least_measured)

    def _run(self, rate: float) -> tuple[Run, Window]:
        """It measures whole laps of a trace's rate curve, where they are not too long."""
        traffic, length, curve = self.traffic, self.length, self.traffic.follows_curve(rate)
        too_large = self.turnover(rate) / length.largest_turnover, curve * traffic.lap(rate) / length.most_of_a_trace
        part = self.cluster.one_in(math.ceil(max(too_large)))
        share = part.stages[0].share if curve else 1.0  # the run would slow the clock instead, and stretch the bursts
        turnover, lap = math.ceil(self.turnover(rate) * part.stages[-1].share), traffic.lap(rate * share)
        start, measured = length.fill_turnovers * turnover, self._least_measured(turnover)
        measured = max(measured, min(-(-measured // lap) * lap if curve else lap, length.most_of_a_trace))
        requests = traffic.at(rate * share, start + measured + turnover)
        requests = _out_of_step(requests, part.stages[0]) if math.isinf(rate) else requests
        self.replayed += len(requests)
        run = part.run(replace(requests, arrival_s=requests.arrival_s * share), traffic.seed)
        return run, Window(start, start + measured, turnover)


def _out_of_step(requests: Trace, first: PhaseServers) -> Trace:
    """With each prefill rank's first prompt partly done. Ranks that all began at once would never wait for another."""
    if not all(server.role.sends_cache for server in first.counts):
        return requests
    ranks, done = max(server.ranks for server in first.counts), np.zeros(len(requests))
    shares = np.repeat(np.arange(ranks) / ranks, len(first.instances))[: len(requests)]
    done[: len(shares)] = shares
    new_len = requests.input_len - requests.cached_len
    return replace(requests, cached_len=requests.cached_len + (done * new_len).astype(np.int64))
