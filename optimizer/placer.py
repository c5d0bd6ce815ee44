"""The placements that a phase's layouts would run with, computed on demand and cached."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.candidates import Candidates
from costmodel.groups import balancing, uses_all_to_all
from costmodel.specs import Balancing, Model
from costmodel.system import System
from optimizer import placement
from optimizer.placement import Packing, Topology

FINAL_TIME_LIMIT = 0.15  # seconds of the solver's work on a chosen pool's placement
DIGITS = 2  # decimals of an imbalance that the cost model sees; drift alone moves it by more


class Effort(IntEnum):
    """How much work went into a placement."""

    BOUND = 0  # no placement yet, only the imbalance that none can beat
    QUICK = 1
    FINAL = 2


class Placing(NamedTuple):
    """One placement problem, and who solves it."""

    topology: Topology
    balancing: Balancing = "placement"


def placings(system: System, c: Candidates) -> tuple[list[Placing], Ints]:
    """The distinct placement problems among the candidates, and each candidate's index in them."""
    nodes = np.ceil(c.routed_gpus / system.gpu.gpus_per_node)
    nearest = uses_all_to_all(system, c) & (system.engine.dispatch == "nearest") & (c.redundant_experts > 0)
    slots = np.ceil((system.model.experts + c.redundant_experts) / c.ep)
    gpus = c.ep - c.shared_expert_gpus
    redundant = np.maximum(slots * gpus - system.model.experts, 0)
    ways, way = np.unique(balancing(system, c), return_inverse=True)
    columns = np.broadcast_arrays(gpus, redundant, np.where(gpus % nodes, 1, nodes), c.node_limited, nearest, way)
    keys = np.stack(columns, axis=1).astype(np.int64)
    _, first, index = np.unique(keys @ 2 ** np.array([46, 26, 4, 3, 2, 0]), return_index=True, return_inverse=True)

    def placing(gpus: int, redundant: int, nodes: int, node_limited: int, nearest: int, way: int) -> Placing:
        groups = system.model.groups if node_limited and system.model.groups % nodes == 0 else None
        return Placing(Topology(gpus, redundant, nodes, groups, "nearest" if nearest else "even"), ways[way].item())

    return [placing(*key) for key in keys[first].tolist()], index


@dataclass
class Placer:
    loads: Floats  # [window, MoE layer, expert]
    recorded: bool = False
    seed: int = 0
    running: Ints | None = None  # [MoE layer, slot]: a fixed placement that an engine has loaded
    _made: dict[tuple[Placing, Effort], Packing] = field(default_factory=dict)

    @classmethod
    def synthetic(cls, model: Model, seed: int = 0) -> "Placer":
        return cls(placement.synthetic_loads(model.moe_layers, model.experts, seed), False, seed)

    def packing(self, placing: Placing, effort: Effort) -> Packing:
        """Synthetic loads get only the quick placement: no engine loads it, and a better one gains under 1%."""
        if placing.balancing != "placement" or not self.recorded:
            effort = Effort.QUICK
        if (placing, effort) not in self._made:
            self._made[placing, effort] = self._make(placing, effort)
        return self._made[placing, effort]

    def imbalance(self, placing: Placing, effort: Effort) -> float:
        if effort == Effort.BOUND and placing.balancing != "none":
            return round(self._lower_bound(placing.topology), DIGITS)
        if effort == Effort.FINAL and self._is_tight(placing):
            effort = Effort.QUICK
        return round(self.packing(placing, effort).imbalance, DIGITS)

    @cached_property
    def _lower_bound(self) -> Callable[[Topology], float]:
        return cache(placement.lower_bounds(self.loads))

    def _is_tight(self, placing: Placing) -> bool:
        """Whether the quick placement is so near the bound that more work would not show in the cost model."""
        return self.imbalance(placing, Effort.QUICK) == self.imbalance(placing, Effort.BOUND)

    def in_order(self, topology: Topology) -> Packing:
        """What an engine runs without a balancer: its fixed placement, or the experts in checkpoint order."""
        _, layers, experts = self.loads.shape
        slots = placement.checkpoint_order(layers, experts, topology.redundant)
        if self.running is not None and self.running.shape == slots.shape:
            slots = self.running
        per_gpu = placement.gpu_loads(self.loads, slots, topology)
        busy = per_gpu.sum(axis=-1) > 0
        return Packing(slots, float(np.mean(per_gpu.max(axis=-1)[busy] / per_gpu.mean(axis=-1)[busy])), 1.0)

    def _make(self, placing: Placing, effort: Effort) -> Packing:
        topology = placing.topology
        if placing.balancing == "none":
            return self.in_order(topology)
        if placing.balancing == "balancer":
            return placement.greedy(self.loads, topology)
        if effort == Effort.FINAL:
            start = self.packing(placing, Effort.QUICK).slots
            return placement.solve(self.loads, topology, time_limit=FINAL_TIME_LIMIT, seed=self.seed, start=start)
        return placement.quick(self.loads, topology)
