"""A deployment's instances, and one run of requests through them.

Neither the router nor prefill looks downstream, so each instance is simulated alone, one stage after the other.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from costmodel.arrays import Flags
from costmodel.deployment import Deployment
from costmodel.specs import Trace, Workload
from optimizer.replay.instance import serve
from optimizer.replay.requests import subset
from optimizer.replay.routing import route
from optimizer.replay.run import Run
from optimizer.replay.server import Server


@dataclass(frozen=True)
class Stage:
    """The instances of one phase."""

    counts: Mapping[Server, int]
    share: float = 1.0  # its share of the deployment's instances in this phase

    @property
    def count(self) -> int:
        return sum(self.counts.values())

    @property
    def instances(self) -> list[Server]:
        return [server for server, count in self.counts.items() for _ in range(count)]

    @property
    def prefills(self) -> bool:
        return next(iter(self.counts)).role.prefills

    def fits(self, requests: Trace) -> Flags:
        return np.any([server.fits(requests) for server in self.counts], axis=0)

    def scaled_down(self, factor: int) -> "Stage":
        part = Stage({server: math.ceil(count / factor) for server, count in self.counts.items()})
        return replace(part, share=self.share * part.count / self.count)


@dataclass(frozen=True)
class Cluster:
    stages: tuple[Stage, ...]  # prefill and decode, or the aggregated instances alone

    @classmethod
    def of(cls, deployment: Deployment, workload: Workload) -> Self:
        phases = deployment.phases.values()
        return cls(tuple(Stage({Server(pool, workload): int(pool.count) for pool in pools}) for pools in phases))

    def turnover(self, rate: float, sample: Trace) -> int:
        """About how many requests arrive while one is served. Long answers weigh more, since they settle later."""
        servers = [server for stage in self.stages for server in stage.counts]
        output_len = float(np.average(sample.output_len, weights=sample.output_len))
        stay_s = max(server.ttft_s for server in servers) + max(server.tpot_s for server in servers) * output_len
        most = min(server.requests_per_s * stage.count for stage in self.stages for server in stage.counts)
        return math.ceil(min(rate, most) * stay_s)

    def scaled_down(self, factor: int) -> "Cluster":
        """A part that stands for the whole. Each of its instances keeps its load."""
        return Cluster(tuple(stage.scaled_down(factor) for stage in self.stages))

    def one_of_each(self) -> "Cluster":
        return Cluster(tuple(Stage(dict.fromkeys(stage.counts, 1)) for stage in self.stages))

    def run(self, requests: Trace, seed: int) -> Run:
        """Runs the requests that come to the first stage. Where the next is another share of its phase, time is scaled.

        A prefill or decode stage may also run alone, as if the other took no time.
        """
        served = np.flatnonzero(np.all([stage.fits(requests) for stage in self.stages], axis=0))
        ttft_s, rest_s, joined_s, prefill_s = np.full((4, len(requests)), np.nan)
        ttft_s[served] = rest_s[served] = 0.0
        sent_s = np.full(len(requests), np.inf)
        rng = np.random.default_rng([seed, 1])
        progress = []
        ready_s = requests.arrival_s
        share = self.stages[0].share
        for stage in self.stages:
            ready_s = ready_s * (share / stage.share)
            share = stage.share
            requests = replace(requests, arrival_s=ready_s.copy(), home=requests.home if stage.prefills else None)
            served = served[np.argsort(ready_s[served], kind="stable")]
            for server, dealt in route(stage.instances, subset(requests, served)):
                index = served[dealt]
                queue = subset(requests, index)
                if queue.home is not None:  # now among this instance's ranks
                    queue = replace(queue, home=queue.home * stage.count % 1)
                ready_s[index], decoded = serve(server, queue, rng, sent_s[index])
                ttft_s[index] += ready_s[index] - queue.arrival_s
                if decoded:
                    joined_s[index] = decoded.joined_s
                    rest_s[index] = decoded.left_s - (joined_s if server.role.prefills else ready_s)[index]
                    progress.append((decoded.clock_s, decoded.tokens))
                else:
                    sent_s[index] = server.transfer_s(queue)
                    prefill_s[index] = ttft_s[index]
        return Run(requests.output_len, ttft_s, rest_s, joined_s, prefill_s, progress, share)
