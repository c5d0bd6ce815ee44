import pytest

from costmodel.errors import InputError
from optimizer.placement import Topology


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        (Topology(72, 40), "Use 32 or 104 redundant"),
        (Topology(320, 0), "Use 64 redundant"),
        (Topology(32, -32), "cannot be negative"),
        (Topology(2, 258), "at most 256"),
        (Topology(4, 260, 2, 8), "at most 256"),
        (Topology(72, 32, 9, 8), "8 groups do not divide among 9 nodes"),
        (Topology(32, 0, 5), "32 GPUs do not divide among 5 nodes"),
        (Topology(32, 0, 1, 7), "do not form 7 equal groups"),
        (Topology(10**6, 0), "1 to 4,096 GPUs"),
        (Topology(8, 0, dispatch="near"), "Did you mean 'nearest'"),
    ],
)
def test_an_impossible_topology_is_refused_with_a_fix(topology, message):
    with pytest.raises(InputError, match=message):
        topology.check(256)
