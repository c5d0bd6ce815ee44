"""Lower bounds on the busiest GPU that need no solver."""

from functools import cache, partial

import numpy as np

from costmodel.arrays import Floats
from optimizer.placement.replicas import heaviest_replica
from optimizer.placement.topology import Topology


def layer_bounds(loads: Floats, topology: Topology) -> Floats:
    """No valid placement has a lower peak: [window, layer, expert] -> [layer]. Each window is bounded on its own."""
    return Bounds(loads).of(topology).mean(axis=0)


class Bounds:
    """Lower bounds for any number of topologies on the same loads, which are sorted once."""

    def __init__(self, loads: Floats) -> None:
        self.loads = loads
        self.total = loads.sum(axis=-1)
        self.ascending = np.sort(loads, axis=-1)
        self.heaviest_replica = cache(partial(heaviest_replica, self.ascending[..., ::-1]))

    def of(self, topology: Topology) -> Floats:
        """The bound on the busiest GPU, in the units of the loads: [window, layer]."""
        ascending = self.ascending
        gpus = topology.gpus
        redundant = topology.redundant
        others = topology.slots_per_gpu(ascending.shape[-1]) - 1

        # The heaviest replica shares its GPU with replicas of other experts, at best slivers of the lightest ones.
        slivers = min(redundant + 1, gpus) if topology.shares_evenly else gpus
        crowded = self.heaviest_replica(redundant) + ascending[..., :others].sum(axis=-1) / slivers
        bound = np.maximum(self.total / gpus, crowded)

        if others == 1 and redundant == 0:  # the best pairing is heaviest with lightest
            bound = np.maximum(bound, (ascending + ascending[..., ::-1]).max(axis=-1))
        if topology.node_limited:
            # Groups on nodes are a placement too, and a node's GPUs share its load at best evenly.
            heaviest_node = Bounds(group_loads(self.loads, topology)).of(Topology(topology.nodes, 0))
            bound = np.maximum(bound, heaviest_node / topology.gpus_per_node)
        return bound


def group_loads(loads: Floats, topology: Topology) -> Floats:
    """The load of each routing group: [window, layer, expert] -> [window, layer, group]."""
    return loads.reshape(*loads.shape[:2], topology.groups or 1, -1).sum(axis=-1)
