"""How an engine shares an expert's tokens among its replicas, and the GPU loads that follow."""

import numpy as np

from optimizer.placement.topology import Floats, Ints, Topology


def tally(values: Ints, size: int) -> Ints:
    """How often each of 0..size-1 occurs in each row: [row, item] -> [row, size]."""
    rows = len(values)
    keys = values + size * np.arange(rows)[:, None]
    return np.bincount(keys.ravel(), minlength=rows * size).reshape(rows, size)


def replicas(slots: Ints) -> Ints:
    """How many slots of the layer hold each slot's expert: [layer, slot]."""
    return np.take_along_axis(tally(slots, int(slots.max()) + 1), slots, axis=1)


def siblings(slots: Ints, parts: int) -> tuple[Ints, Ints]:
    """With the slots cut into equal parts (nodes or GPUs): how many slots of its part hold each slot's expert, and
    whether it is the first of them (1 or 0). Both are [layer, slot]."""
    cut = slots.reshape(len(slots) * parts, -1)
    keys = (cut + (int(slots.max()) + 1) * np.arange(len(cut))[:, None]).ravel()
    _, first_at, kind, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    first = np.zeros(slots.size, dtype=np.int64)
    first[first_at] = 1
    return counts[kind].reshape(slots.shape), first.reshape(slots.shape)


def shares(slots: Ints, topology: Topology) -> Floats:
    """The part of its expert's tokens that each slot gets: [layer, slot].

    Under nearest dispatch every GPU sends equally much, all of it to one replica: the first on that GPU, else the
    first on its node unless the node holds them all, else one dealt out evenly.
    """
    count = replicas(slots)
    if topology.dispatch == "even":
        return 1 / count
    on_node, first_on_node = siblings(slots, topology.nodes)
    first_on_gpu = siblings(slots, topology.gpus)[1]
    holders = _sum_over_siblings(first_on_gpu, slots, topology.nodes)
    neighbours = first_on_node * (on_node < count) * (topology.gpus_per_node - holders)
    own = first_on_gpu + neighbours
    dealt = topology.gpus - _sum_over_siblings(own, slots, 1)
    return (own + dealt / count) / topology.gpus


def _sum_over_siblings(values: Floats | Ints, slots: Ints, parts: int) -> Floats:
    cut = slots.reshape(len(slots) * parts, -1)
    keys = (cut + (int(slots.max()) + 1) * np.arange(len(cut))[:, None]).ravel()
    return np.bincount(keys, values.ravel())[keys].reshape(slots.shape).astype(np.float64, copy=False)


def slot_loads(loads: Floats, slots: Ints, topology: Topology) -> Floats:
    """[window, layer, expert] -> [window, layer, slot]. Loads of one layer also score many placements of it."""
    return np.take_along_axis(loads, slots[None], axis=2) * shares(slots, topology)


def gpu_loads(loads: Floats, slots: Ints, topology: Topology) -> Floats:
    """[window, layer, expert] -> [window, layer, gpu], in the units of `loads`."""
    return slot_loads(loads, slots, topology).reshape(len(loads), len(slots), topology.gpus, -1).sum(axis=-1)


def peaks(loads: Floats, slots: Ints, topology: Topology) -> Floats:
    """The busiest GPU, averaged over windows: [layer]. For normalised loads this is the imbalance."""
    return gpu_loads(loads, slots, topology).max(axis=-1).mean(axis=0)
