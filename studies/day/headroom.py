"""How much of its capacity an instance can use when requests come at random, found by replay.

One instance is replayed alone. Round robin over several gives each a steadier stream, so its load holds for any count.
"""

import math
from dataclasses import replace

from constraints import Slo
from studies.day.timetable import Timetable
from studies.replay import Traffic
from studies.replay.cluster import Cluster

LOADS = (0.98, 0.96, 0.94, 0.92, 0.9, 0.87, 0.84, 0.8, 0.75, 0.7, 0.65, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05)
FILL_TURNOVERS, MEASURED_TURNOVERS = 3, 5  # a turnover is the requests that arrive while one is served
LEAST_MEASURED, MOST_REQUESTS = 10_000, 200_000
QUEUED_PASSES = 3  # without a TTFT SLO, a first token later than this many full passes shows a growing queue
MARGIN = 0.98  # on the load that passed, since misses come in spells and a short run may meet none


def max_load(timetable: Timetable, attain: float, seed: int) -> float:
    """The share of its capacity that keeps the SLOs at all of the day's extremes; 0 if none does.

    A request meets a prefill and a decode instance, so each may cause half of the misses.
    """
    task, pool, day = timetable.option.space.task, timetable.pool, timetable.day
    share = 1 - (1 - attain) / (2 if pool.role.disaggregated else 1)
    loads = list(LOADS)
    for window in day.extremes:
        instance = Cluster.of([pool], task.systems, day.workload(window), task.acceptance)
        traffic = day.traffic(window, seed)
        while loads and _attainment(instance, traffic, loads[0] * timetable.capacity[window], task.slo) < share:
            del loads[0]
    return MARGIN * loads[0] if loads else 0.0


def _attainment(instance: Cluster, traffic: Traffic, rate: float, slo: Slo) -> float:
    """Of the requests that meet a filled instance."""
    (server,) = instance.stages[0].counts
    if server.role.prefills and math.isinf(slo.ttft_s):
        slo = replace(slo, ttft_s=QUEUED_PASSES * server.ttft_s * _longest_over_mean(traffic))
    stay_s = server.ttft_s + server.tpot_s * float(traffic.sample.output_len.mean())
    turnover = min(math.ceil(rate * stay_s), MOST_REQUESTS // (FILL_TURNOVERS + MEASURED_TURNOVERS + 1))
    start = FILL_TURNOVERS * turnover
    stop = start + max(MEASURED_TURNOVERS * turnover, LEAST_MEASURED)
    return float(instance.run(traffic.at(rate, stop + turnover), traffic.seed).within(slo)[start:stop].mean())


def _longest_over_mean(traffic: Traffic) -> float:
    return float(traffic.sample.input_len.max() / traffic.sample.input_len.mean())
