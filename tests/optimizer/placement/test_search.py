import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.placement import Topology, condensed, greedy, imbalance, lower_bounds, quick, solve, synthetic_loads
from optimizer.placement.windows import MAX_WINDOWS


def windows(count, layers, experts):
    return np.concatenate([synthetic_loads(layers, experts, seed) for seed in range(count)])


@st.composite
def problems(draw):
    nodes = draw(st.integers(1, 3))
    per_node = draw(st.integers(1, 4))
    group = draw(st.integers(1, 4))
    groups = nodes * draw(st.integers(1, 3))
    grouped = draw(st.booleans())
    gpus = nodes * per_node
    experts = groups * group
    per_gpu = draw(st.integers(-(-experts // gpus), experts // nodes if grouped else experts))
    dispatch = draw(st.sampled_from(["even", "nearest"]))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    loads = np.floor(rng.lognormal(1, draw(st.sampled_from([0.5, 3])), (draw(st.integers(1, 3)), 2, experts)))
    return loads, Topology(gpus, gpus * per_gpu - experts, nodes, groups if grouped else None, dispatch)


@given(problems())
def test_every_search_is_valid_and_lies_above_the_bounds(oracle, problem):
    loads, topology = problem
    online = greedy(loads, topology)
    fast = quick(loads, topology)
    best = solve(loads, topology, time_limit=0.03)
    for packing in online, fast, best:
        oracle.assert_valid(packing.slots, loads.shape[2], topology)
        assert 1 - 1e-9 <= lower_bounds(loads)(topology) <= packing.imbalance + 1e-9
        assert best.lower_bound <= packing.imbalance + 1e-9
    assert best.imbalance <= fast.imbalance + 1e-9


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("experts", "topology"),
    [
        (8, Topology(2, 0)),
        (4, Topology(3, 2)),
        (6, Topology(3, 3)),
        (3, Topology(6, 3, 2, dispatch="nearest")),
        (4, Topology(4, 4, 2, dispatch="nearest")),
        (4, Topology(4, 4, 2, groups=4)),
        (4, Topology(6, 2, 2, groups=4)),
    ],
)
def test_small_cases_reach_and_prove_the_optimum(oracle, experts, topology, count):
    loads = windows(count, 1, experts) ** 2
    best = oracle.optimum(loads[:, 0], topology)
    packing = solve(loads, topology, time_limit=2)
    assert oracle.imbalance(loads[:, 0], packing.slots.reshape(topology.gpus, -1), topology) == pytest.approx(
        packing.imbalance
    )
    assert packing.imbalance == pytest.approx(best, rel=2e-4)
    assert best * (1 - 2e-4) <= packing.lower_bound <= best + 1e-9
    assert lower_bounds(loads)(topology) <= best + 1e-9


@pytest.mark.parametrize(
    ("experts", "topology"),
    [
        (128, Topology(1, 0)),
        (128, Topology(2, 128)),
        (256, Topology(320, 64, 40, dispatch="nearest")),
        (256, Topology(144, 32)),
        (384, Topology(48, 48, 6, dispatch="nearest")),
        (512, Topology(32, 32, 4, 8)),
        (128, Topology(80, 32, 4, 8)),
    ],
)
def test_idle_and_huge_experts_at_real_sizes(oracle, experts, topology):
    loads = synthetic_loads(3, experts)
    loads[0, 0, ::2] = 0
    loads[0, 1, 5] = 1e6
    loads[0, 2, 1:] = 0
    oracle.assert_valid(solve(loads, topology, time_limit=0.05).slots, experts, topology)


@pytest.mark.parametrize(("gpus", "expected"), [(8, 1.19), (64, 2.5)])
def test_one_expert_at_ten_times_the_others(gpus, expected):
    loads = np.ones((1, 1, 384))
    loads[..., 0] = 10
    packing = quick(loads, Topology(gpus, 0))
    assert packing.imbalance * 393 / 384 == pytest.approx(expected, abs=0.005)  # published against the mean of 384
    assert packing.lower_bound == pytest.approx(packing.imbalance)


@pytest.mark.parametrize("dispatch", ["even", "nearest"])
def test_swaps_come_close_to_the_mean_where_greedy_does_not(dispatch):
    loads = synthetic_loads(8, 256)
    topology = Topology(64, 64, 8, dispatch=dispatch)
    assert solve(loads, topology, time_limit=0).imbalance < 1.003 < 1.01 < greedy(loads, topology).imbalance


def test_nearest_dispatch_gets_counts_that_share_whole_senders_evenly():
    slots = quick(synthetic_loads(8, 256), Topology(32, 32, 4, dispatch="nearest")).slots
    assert {count for row in slots for count in np.bincount(row)} <= {1, 2, 4, 8}


def test_two_slots_per_gpu_get_better_counts_and_a_proof():
    loads = synthetic_loads(2, 64, seed=1)
    topology = Topology(36, 8)
    start = quick(loads, topology)
    best = solve(loads, topology, time_limit=3)
    assert start.lower_bound * 1.01 < best.lower_bound
    assert best.imbalance < min(start.imbalance * 0.995, best.lower_bound * 1.005)


def test_each_window_is_balanced_and_not_only_their_sum():
    loads = windows(3, 4, 128)
    topology = Topology(8, 8)
    on_the_sum = solve(loads.sum(axis=0, keepdims=True), topology, time_limit=0).slots
    assert solve(loads, topology, time_limit=0).imbalance < 1.02 < 1.1 < imbalance(loads, on_the_sum, topology)


def test_windows_count_equally_whatever_their_totals():
    loads = windows(2, 3, 32)
    topology = Topology(8, 8)
    scaled = loads * np.array([1, 1024])[:, None, None]
    assert np.array_equal(solve(loads, topology, time_limit=0).slots, solve(scaled, topology, time_limit=0).slots)


def test_a_layer_is_scored_on_the_windows_in_which_it_saw_tokens():
    loads = np.array([[[3.0, 1]], [[0, 0]]])
    packing = quick(loads, Topology(2, 0))
    assert packing.imbalance == packing.lower_bound == pytest.approx(1.5)


def test_many_windows_are_merged_but_scored_one_by_one(oracle):
    loads = windows(100, 1, 4)
    topology = Topology(2, 0)
    packing = solve(loads, topology, time_limit=0.2)
    assert len(condensed(loads)) == MAX_WINDOWS
    assert packing.imbalance == pytest.approx(oracle.imbalance(loads[:, 0], packing.slots.reshape(2, -1), topology))
    assert packing.lower_bound <= oracle.optimum(loads[:, 0], topology)


def test_a_run_repeats_and_reports_its_progress():
    loads = windows(2, 6, 64)
    topology = Topology(24, 8)
    reports = []
    first = solve(loads, topology, time_limit=0.3, seed=3, progress=lambda *report: reports.append(report))
    assert np.array_equal(first.slots, solve(loads, topology, time_limit=0.3, seed=3).slots)
    assert reports == sorted(reports)
    assert reports[-1][0] == reports[-1][1]


def test_without_effort_no_solver_is_imported():
    code = (
        "import sys; from optimizer.placement import *; solve(synthetic_loads(2, 16), Topology(12, 8), time_limit=0);"
        "assert not {'ortools', 'scipy', 'polars'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
