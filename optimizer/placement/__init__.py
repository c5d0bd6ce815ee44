"""Which experts each GPU holds. Loads are [window, layer, expert], of MoE layers only."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from optimizer.placement.bounds import layer_bounds
from optimizer.placement.dispatch import gpu_loads, peaks
from optimizer.placement.heuristic import pack
from optimizer.placement.topology import Floats, Ints, Topology
from optimizer.placement.windows import merged, normalised, synthetic_loads

__all__ = [
    "PLAN_EFFORT",
    "Packing",
    "Topology",
    "gpu_loads",
    "greedy",
    "lower_bound",
    "quick",
    "solve",
    "synthetic_loads",
]

PLAN_EFFORT = 0.2


@dataclass(frozen=True)
class Packing:
    slots: Ints  # [layer, slot]
    imbalance: float
    lower_bound: float


def lower_bound(loads: Floats, topology: Topology) -> float:
    topology.check(loads.shape[2])
    return float(layer_bounds(merged(normalised(loads, topology.gpus)), topology).mean())


def _packing(loads: Floats, slots: Ints, topology: Topology) -> Packing:
    imbalance = float(peaks(normalised(loads, topology.gpus), slots, topology).mean())
    return Packing(slots, imbalance, min(imbalance, lower_bound(loads, topology)))


def greedy(loads: Floats, topology: Topology) -> Packing:
    topology.check(loads.shape[2])
    mean = normalised(loads, topology.gpus).mean(axis=0, keepdims=True)
    return _packing(loads, pack(mean, replace(topology, dispatch="even"), 0), topology)


def quick(loads: Floats, topology: Topology) -> Packing:
    topology.check(loads.shape[2])
    return _packing(loads, pack(merged(normalised(loads, topology.gpus)), topology, 9), topology)


def solve(
    loads: Floats,
    topology: Topology,
    *,
    time_limit: float,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> Packing:
    topology.check(loads.shape[2])
    better = _packing(loads, pack(merged(normalised(loads, topology.gpus)), topology, 90), topology)
    return min(better, quick(loads, topology), key=lambda packing: packing.imbalance)
