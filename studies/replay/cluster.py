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
from studies.replay.instance import serve
from studies.replay.routing import route
from studies.replay.run import Run
from studies.replay.server import Server
from studies.replay.traffic import subset


@dataclass(frozen=True)
class PhaseServers:
    """The instances of one phase."""

    counts: Mapping[Server, int]
    share: float = 1.0  # of the fleet's instances in this phase

    @property
    def instances(self) -> list[Server]:
        return [server for server, count in self.counts.items() for _ in range(count)]

    @property
    def prefills(self) -> bool:
        return next(iter(self.counts)).role.prefills

    @property
    def requests_per_s(self) -> float:
        """The router gives all instances the same, so the slowest sets the pace."""
        return min(server.requests_per_s for server in self.counts) * sum(self.counts.values())

    def fits(self, requests: Trace) -> Flags:
        return np.any([server.fits(requests) for server in self.counts], axis=0)

    def one_in(self, many: int) -> "PhaseServers":
        part = PhaseServers({server: math.ceil(count / many) for server, count in self.counts.items()})
        return replace(part, share=self.share * sum(part.counts.values()) / sum(self.counts.values()))


@dataclass(frozen=True)
class Cluster:
    stages: tuple[PhaseServers, ...]  # prefill and decode, or the aggregated instances alone

    @classmethod
    def of(
        cls, pools: Sequence[Pool], systems: Mapping[Phase, System], workload: Workload, acceptance: Sequence[float]
    ) -> Self:
        return cls.of_servers({Server(systems[p.phase], p, workload, acceptance): p.instances for p in pools})

    @classmethod
    def of_servers(cls, counts: Mapping[Server, int]) -> Self:
        phases = ({s: n for s, n in counts.items() if s.role is role} for role in ROLES.values())
        return cls(tuple(PhaseServers(own) for own in phases if own))

    @property
    def requests_per_s(self) -> float:
        """At full load, by the cost model alone, as are the two times below."""
        return min(stage.requests_per_s / stage.share for stage in self.stages)

    @property
    def ttft_s(self) -> float:
        return max(server.ttft_s for stage in self.stages for server in stage.counts)

    @property
    def tpot_s(self) -> float:
        return max(server.tpot_s for stage in self.stages for server in stage.counts)

    def one_in(self, many: int) -> "Cluster":
        """A part that stands for the whole: its runs slow the traffic so that each instance keeps its load."""
        return Cluster(tuple(stage.one_in(many) for stage in self.stages))

    def as_its_slowest(self) -> "Cluster":
        """With every instance of a phase like its slowest, whose queue is the first to grow."""
        slowest = (min(stage.counts, key=lambda server: server.requests_per_s) for stage in self.stages)
        pairs = zip(slowest, self.stages, strict=True)
        return Cluster(tuple(replace(stage, counts={server: sum(stage.counts.values())}) for server, stage in pairs))

    def run(self, requests: Trace, seed: int) -> Run:
        """A prefill or decode phase may also run alone, as if the other took no time."""
        served = np.flatnonzero(np.all([stage.fits(requests) for stage in self.stages], axis=0))
        ttft_s, rest_s, joined_s = np.full((3, len(requests)), np.nan)
        ttft_s[served] = rest_s[served] = 0.0
        sent_s = np.full(len(requests), np.inf)
        rng, progress, ready_s, share = np.random.default_rng([seed, 1]), [], requests.arrival_s, 1.0
        for stage in self.stages:
            ready_s, share = ready_s * (share / stage.share), stage.share
            requests = replace(requests, arrival_s=ready_s.copy(), home=requests.home if stage.prefills else None)
            served = served[np.argsort(ready_s[served], kind="stable")]
            for server, own in route(stage.instances, subset(requests, served)):
                queue = subset(requests, index := served[own])
                if queue.home is not None:  # now among this instance's ranks
                    queue = replace(queue, home=queue.home * sum(stage.counts.values()) % 1)
                ready_s[index], decoded = serve(server, queue, rng, sent_s[index])
                sent_s[index] = server.transfer_s(queue)
                ttft_s[index] += ready_s[index] - queue.arrival_s
                if decoded:
                    joined_s[index] = decoded.joined_s
                    rest_s[index] = decoded.left_s - (joined_s if server.role.prefills else ready_s)[index]
                    progress.append((decoded.clock_s, decoded.tokens))
        return Run(requests.output_len, ttft_s, rest_s, joined_s, progress, share)
