"""How much of its capacity an instance can use when requests come at random, found by replay.

One instance is replayed alone. Round robin over several gives each a steadier stream, which a prefill or a decode
instance finds easier. An aggregated one does not: it then stalls its batch for each prompt, instead of once for a few.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Self

import numpy as np

from constraints import Slo
from studies.day.timetable import Timetable
from studies.replay import Traffic
from studies.replay.cluster import Cluster

LOADS = [percent / 100 for percent in (*range(5, 90, 5), 88, *range(90, 100, 2))]
MARGIN = 0.98  # on the load that passed, since misses come in spells and a short run may meet none
FILL_TURNOVERS = 3  # a turnover is the requests that arrive while one is served
LARGEST_TURNOVER = 25_000
QUEUED_PASSES = 3  # without a TTFT SLO, a first token later than this many full passes shows a growing queue


def max_load(timetable: Timetable, attain: float, seed: int) -> float:
    """The share of its capacity that keeps the SLOs at all of the day's extremes; 0 if none does.

    A request meets a prefill and a decode instance, so each may cause half of the misses.
    """
    role, loads = timetable.pool.role, list(LOADS)
    share = 1 - (1 - attain) / (2 if role.disaggregated else 1)
    for window in timetable.day.extremes:
        probe = Probe.of(timetable, window, seed)
        if role.prefills and role.decodes:  # from below, since a higher load may pass where a lower one does not
            loads = list(takewhile(partial(probe.keeps, share, evenly=True), loads))
        while loads and not probe.keeps(share, loads[-1]):
            loads.pop()
    return MARGIN * loads[-1] if loads else 0.0


@dataclass(frozen=True)
class Probe:
    """One instance at one window's lengths."""

    instance: Cluster
    traffic: Traffic
    capacity: float  # requests per second
    stay_s: float  # of a request, at full load
    slo: Slo

    @classmethod
    def of(cls, timetable: Timetable, window: int, seed: int) -> Self:
        task, workload = timetable.option.space.task, timetable.day.workload(window)
        instance = Cluster.of([timetable.pool], task.systems, workload, task.acceptance)
        (server,), traffic, slo = instance.stages[0].counts, timetable.day.traffic(window, seed), task.slo
        if server.role.prefills and math.isinf(slo.ttft_s):
            longest = max(1.0, traffic.sample.input_len.max() / workload.input_len)
            slo = replace(slo, ttft_s=QUEUED_PASSES * server.ttft_s * longest)
        stay_s = server.ttft_s + server.tpot_s * workload.output_len
        return cls(instance, traffic, timetable.capacity[window], stay_s, slo)

    def keeps(self, share: float, load: float, evenly: bool = False) -> bool:
        """Whether that share is within the SLOs once the instance has filled. Even arrivals need a shorter run."""
        rate = load * self.capacity
        turnover = min(math.ceil(rate * self.stay_s), LARGEST_TURNOVER)
        start = FILL_TURNOVERS * turnover
        stop = start + (max(turnover, 300) if evenly else max(5 * turnover, 10_000))
        requests = self.traffic.at(rate, stop + turnover)
        if evenly:
            requests = replace(requests, arrival_s=np.arange(len(requests)) / rate)
        return self.instance.run(requests, self.traffic.seed).within(self.slo)[start:stop].mean() >= share
