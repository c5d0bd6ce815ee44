"""Placements without a solver. Loads are normalised and merged: [window, layer, expert]."""

import numpy as np

from costmodel.arrays import Floats, Ints
from optimizer.placement.bounds import group_loads
from optimizer.placement.dispatch import peaks
from optimizer.placement.first_packing import first_packing
from optimizer.placement.layer import TOLERANCE
from optimizer.placement.pairs import recount
from optimizer.placement.replicas import apportion, dividing
from optimizer.placement.swaps import swap
from optimizer.placement.topology import Topology
from optimizer.placement.windows import cautious

_BATCH = 24  # rounds of swaps between looks at which layers still gain
_EVEN_ENOUGH = 0.004  # for a first placement; the cost model sees two decimals of its imbalance
_MOST_SWAPS, _MOST_RECOUNTS = 2_000, 600  # rounds


def pack(
    loads: Floats,
    topology: Topology,
    swaps: int,
    rng: np.random.Generator,
    recounts: int = 0,
    groups: Ints | None = None,
) -> Ints:
    """Greedy replica counts and packing, with so many rounds of each local search: [layer, slot].

    `groups` is [layer, group] in the order of the nodes, where that has been decided already.
    """
    if topology.node_limited:
        if groups is None:
            groups = pack(group_loads(loads, topology), Topology(topology.nodes, 0), swaps, rng)
        layers = len(groups)
        size = loads.shape[2] // groups.shape[1]
        members = (groups[..., None] * size + np.arange(size)).reshape(layers, -1)
        # Each node of each layer is now a small layer of its own.
        local = np.take_along_axis(loads, members[None], axis=2).reshape(len(loads), layers * topology.nodes, -1)
        slots = pack(
            local, Topology(topology.gpus_per_node, topology.redundant // topology.nodes), swaps, rng, recounts
        )
        return np.take_along_axis(members.reshape(len(slots), -1), slots, axis=1).reshape(layers, -1)

    load = cautious(loads)
    counts = apportion(load, topology.redundant, topology.gpus)
    if recounts:
        counts = recount(load, counts, topology.gpus, recounts, rng)
    elif len(loads) == 1 and not topology.shares_evenly and topology.slots_per_gpu(load.shape[1]) >= 4:
        counts = dividing(load, counts, topology.gpus)
    slots = first_packing(load, counts, topology)
    is_optimal = len(loads) == 1 and slots.shape[1] <= 2 * topology.gpus and topology.shares_evenly
    return slots if is_optimal else swap(loads, slots, topology, swaps, rng, enough=_EVEN_ENOUGH)


def improve(
    loads: Floats, slots: Ints, bounds: Floats, topology: Topology, seconds: float, rng: np.random.Generator
) -> Ints:
    """About `seconds` of local search, and a little even at 0. No layer gets worse."""
    windows, layers, experts = loads.shape
    per_gpu = topology.slots_per_gpu(experts)
    swap_s = 2e-4 + layers * slots.shape[1] * (2 + min(per_gpu, 12)) * (2 + windows) * 2.5e-9
    swaps = min(_MOST_SWAPS, 2 * _BATCH + int(seconds / swap_s))
    if windows > 1:
        return better(loads, slots, swap(loads, slots, topology, swaps, rng, anneal=swaps > 8 * _BATCH), topology)

    slots = slots.copy()
    peak = peaks(loads, slots, topology)
    gaining = np.flatnonzero(peak > bounds * (1 + TOLERANCE))
    if per_gpu == 2 and topology.redundant and len(gaining):
        recounts = min(_MOST_RECOUNTS, 20 + int(seconds / (4e-4 + layers * slots.shape[1] * 2.5e-7)))
        recounted = pack(loads[:, gaining], topology, _BATCH, rng, recounts)
        slots[gaining] = better(loads[:, gaining], slots[gaining], recounted, topology)
    for _ in range(swaps // _BATCH):
        if not len(gaining):
            break
        slots[gaining] = swap(loads[:, gaining], slots[gaining], topology, _BATCH, rng)
        before, peak[gaining] = peak[gaining], peaks(loads[:, gaining], slots[gaining], topology)
        gaining = gaining[(peak[gaining] < before) & (peak[gaining] > bounds[gaining] * (1 + TOLERANCE))]
    return slots


def better(loads: Floats, first: Ints, second: Ints, topology: Topology) -> Ints:
    """For each layer, the placement with the lower peak; the first on a tie."""
    return np.where((peaks(loads, second, topology) < peaks(loads, first, topology))[:, None], second, first)
