"""Each CP-SAT model on its own, against brute force."""

import numpy as np
import pytest

from optimizer.placement import Topology, greedy, models, synthetic_loads
from optimizer.placement.layer import Layer
from optimizer.placement.repack import repack
from optimizer.placement.windows import normalised


def layer_of(loads, topology, slots=None):
    slots = np.arange(loads.shape[2] + topology.redundant) % loads.shape[2] if slots is None else slots
    return Layer(normalised(loads, topology.gpus)[:, 0], slots, 1.0, topology, np.random.default_rng(0))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("topology", [Topology(4, 3), Topology(4, 3, 2, dispatch="nearest")])
def test_paired_counts_never_prove_too_much(oracle, topology, seed):
    loads = synthetic_loads(1, 5, seed) ** 2
    layer = layer_of(loads, topology, greedy(loads, topology).slots[0])
    best = oracle.optimum(loads[0], topology)
    for _ in range(25):
        models.paired_counts(layer, 1)
    oracle.assert_valid(layer.slots[None], 5, topology)
    assert layer.bound <= best + 1e-9
    if topology.dispatch == "even" and loads.max() < loads.sum() / 2:  # else the model may pair an expert with itself
        assert layer.peak == pytest.approx(best, rel=5e-3)


@pytest.mark.parametrize("seed", range(4))
def test_heaviest_replicas_are_exact_with_one_slot_per_gpu(oracle, seed):
    loads = synthetic_loads(3, 3, seed).reshape(3, 1, 3) ** 2
    topology = Topology(6, 3)
    layer = layer_of(loads, topology)
    best = oracle.optimum(loads[:, 0], topology)
    models.heaviest_replicas(layer, 1)
    assert layer.peak == pytest.approx(best, rel=1e-4)
    assert best * (1 - 1e-4) <= layer.bound <= best + 1e-9


@pytest.mark.parametrize("windows", [1, 2])
def test_repacking_every_gpu_finds_the_optimum(oracle, windows):
    loads = synthetic_loads(windows, 8).reshape(windows, 1, 8)
    topology = Topology(2, 0)
    layer = layer_of(loads, topology)
    best = oracle.optimum(loads[:, 0], topology)
    assert layer.peak > best * 1.01
    repack(layer, 1)
    assert layer.peak == pytest.approx(best, rel=1e-4)
