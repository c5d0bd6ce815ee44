"""Lower bounds on the busiest GPU that need no solver."""

import numpy as np

from costmodel.arrays import Floats
from optimizer.placement.replicas import heaviest_replica
from optimizer.placement.topology import Topology


def layer_bounds(loads: Floats, topology: Topology) -> Floats:
    """No valid placement has a lower peak: [window, layer, expert] -> [layer]. Each window is bounded on its own."""
    return _window_bounds(loads, topology).mean(axis=0)


def _window_bounds(loads: Floats, topology: Topology) -> Floats:
    ascending = np.sort(loads, axis=-1)
    descending = ascending[..., ::-1]
    gpus, redundant = topology.gpus, topology.redundant
    others = topology.slots_per_gpu(loads.shape[-1]) - 1

    # The heaviest replica shares its GPU with replicas of other experts, at best slivers of the lightest ones.
    slivers = min(redundant + 1, gpus) if topology.shares_evenly else gpus
    crowded = heaviest_replica(descending, redundant) + ascending[..., :others].sum(axis=-1) / slivers
    bound = np.maximum(loads.sum(axis=-1) / gpus, crowded)

    if others == 1 and redundant == 0:  # the best pairing is heaviest with lightest
        bound = np.maximum(bound, (ascending + descending).max(axis=-1))
    if topology.node_limited:  # groups on nodes are a placement too, and a node's GPUs share its load at best evenly
        heaviest_node = _window_bounds(group_loads(loads, topology), Topology(topology.nodes, 0))
        bound = np.maximum(bound, heaviest_node / topology.gpus_per_node)
    return bound


def group_loads(loads: Floats, topology: Topology) -> Floats:
    """[window, layer, expert] -> [window, layer, group]."""
    return loads.reshape(*loads.shape[:2], topology.groups or 1, -1).sum(axis=-1)
