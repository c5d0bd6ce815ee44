import numpy as np
import pytest

from costmodel.errors import Infeasible
from optimizer.placement import Topology, imbalance, quick, rebalance, synthetic_loads

TOPOLOGIES = [Topology(8, 8), Topology(8, 8, 2, dispatch="nearest"), Topology(8, 8, 2, 4), Topology(40, 8)]


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_moves_stay_within_the_limit_and_pay_off(oracle, topology):
    running = quick(synthetic_loads(2, 32, 0), topology).slots
    loads = synthetic_loads(2, 32, 1)
    scores = []
    for max_moves in 0, 2, 8, 1000:
        packing = rebalance(loads, running, topology, max_moves, time_limit=0.05)
        oracle.assert_valid(packing.slots, 32, topology)
        assert (packing.slots != running).sum(axis=1).max() <= max_moves
        for before, after in zip(*(s.reshape(2 * topology.gpus, -1) for s in (running, packing.slots)), strict=True):
            assert not set(after[after != before]) & set(before)  # nothing is shuffled within a GPU
        scores.append(packing.imbalance)
    assert scores[0] == pytest.approx(imbalance(loads, running, topology))
    assert scores[0] > scores[1] > scores[2] >= scores[3] - 1e-9
    assert scores[3] <= quick(loads, topology).imbalance * 1.002


@pytest.mark.parametrize("max_moves", [1, 2, 3])
@pytest.mark.parametrize("topology", [Topology(4, 3), Topology(4, 3, 2, dispatch="nearest")])
def test_small_cases_spend_their_moves_best(oracle, topology, max_moves):
    running = np.array([[0, 1, 2, 3, 4, 0, 1, 2]])
    loads = np.array([[[1.0, 2, 4, 19, 11]]])
    packing = rebalance(loads, running, topology, max_moves, time_limit=2)
    best = oracle.optimum(loads[0], topology, running.reshape(4, 2).tolist(), max_moves)
    assert packing.imbalance == pytest.approx(best, rel=2e-4)
    assert packing.lower_bound <= oracle.optimum(loads[0], topology) + 1e-9


def test_an_expert_held_twice_on_a_gpu_is_mended_first(oracle):
    running = np.array([[0, 0, 1, 2, 3, 3]])
    loads = np.array([[[4.0, 3, 2, 1]]])
    topology = Topology(2, 2)
    oracle.assert_valid(rebalance(loads, running, topology, 2, time_limit=0.1).slots, 4, topology)
    with pytest.raises(Infeasible, match="--max-moves 2 or more"):
        rebalance(loads, running, topology, 1, time_limit=0)


@pytest.mark.parametrize(
    ("excess", "moves"), [([0.0001], [0]), ([0.01], [2]), ([0.0005, 0.01], [0, 2]), ([0.002, 0, 0], [0, 0, 0])]
)
def test_no_weights_move_for_a_tiny_gain(excess, moves):
    loads = np.array([[[0.6 + over, 0.4, 0.6, 0.4 - over] for over in excess]])  # one swap makes both GPUs 1
    running = np.tile(np.arange(4), (len(excess), 1))
    packing = rebalance(loads, running, Topology(2, 0), 4, time_limit=0.1)
    assert (packing.slots != running).sum(axis=1).tolist() == moves
