"""A fleet's instances, and one run of requests through them.

Neither the router nor prefill looks downstream, so each instance is simulated alone, one phase after the other.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from costmodel.arrays import Flags
from costmodel.roles import ROLES, Phase
from costmodel.specs import Trace, Workload
from costmodel.system import System
from studies.pools import Pool
from studies.replay.batch import Batch
from studies.replay.decode import decode, prefill_and_decode
from studies.replay.prefill import prefill
from studies.replay.routing import route
from studies.replay.run import Run
from studies.replay.server import Server
from studies.replay.traffic import subset


@dataclass(frozen=True)
class PhaseServers:
    """The instances of one phase."""

    counts: Mapping[Server, int]
    share: float = 1.0  # of the fleet's capacity in this phase

    @property
    def instances(self) -> list[Server]:
        return [server for server, count in self.counts.items() for _ in range(count)]

    @property
    def requests_per_s(self) -> float:
        return sum(server.requests_per_s * count for server, count in self.counts.items())

    def fits(self, requests: Trace) -> Flags:
        return np.any([server.fits(requests) for server in self.counts], axis=0)

    def one_in(self, many: int) -> "PhaseServers":
        part = PhaseServers({server: math.ceil(count / many) for server, count in self.counts.items()})
        return replace(part, share=self.share * part.requests_per_s / self.requests_per_s)


@dataclass(frozen=True)
class Cluster:
    stages: tuple[PhaseServers, ...]  # prefill and decode, or the aggregated instances alone

    @classmethod
    def of(
        cls, pools: Sequence[Pool], systems: Mapping[Phase, System], workload: Workload, acceptance: Sequence[float]
    ) -> Self:
        counts = {Server(systems[pool.phase], pool, workload, acceptance): pool.instances for pool in pools}
        phases = ({s: n for s, n in counts.items() if s.role is role} for role in ROLES.values())
        return cls(tuple(PhaseServers(own) for own in phases if own))

    @property
    def prefilling(self) -> PhaseServers:
        return next(stage for stage in self.stages if next(iter(stage.counts)).role.prefills)

    @property
    def decoding(self) -> PhaseServers:
        return next(stage for stage in self.stages if next(iter(stage.counts)).role.decodes)

    @property
    def requests_per_s(self) -> float:
        """At full load, by the cost model alone, as are the two times below."""
        return min(stage.requests_per_s / stage.share for stage in self.stages)

    @property
    def ttft_s(self) -> float:
        return max(server.ttft_s for server in self.prefilling.counts)

    @property
    def tpot_s(self) -> float:
        return max(server.tpot_s for server in self.decoding.counts)

    def one_in(self, many: int) -> "Cluster":
        """A part that stands for the whole: its runs slow the traffic so that each instance keeps its load."""
        return Cluster(tuple(stage.one_in(many) for stage in self.stages))

    def run(self, requests: Trace, seed: int) -> Run:
        first, last = self.prefilling, self.decoding
        ttft_s, wait_s, decode_s, joined_s = np.full((4, len(requests)), np.nan)
        served = np.flatnonzero(first.fits(requests) & last.fits(requests))
        requests = replace(requests, arrival_s=requests.arrival_s / first.share)

        if first is not last:
            for server, own in route(first.instances, subset(requests, served)):
                prompts = subset(requests, index := served[own])
                ttft_s[index] = prefill(server, prompts) + server.transfer_s(prompts) - prompts.arrival_s
            requests = replace(requests, arrival_s=(requests.arrival_s + ttft_s) * (first.share / last.share))
            served = served[np.argsort(requests.arrival_s[served], kind="stable")]

        rng, progress = np.random.default_rng([seed, 1]), []
        for server, own in route(last.instances, subset(requests, served)):
            queue = subset(requests, index := served[own])
            batch = Batch(server, queue, rng)
            if first is last:
                ttft_s[index], wait_s[index] = prefill_and_decode(server, batch, queue) - queue.arrival_s, 0.0
            else:
                decode(batch, queue)
                wait_s[index] = batch.joined_s - queue.arrival_s
            joined_s[index], decode_s[index] = batch.joined_s, np.subtract(batch.left_s, batch.joined_s)
            progress.append((np.array(batch.clock_s), np.array(batch.decoded)))
        return Run(requests.output_len, ttft_s, wait_s + decode_s, joined_s, progress, last.share)
