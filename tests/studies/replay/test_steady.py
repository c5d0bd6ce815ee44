import math

import numpy as np
import pytest

from constraints.slo import Slo
from costmodel.specs.workload import Trace, Workload
from studies.replay.steady import Steady
from studies.replay.traffic import Traffic, mean_rate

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
    assert mean_rate(traffic.at(math.inf, 5)) == math.inf
