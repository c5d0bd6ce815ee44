import math
from dataclasses import replace

import numpy as np
import pytest

from constraints.slo import Slo
from costmodel.delivery import predict
from costmodel.deployment import Deployment
from costmodel.specs.workload import Trace, Workload
from costmodel.traffic import Traffic
from optimizer.promise import Promise
from optimizer.replay import Attainment, Simulation, simulate
from optimizer.replay.requests import Requests

TRAFFIC = Traffic(Workload.fixed(1000, 100))
FLEETS = {
    "prefill binds": [("prefill", 1, 2), ("decode", 20, 2)],
    "decode binds, in two sizes": [("prefill", 20, 2), ("decode", 2, 1), ("decode", 1, 4)],
    "aggregated, in two sizes": [("aggregated", 2, 1), ("aggregated", 1, 4)],
    "too large to run whole": [("prefill", 3001, 2), ("decode", 7001, 4)],
}


@pytest.fixture
def deployment(pool):
    return lambda name: Deployment(tuple(pool(*row) for row in FLEETS[name]))


@pytest.mark.parametrize("name", FLEETS)
def test_saturation_agrees_with_the_prediction(deployment, name):
    fleet = deployment(name)
    assert simulate(fleet, TRAFFIC).tok_s == pytest.approx(predict(fleet, TRAFFIC).tok_s, rel=0.03)


@pytest.mark.parametrize("name", list(FLEETS)[:3])
def test_the_whole_fleet_settles_below_its_saturated_rate_and_not_above(deployment, name):
    """The saturated rate is found on single instances; this runs them all, behind the router."""
    simulation = Simulation(deployment(name), TRAFFIC)

    def growth(load):
        run = simulation.cluster.run(simulation.requests.at(load * simulation.delivery.requests_per_s, 40_000), 0)
        stay_s = run.ttft_s + run.rest_s
        return np.quantile(stay_s[30_000:], 0.9) / np.quantile(stay_s[10_000:20_000], 0.9)

    assert growth(0.95) < 1.2 < 1.5 < growth(1.15)


@pytest.mark.parametrize("deliver", [predict, simulate])
def test_a_lost_node_stops_every_instance_on_it(pool, deliver):
    shared = Deployment((replace(pool("aggregated", 10), sharing={4: 2, 2: 1}),))
    left = [deliver(shared, TRAFFIC, lost_nodes).tok_s for lost_nodes in range(3)]
    assert np.divide(left, left[0]) == pytest.approx([1, 0.6, 0.2])


def test_below_saturation_the_output_is_what_arrives(deployment):
    simulation = Simulation(deployment("too large to run whole"), TRAFFIC)
    rate = simulation.delivery.requests_per_s / 2
    assert simulation.tok_s(rate) == pytest.approx(100 * rate, rel=0.03)


@pytest.mark.parametrize("pools", [[("prefill", 1, 1), ("decode", 8, 1)], [("aggregated", 1, 8)]])
def test_every_rate_up_to_the_highest_attains_on_another_seed_and_a_higher_one_does_not(pool, pools):
    simulation = Simulation(Deployment(tuple(pool(*row, tokens_per_gpu=1000) for row in pools)), TRAFFIC)
    slo = Slo(simulation.predicted.tpot_s, 3 * simulation.predicted.ttft_s)
    rate = Attainment(simulation, Promise(slo, 0.99), confirms=True).highest_rate()
    *lower, higher = (simulation.with_seed(77).measured(x * rate).within(slo).mean() for x in (0.5, 0.9, 1, 1.15))
    assert min(lower) >= 0.99 > higher


def test_a_growing_queue_attains_nothing_even_without_limits(pool):
    simulation = Simulation(Deployment((pool("aggregated"),)), TRAFFIC)
    attainment = Attainment(simulation, Promise(Slo(), 0.99), False)
    saturated = simulation.delivery.requests_per_s
    assert not attainment.holds(1.01 * saturated)
    assert 0.9 < attainment.highest_rate() / saturated < 1


def test_a_served_demand_excuses_only_what_an_idle_fleet_misses(pool):
    """A fifth of the prompts are too long for the limit."""
    prompts = np.resize([1000, 1000, 1000, 1000, 8000], 100)
    trace = Trace(np.zeros(100), prompts, np.full(100, 100), np.zeros(100, int))
    fleet = Deployment((pool("prefill", 2), pool("decode", 20)))
    simulation = Simulation(fleet, Traffic(Workload.of_trace(trace), trace))
    slo = Slo(ttft_s=2 * simulation.idle.ttft_s.min())
    assert Attainment(simulation, Promise(slo, 0.9), False).highest_rate() == 0
    rate = Attainment(simulation, Promise(slo, 0.9, of_idle=True), False).highest_rate()
    assert 0.9 * 0.8 <= simulation.measured(rate).within(slo).mean() < 0.8


def test_a_trace_repeats_and_keeps_its_bursts_at_any_rate():
    trace = Trace(np.array([0.0, 0, 4]), np.array([5, 6, 7]), np.ones(3, int), np.zeros(3, int))
    traffic = Requests(trace, scale="clock")
    assert traffic.recorded(5).arrival_s.tolist() == [0, 0, 4, 6, 6]
    assert traffic.at(2, 5).arrival_s == pytest.approx([0, 0, 4 / 3, 2, 2])
    assert traffic.at(2, 5).input_len.tolist() == [5, 6, 7, 5, 6]
    assert traffic.at(math.inf, 5).rate == math.inf


@pytest.mark.parametrize("instances", [(1, 8), (8, 1)], ids=["sending", "receiving"])
def test_caches_share_the_nics(pool, instances):
    fleet = Deployment((pool("prefill", instances[0]), pool("decode", instances[1])))
    cache_bytes = 20_000 * fleet.pools[0].system.model.kv_bytes_per_token("bf16")
    delivery = simulate(fleet, Traffic(Workload.fixed(20_000, 4, cache_hit=0.999)))
    assert delivery.requests_per_s == pytest.approx(43e9 / cache_bytes, rel=0.03)


@pytest.mark.parametrize("deliver", [predict, simulate])
def test_a_small_instance_sets_the_pace_of_a_large_one(pool, deliver):
    small, mixed = (deliver(Deployment((pool("aggregated"), pool("aggregated", gpus=g))), TRAFFIC) for g in (1, 4))
    assert mixed.tok_s == pytest.approx(small.tok_s, rel=0.02)


def bursty(scale):
    """A request a second for 10 minutes, and ten a second more for 30 s in the middle."""
    arrival_s = np.sort(np.concatenate([np.arange(600.0), np.linspace(300, 330, 300)]))
    return Requests(Trace(arrival_s, np.arange(1, 901), np.ones(900, int), np.zeros(900, int)), scale=scale)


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
