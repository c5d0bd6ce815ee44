"""Placements without a solver."""

import numpy as np

from optimizer.placement.bounds import group_loads
from optimizer.placement.deal import deal
from optimizer.placement.replicas import apportion
from optimizer.placement.swaps import swap
from optimizer.placement.topology import Floats, Ints, Topology
from optimizer.placement.windows import cautious


def pack(loads: Floats, topology: Topology, rounds: int) -> Ints:
    """Greedy replica counts and packing, then so many rounds of swaps: [window, layer, expert] -> [layer, slot]."""
    if topology.node_limited:
        groups = pack(group_loads(loads, topology), Topology(topology.nodes, 0), rounds)
        size = loads.shape[2] // groups.shape[1]
        members = (groups[..., None] * size + np.arange(size)).reshape(len(groups), -1)
        local = np.take_along_axis(loads, members[None], axis=2).reshape(len(loads), len(groups) * topology.nodes, -1)
        slots = pack(local, Topology(topology.gpus_per_node, topology.redundant // topology.nodes), rounds)
        return np.take_along_axis(members.reshape(len(slots), -1), slots, axis=1).reshape(len(groups), -1)
    load = cautious(loads)
    slots = deal(load, apportion(load, topology.redundant, topology.gpus), topology)
    return swap(loads, slots, topology, rounds, np.random.default_rng(0))
