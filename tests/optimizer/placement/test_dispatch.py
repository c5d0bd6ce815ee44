import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.placement import Topology, gpu_loads


def test_nearest_dispatch_sends_a_nodes_tokens_to_its_first_replica():
    slots = np.array([[0, 0, 1, 2, 0, 3, 4, 5]])  # expert 0 twice on node 0, and once on node 1
    loads = np.array([[[8.0, 0, 0, 0, 0, 0]]])
    assert gpu_loads(loads, slots, Topology(8, 2, 2, dispatch="nearest")).ravel().tolist() == [3, 1, 0, 0, 4, 0, 0, 0]


@given(
    st.integers(1, 4), st.integers(1, 4), st.integers(1, 3), st.sampled_from(["even", "nearest"]), st.integers(0, 99)
)
def test_loads_follow_the_rule_sender_by_sender(oracle, nodes, per_node, per_gpu, dispatch, seed):
    rng = np.random.default_rng(seed)
    gpus = nodes * per_node
    experts = int(rng.integers(1, gpus * per_gpu + 1))
    redundant = gpus * per_gpu - experts
    slots = rng.permutation(np.r_[np.arange(experts), rng.integers(experts, size=redundant)])  # perhaps twice on a GPU
    topology = Topology(gpus, redundant, nodes, dispatch=dispatch)
    load = rng.random((2, experts))
    found = gpu_loads(load[:, None], slots[None], topology)[:, 0]
    assert found == pytest.approx(oracle.gpu_loads(load, slots.reshape(gpus, -1).tolist(), topology))
    assert found.sum(axis=1) == pytest.approx(load.sum(axis=1))
