"""The searches, from the quickest to the most thorough. Loads are counts: [window, layer, expert]."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from costmodel.arrays import Floats, Ints
from optimizer.placement.bounds import Bounds, group_loads, layer_bounds
from optimizer.placement.dispatch import peaks
from optimizer.placement.heuristic import better, improve, pack
from optimizer.placement.layer import Layer
from optimizer.placement.solver import refine
from optimizer.placement.topology import Topology
from optimizer.placement.windows import condensed, merged, normalised
from optimizer.progress import Progress

_QUICK_SWAPS = 6  # rounds
_BLOCK = 64  # layers searched together, which keeps time and memory in proportion to the layers
_GROUPS_SHARE = 0.3  # the largest share of the effort that goes into putting groups on nodes


@dataclass(frozen=True)
class Packing:
    slots: Ints  # [layer, slot]: the expert in each
    imbalance: float  # busiest GPU over the mean GPU, averaged over layers and windows
    lower_bound: float  # no valid placement has a lower imbalance

    @classmethod
    def scored(cls, loads: Floats, slots: Ints, bounds: Floats, topology: Topology) -> "Packing":
        score = imbalance(loads, slots, topology)
        return cls(slots, score, min(score, float(bounds.mean())))  # the two can cross by a rounding error


def default_effort(layers: int) -> float:
    return max(1.0, 0.04 * layers)


def prepared(loads: Floats, topology: Topology) -> Floats:
    topology.check(loads.shape[2])
    return merged(normalised(loads, topology.gpus))


def imbalance(loads: Floats, slots: Ints, topology: Topology) -> float:
    """Busiest GPU over the mean GPU, averaged over layers and windows."""
    return float(peaks(normalised(loads, topology.gpus), slots, topology).mean())


def lower_bounds(loads: Floats) -> Callable[[Topology], float]:
    """A function that gives, for any topology, the imbalance that no valid placement is below."""
    bounds = Bounds(condensed(loads))
    return lambda topology: float(bounds.of(topology).mean()) * topology.gpus


def greedy(loads: Floats, topology: Topology) -> Packing:
    """What an engine's own balancer reaches: it packs the mean window greedily, as if replicas shared evenly."""
    windows = prepared(loads, topology)
    slots = pack(windows.mean(axis=0, keepdims=True), replace(topology, dispatch="even"), 0, np.random.default_rng(0))
    return Packing.scored(loads, slots, layer_bounds(windows, topology), topology)


def quick(loads: Floats, topology: Topology) -> Packing:
    """A greedy packing and a few rounds of swaps, in milliseconds."""
    windows = prepared(loads, topology)
    return Packing.scored(loads, _quick_slots(windows, topology), layer_bounds(windows, topology), topology)


def _quick_slots(windows: Floats, topology: Topology) -> Ints:
    return pack(windows, topology, _QUICK_SWAPS, np.random.default_rng(0))


def solve(
    loads: Floats,
    topology: Topology,
    *,
    time_limit: float,
    seed: int = 0,
    progress: Progress | None = None,
    start: Ints | None = None,
) -> Packing:
    """Improves on `start`, or else on `quick`: local search, then CP-SAT for `time_limit` deterministic seconds."""
    windows = prepared(loads, topology)
    start = _quick_slots(windows, topology) if start is None else start
    slots, bounds = _search(windows, start, topology, time_limit, seed, percent(progress))
    if len(windows) < len(loads):  # better on the merged windows need not be better on the original ones
        slots = better(normalised(loads, topology.gpus), slots, start, topology)
    return Packing.scored(loads, slots, bounds, topology)


def percent(progress: Progress | None) -> Callable[[float], None]:
    return lambda share: progress(round(100 * share), 100) if progress else None


def _search(
    windows: Floats, slots: Ints, topology: Topology, seconds: float, seed: int, report: Callable[[float], None]
) -> tuple[Ints, Floats]:
    """A placement no worse than `slots` in any layer, and each layer's bound."""
    rng = np.random.default_rng(seed)
    count = len(slots)
    bounds = layer_bounds(windows, topology)
    if topology.node_limited:  # groups on nodes are a placement of their own, whose heaviest node sets the bound
        nodes = Topology(topology.nodes, 0)
        totals = group_loads(windows, topology) / topology.gpus_per_node
        groups, heaviest = _search(
            totals, _quick_slots(totals, nodes), nodes, _GROUPS_SHARE * seconds, seed, percent(None)
        )
        slots = better(windows, slots, pack(windows, topology, _QUICK_SWAPS, rng, groups=groups), topology)
        bounds = np.maximum(bounds, heaviest)
        seconds = (1 - _GROUPS_SHARE) * seconds

    improved = []
    for block in np.array_split(np.arange(count), -(-count // _BLOCK)):
        share = len(block) / count
        improved.append(improve(windows[:, block], slots[block], bounds[block], topology, share * seconds / 2, rng))
        report((block[-1] + 1) / count / 4)
    slots = np.concatenate(improved)
    layers = [
        Layer(windows[:, row], slots[row], bounds[row], topology, np.random.default_rng([seed, row]), peak=peak)
        for row, peak in enumerate(peaks(windows, slots, topology).tolist())
    ]
    refine(layers, seconds, lambda share: report((1 + 3 * share) / 4))
    report(1)
    return np.array([layer.slots for layer in layers]), np.array([layer.bound for layer in layers])
