"""A deployment under some traffic, once it has filled: what it sustains, and what its requests see at any rate."""

import copy
import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from costmodel.delivery import Delivery, predict
from costmodel.deployment import Deployment
from costmodel.traffic import Traffic
from optimizer.promise import STABLE_LOAD
from optimizer.replay.caches import sample_of
from optimizer.replay.cluster import Cluster
from optimizer.replay.requests import Requests, Turns
from optimizer.replay.run import Run, Window
from optimizer.replay.saturation import instance_rate

SEED_NOISE = 1.005  # the saturated rate moves about so much from one seed to another
LEAST_IDLE_REQUESTS, MOST_IDLE_REQUESTS = 4_000, 20_000
IDLE_GAP_S = 1e5  # longer than any request takes


class Length(NamedTuple):
    """The length of a steady run. A turnover is the requests that arrive while one is served.

    The run fills the fleet for a few, is measured for a few more, and goes on for one, so that no measured request
    gains from the drain.
    """

    fill_turnovers: int
    measured_turnovers: int
    least_measured: int  # requests
    most_of_a_trace: int  # requests
    largest_turnover: int  # past this, a part of the fleet stands for the whole


SHORT = Length(2, 1, 10_000, 20_000, 4_000)  # for a search's trials
LONG = Length(3, 3, 20_000, 100_000, 16_000)  # 200 requests lie past the 99th percentile


def simulate(deployment: Deployment, traffic: Traffic, lost_nodes: int = 0, seed: int = 0) -> Delivery:
    """As `predict` at full load, but with the rates that a replay gets through."""
    return Simulation(deployment.without(lost_nodes), traffic, seed).delivery


class Simulation:
    """Cache hits are settled once, at the traffic's rate or else at full load, and hold for runs at every rate."""

    def __init__(self, deployment: Deployment, traffic: Traffic, seed: int = 0) -> None:
        self.deployment = deployment
        self.traffic = traffic
        self.predicted = predict(deployment, traffic)
        self.cluster = Cluster.of(deployment, self.predicted.workload)
        self.requests = self._requests(seed)

    def with_seed(self, seed: int) -> Self:
        """A copy with another seed, which shares this one's tables of step times."""
        other = copy.copy(self)
        other.requests = self._requests(seed)
        return other

    def _requests(self, seed: int) -> Requests:
        rate = min(self.traffic.rate, self.predicted.requests_per_s)
        sample = sample_of(self.traffic, self.predicted.workload, self.cluster.stages[0], rate, seed)
        return Requests(sample, seed, self.traffic.scale)

    @cached_property
    def delivery(self) -> Delivery:
        rates = tuple(instance_rate(server, self.requests) for stage in self.cluster.stages for server in stage.counts)
        return replace(self.predicted, requests_per_s=self.deployment.routed_rate(rates), instance_rates=rates)

    def is_stable(self, rate: float) -> bool:
        return bool(rate <= STABLE_LOAD * self.delivery.requests_per_s * SEED_NOISE)

    @cached_property
    def idle(self) -> Run:
        """A run in which each request has the fleet to itself. No number of instances does better."""
        size = len(self.requests.sample)
        count = min(size * math.ceil(LEAST_IDLE_REQUESTS / size), MOST_IDLE_REQUESTS)
        requests = replace(self.requests.shuffled(count), arrival_s=IDLE_GAP_S * np.arange(count))
        return self.cluster.one_of_each().run(requests, self.requests.seed)

    def turnover(self, rate: float) -> int:
        return self.cluster.turnover(rate, self.requests.sample)

    def window(self, rate: float, count: int) -> Window | None:
        """The part to measure of a run of `count` requests, if the run is long enough."""
        turnover = self.turnover(rate)
        window = Window(LONG.fill_turnovers * turnover, count - turnover, turnover)
        return window if window.stop - window.start >= _least_measured(LONG, turnover) else None

    def tok_s(self, rate: float) -> float:
        run, window = self._steady_run(rate, LONG)
        return run.tok_s(window)

    def measured(self, rate: float, length: Length = LONG) -> Run:
        """The requests of a steady run that meet a filled fleet."""
        run, window = self._steady_run(rate, length)
        return run.of(slice(window.start, window.stop))

    def _steady_run(self, rate: float, length: Length) -> tuple[Run, Window]:
        """A run and the part of it to measure: whole laps of a trace's rate curve, where they are not too long."""
        requests = self.requests
        laps_too_long = requests.lap(rate) / length.most_of_a_trace if requests.follows_curve else 0.0
        part = self.cluster.scaled_down(math.ceil(max(self.turnover(rate) / length.largest_turnover, laps_too_long)))
        share = part.stages[0].share
        turnover = math.ceil(self.turnover(rate) * part.stages[-1].share)

        lap = requests.lap(rate * share)
        least = _least_measured(length, turnover)
        measured = max(least, min(-(-least // lap) * lap, length.most_of_a_trace))
        start = length.fill_turnovers * turnover
        turns = Turns(part.stages[0].count, self.cluster.stages[0].count)
        run = part.run(requests.at(rate, start + measured + turnover, turns), requests.seed)
        return run, Window(start, start + measured, turnover)


def _least_measured(length: Length, turnover: int) -> int:
    return max(length.measured_turnovers * turnover, length.least_measured)
