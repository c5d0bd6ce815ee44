"""The placements that a phase's layouts would run with, computed on demand and cached."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.candidates import Candidates
from costmodel.groups import uses_all_to_all
from costmodel.system import System
from optimizer import placement
from optimizer.placement import Packing, Topology

FINAL_TIME_LIMIT = 0.15  # seconds of the solver's work on a chosen pool's placement
DIGITS = 2  # of an imbalance that the cost model sees; drift alone moves it by more


class Effort(IntEnum):
    """How much work went into a placement."""

    BOUND = 0  # no placement yet, only the imbalance that none can beat
    QUICK = 1
    FINAL = 2


def topologies(system: System, c: Candidates) -> tuple[list[Topology], Ints]:
    """The distinct placement problems among the candidates, and each candidate's index in them."""
    nodes = np.ceil(c.gpus / system.gpu.gpus_per_node)
    nearest = uses_all_to_all(system, c) & (system.engine.dispatch == "nearest") & (c.redundant_experts > 0)
    slots = np.ceil((system.model.experts + c.redundant_experts) / c.ep)
    gpus = c.ep - c.shared_expert_gpus
    redundant = np.maximum(slots * gpus - system.model.experts, 0)
    columns = np.broadcast_arrays(gpus, redundant, np.where(gpus % nodes, 1, nodes), c.node_limited, nearest)
    keys = np.stack(columns, axis=1).astype(np.int64)
    _, first, index = np.unique(keys @ 2 ** np.array([46, 26, 2, 1, 0]), return_index=True, return_inverse=True)
    groups = system.model.groups
    return [
        Topology(int(g), int(r), int(n), groups if limited and groups % n == 0 else None, "nearest" if near else "even")
        for g, r, n, limited, near in keys[first]
    ], index


@dataclass
class Placer:
    system: System
    loads: Floats  # [window, MoE layer, expert]
    recorded: bool = False
    seed: int = 0
    _made: dict[tuple[Topology, Effort], Packing] = field(default_factory=dict)

    @classmethod
    def synthetic(cls, system: System, seed: int = 0) -> "Placer":
        return cls(system, placement.synthetic_loads(system.model.moe_layers, system.model.experts, seed), False, seed)

    @property
    def uses_our_placement(self) -> bool:
        return self.system.engine.takes_placement and not self._unbalanced

    @property
    def _unbalanced(self) -> bool:
        return self.system.model.family in self.system.engine.no_balancer

    def packing(self, topology: Topology, effort: Effort) -> Packing:
        effort = effort if self.uses_our_placement else Effort.QUICK
        if (topology, effort) not in self._made:
            self._made[topology, effort] = self._make(topology, effort)
        return self._made[topology, effort]

    def imbalance(self, topology: Topology, effort: Effort) -> float:
        if effort == Effort.BOUND and not self._unbalanced:
            return round(placement.lower_bound(self.loads, topology), DIGITS)
        return round(self.packing(topology, effort).imbalance, DIGITS)

    def in_order(self, topology: Topology) -> Packing:
        """What an engine runs without a balancer: the experts in checkpoint order."""
        _, layers, experts = self.loads.shape
        slots = np.tile(np.arange(experts + topology.redundant) % experts, (layers, 1))
        per_gpu = placement.gpu_loads(self.loads, slots, topology)
        busy = per_gpu.sum(axis=-1) > 0
        return Packing(slots, float(np.mean(per_gpu.max(axis=-1)[busy] / per_gpu.mean(axis=-1)[busy])), 1.0)

    def _make(self, topology: Topology, effort: Effort) -> Packing:
        if self._unbalanced:
            return self.in_order(topology)
        if not self.uses_our_placement:
            return placement.greedy(self.loads, topology)
        if effort == Effort.FINAL:
            return placement.solve(self.loads, topology, time_limit=FINAL_TIME_LIMIT, seed=self.seed)
        return placement.quick(self.loads, topology)
