import math

import numpy as np
import pytest

from constraints.slo import Slo
from costmodel.specs.workload import Trace, Workload
from studies.replay.steady import Steady
from studies.replay.traffic import Traffic

TRAFFIC = Traffic.of(None, Workload.fixed(1000, 100))
FLEETS = {
    "prefill binds": [("prefill", 1, 2), ("decode", 20, 2)],
    "decode binds, in two sizes": [("prefill", 20, 2), ("decode", 2, 1), ("decode", 1, 4)],
    "aggregated, in two sizes": [("aggregated", 2, 1), ("aggregated", 1, 4)],
    "too large to run whole": [("prefill", 3001, 2), ("decode", 7001, 4)],
}


@pytest.mark.parametrize("name", FLEETS)
def test_saturation_agrees_with_the_cost_model(cluster, pool, name):
    fleet = cluster(*(pool(*row) for row in FLEETS[name]))
    assert Steady(fleet, TRAFFIC).saturated_rate == pytest.approx(fleet.requests_per_s, rel=0.05)


def test_below_saturation_the_output_is_what_arrives(cluster, pool):
    fleet = cluster(*(pool(*row) for row in FLEETS["too large to run whole"]))
    rate = fleet.requests_per_s / 2
    assert Steady(fleet, TRAFFIC).tok_s(rate) == pytest.approx(100 * rate, rel=0.03)


def test_the_highest_rate_attains_and_a_higher_one_does_not(cluster, pool):
    fleet = cluster(pool("prefill", tokens_per_gpu=1000), pool("decode", 8))
    steady, slo = Steady(fleet, TRAFFIC), Slo(ttft_s=3 * fleet.ttft_s)
    rate = steady.highest_rate(slo, 0.99)
    assert steady.attainment(rate, slo) >= 0.99 > steady.attainment(1.05 * rate, slo) > 0


def test_a_growing_queue_attains_nothing_even_without_limits(cluster, pool):
    steady = Steady(cluster(pool("aggregated")), TRAFFIC)
    assert steady.attainment(1.1 * steady.saturated_rate, Slo()) == 0
    assert 0.9 < steady.highest_rate(Slo(), 0.99) / steady.saturated_rate < 1


def test_a_trace_repeats_and_keeps_its_bursts_at_any_rate():
    traffic = Traffic(Trace(np.array([0.0, 0, 4]), np.array([5, 6, 7]), np.ones(3, int), np.zeros(3, int)))
    assert traffic.recorded(5).arrival_s.tolist() == [0, 0, 4, 6, 6]
    assert traffic.at(2, 5).arrival_s == pytest.approx([0, 0, 4 / 3, 2, 2])
    assert traffic.at(2, 5).input_len.tolist() == [5, 6, 7, 5, 6]
    assert traffic.at(math.inf, 5).rate == math.inf


@pytest.mark.parametrize("instances", [(1, 8), (8, 1)], ids=["sending", "receiving"])
def test_caches_share_the_nics(cluster, pool, instances):
    workload = Workload.fixed(20_000, 4, cache_hit=0.999)
    fleet = cluster(pool("prefill", instances[0]), pool("decode", instances[1]), workload=workload)
    cache_bytes = 20_000 * fleet.stages[0].instances[0].system.model.kv_bytes_per_token("bf16")
    assert Steady(fleet, Traffic.of(None, workload)).saturated_rate == pytest.approx(43e9 / cache_bytes, rel=0.03)


def test_a_small_instance_sets_the_pace_of_a_large_one(cluster, pool):
    small, mixed = (Steady(cluster(pool("aggregated"), pool("aggregated", gpus=g)), TRAFFIC) for g in (1, 4))
    assert mixed.saturated_rate == pytest.approx(small.saturated_rate, rel=0.02)


def bursty(scale):
    """A request a second for 10 minutes, and ten a second more for 30 s in the middle."""
    arrival_s = np.sort(np.concatenate([np.arange(600.0), np.linspace(300, 330, 300)]))
    return Traffic(Trace(arrival_s, np.arange(1, 901), np.ones(900, int), np.zeros(900, int)), scale=scale)


@pytest.mark.parametrize(("scale", "burst_s"), [("rate", 30), ("clock", 1.5)])
def test_a_burst_keeps_its_length_only_if_the_rate_is_scaled(scale, burst_s):
    traffic = bursty(scale)
    requests = traffic.at(30, traffic.lap(30))
    tenths = np.histogram(requests.arrival_s, np.arange(0, 601, burst_s / 10))[0]
    assert np.sum(tenths > 100 * burst_s / 10) == pytest.approx(10, abs=4)
    assert requests.rate == pytest.approx(30, rel=0.03)
    assert requests.input_len.mean() == pytest.approx(450.5, rel=1e-3)


def test_less_than_a_lap_comes_from_the_busiest_stretch():
    assert 280 < np.median(bursty("rate").at(30, 2000).arrival_s) < 340
