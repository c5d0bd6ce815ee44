"""How an engine shares an expert's tokens among its replicas, and the GPU loads that follow."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Flags, Floats, Ints
from optimizer.placement.topology import Topology


def tally(values: Ints, size: int) -> Ints:
    """How often each of 0..size-1 occurs in each row: [row, item] -> [row, size]."""
    return np.bincount(_keys(values, size).ravel(), minlength=len(values) * size).reshape(-1, size)


def _keys(values: Ints, size: int) -> Ints:
    """Keys that are equal only for equal values of one row."""
    return values + size * np.arange(len(values))[:, None]


def replicas(slots: Ints) -> Ints:
    """How many slots of the layer hold each slot's expert: [layer, slot]."""
    return _by_expert(slots)


def _by_expert(slots: Ints, values: Ints | None = None) -> Ints:
    """For each slot, the sum of `values` over the layer's slots with its expert; by default, their number."""
    keys = _keys(slots, int(slots.max()) + 1)
    return np.bincount(keys.ravel(), None if values is None else values.ravel())[keys]


class Siblings:
    """The slots that hold the same expert in the same part of a layer, such as on one node or one GPU."""

    def __init__(self, slots: Ints, parts: int) -> None:
        cut = slots.reshape(len(slots) * parts, -1)
        width = cut.shape[1]
        bits = width.bit_length()
        ordered = np.sort(cut << bits | np.arange(width))
        expert = ordered >> bits
        where = _keys(ordered & (2**bits - 1), width).ravel()
        opens = np.ones(slots.size, dtype=bool)
        opens.reshape(cut.shape)[:, 1:] = expert[:, 1:] != expert[:, :-1]
        self._shape = slots.shape
        self._where = where
        self._opens = opens
        self._family = self._by_slot(np.cumsum(opens))
        self.first = self._by_slot(opens)

    def _by_slot(self, ordered: NDArray[Any]) -> NDArray[Any]:
        values = np.empty_like(ordered)
        values[self._where] = ordered
        return values.reshape(self._shape)

    def first_on(self, gpus: int) -> Flags:
        """Whether each slot is the first of its siblings on its own GPU."""
        gpu = self._where // (self._shape[1] // gpus)
        opens = self._opens.copy()
        opens[1:] |= gpu[1:] != gpu[:-1]
        return self._by_slot(opens)

    def total(self, values: Ints | None = None) -> Ints:
        """For each slot, the sum of `values` over it and its siblings; by default, their number."""
        sums = np.bincount(self._family.ravel(), None if values is None else values.ravel())
        return sums[self._family]


def shares(slots: Ints, topology: Topology) -> Floats:
    """The part of its expert's tokens that each slot gets: [layer, slot].

    Under nearest dispatch every GPU sends equally much, all of it to one replica: the first on that GPU, else the
    first on its node unless the node holds them all, else one chosen in turn.
    """
    count = replicas(slots)
    if topology.dispatch == "even" or topology.redundant == 0:
        return 1 / count
    node = Siblings(slots, topology.nodes)
    local = node.first_on(topology.gpus).astype(np.int64)
    senders = local + node.first * (node.total() < count) * (topology.gpus_per_node - node.total(local))
    remote = topology.gpus - _by_expert(slots, senders)
    return (senders + remote / count) / topology.gpus


def slot_loads(loads: Floats, slots: Ints, topology: Topology) -> Floats:
    """The load of each slot: [window, layer, expert] -> [window, layer, slot].

    The loads of one layer can also score many placements of it.
    """
    return np.take_along_axis(loads, slots[None], axis=2) * shares(slots, topology)


def gpu_loads(loads: Floats, slots: Ints, topology: Topology) -> Floats:
    """The load of each GPU, in the units of `loads`: [window, layer, expert] -> [window, layer, gpu]."""
    return slot_loads(loads, slots, topology).reshape(len(loads), len(slots), topology.gpus, -1).sum(axis=-1)


def peaks(loads: Floats, slots: Ints, topology: Topology) -> Floats:
    """The busiest GPU, averaged over windows: [layer]. For normalised loads this is the imbalance."""
    return gpu_loads(loads, slots, topology).max(axis=-1).mean(axis=0)
