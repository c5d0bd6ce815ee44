"""How much of its capacity an instance can use when requests come at random, found by replay.

One instance is replayed alone, with its share of the requests under round robin. The more instances, the steadier that
stream, which a prefill or a decode instance finds easier. An aggregated one does not: it then stalls its batch for each
prompt, instead of once for a few.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Self

import numpy as np

from constraints import Slo
from studies.day.timetable import Timetable
from studies.pools import Pool
from studies.replay import Traffic
from studies.replay.cluster import Cluster
from studies.replay.run import Run

LOADS = [percent / 100 for percent in (*range(5, 90, 5), 88, *range(90, 100, 2))]
MARGIN = 0.98  # on the load that passed, since misses come in spells and a short run may meet none
MOST_PEERS, COUNTLESS_PEERS = 8, 10**6  # instances in a round robin: that are counted on, and that make it even
FILL_TURNOVERS = 3  # a turnover is the requests that arrive while one is served
LARGEST_TURNOVER, LARGEST_FLEET_TURNOVER = 25_000, 10_000
QUEUED_PASSES = 3  # without a TTFT SLO, a first token later than this many full passes shows a growing queue


def max_load(timetable: Timetable, attain: float, seed: int) -> float:
    """The share of its capacity that keeps the SLOs at all of the day's extremes; 0 if none does.

    A request meets a prefill and a decode instance, so each may cause half of the misses.
    """
    role, day, loads = timetable.pool.role, timetable.day, list(LOADS)
    share = 1 - (1 - attain) / (2 if role.disaggregated else 1)
    fewest = int(np.ceil(day.requests_per_s / timetable.capacity).min().clip(1, MOST_PEERS))
    for window in day.extremes:
        probe = Probe.of([timetable.pool], timetable, window, seed)
        keeps = partial(probe.keeps, share, timetable.capacity[window])
        if role.prefills and role.decodes:  # from below, since a higher load may pass where a lower one does not
            loads = list(takewhile(partial(keeps, peers=COUNTLESS_PEERS), loads))
        while loads and not keeps(loads[-1], peers=fewest):
            loads.pop()
    return MARGIN * loads[-1] if loads else 0.0


def overloaded(timetables: Sequence[Timetable], attain: float, seed: int) -> Timetable | None:
    """The pool that is to blame, if the whole fleet misses the SLOs in some pool's tightest window.

    Alone, a decode instance does not see that prefill hands it a pass's requests at once. Small batches suffer from it.
    """
    for window in dict.fromkeys(int(own.load.argmax()) for own in timetables):
        pools = [own.pool.replace(instances=int(own.counts[window])) for own in timetables]
        probe, rate = Probe.of(pools, timetables[0], window, seed), timetables[0].day.requests_per_s[window]
        if rate * probe.stay_s <= LARGEST_FLEET_TURNOVER and (run := probe.run(rate)).within(probe.slo).mean() < attain:
            late, slow = (run.ttft_s > probe.slo.ttft_s).sum(), (run.tpot_s > probe.slo.tpot_s).sum()
            return timetables[0 if late > slow else -1]
    return None


@dataclass(frozen=True)
class Probe:
    """Some instances at one window's lengths."""

    cluster: Cluster
    traffic: Traffic
    stay_s: float  # of a request, at full load
    slo: Slo

    @classmethod
    def of(cls, pools: Sequence[Pool], like: Timetable, window: int, seed: int) -> Self:
        """For the task and the day of a timetable."""
        task, workload, traffic = like.option.space.task, like.day.workload(window), like.day.traffic(window, seed)
        cluster, slo = Cluster.of(pools, task.systems, workload, task.acceptance), task.slo
        servers = [server for stage in cluster.stages for server in stage.counts]
        if math.isinf(slo.ttft_s) and (ttft_s := sum(server.ttft_s for server in servers)):
            longest = max(1.0, traffic.sample.input_len.max() / workload.input_len)
            slo = replace(slo, ttft_s=QUEUED_PASSES * ttft_s * longest)
        return cls(cluster, traffic, sum(own.ttft_s + own.tpot_s * workload.output_len for own in servers), slo)

    def keeps(self, share: float, capacity: float, load: float, peers: int) -> bool:
        return self.run(load * capacity, peers).within(self.slo).mean() >= share

    def run(self, rate: float, peers: int = 1) -> Run:
        """One in `peers` of Poisson arrivals, once the batches have filled. Even ones need only a short run."""
        turnover = min(math.ceil(rate * self.stay_s), LARGEST_TURNOVER)
        start = FILL_TURNOVERS * turnover
        stop = start + (max(turnover, 300) if peers == COUNTLESS_PEERS else max(5 * turnover, 10_000))
        gaps_s = np.random.default_rng(self.traffic.seed).gamma(peers, 1 / (peers * rate), stop + turnover)
        requests = replace(self.traffic.recorded(len(gaps_s)), arrival_s=gaps_s.cumsum())
        return self.cluster.run(requests, self.traffic.seed).of(slice(start, stop))
