"""The GPUs that a layer's experts are spread over, and the rules that a placement obeys."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from costmodel.arrays import Ints
from costmodel.errors import InputError, unknown
from costmodel.limits import MAX_INSTANCE_GPUS

Dispatch = Literal["even", "nearest"]


@dataclass(frozen=True)
class Topology:
    gpus: int
    redundant: int
    nodes: int = 1
    groups: int | None = None  # routing groups, each kept on one node with its replicas; None places globally
    dispatch: Dispatch = "even"

    @property
    def gpus_per_node(self) -> int:
        return self.gpus // self.nodes

    @property
    def node_limited(self) -> bool:
        return self.groups is not None and self.nodes > 1

    @property
    def shares_evenly(self) -> bool:
        """Whether an expert's replicas get equal shares wherever a valid placement puts them."""
        return self.dispatch == "even" or self.node_limited or self.redundant == 0 or self.nodes in (1, self.gpus)

    def slots_per_gpu(self, experts: int) -> int:
        return (experts + self.redundant) // self.gpus

    def check(self, experts: int) -> None:
        """Raise an InputError unless a valid placement of so many experts exists."""
        if self.dispatch not in ("even", "nearest"):
            raise unknown("dispatch rule", self.dispatch, ["even", "nearest"])
        if not 1 <= self.gpus <= MAX_INSTANCE_GPUS:
            raise InputError(f"gpus is {self.gpus:,}; one instance has 1 to {MAX_INSTANCE_GPUS:,} GPUs.")
        if self.nodes < 1 or self.gpus % self.nodes:
            raise InputError(
                f"{self.gpus} GPUs do not divide among {self.nodes} nodes. Give a node count that divides {self.gpus}."
            )
        if self.groups is not None:
            self._check_groups(self.groups, experts)
        self._check_redundancy(experts)

    def _check_groups(self, groups: int, experts: int) -> None:
        if groups < 1 or experts % groups:
            raise InputError(f"{experts} experts do not form {groups} equal groups. Give the model's routing groups.")
        if groups % self.nodes:
            raise InputError(
                f"{groups} groups do not divide among {self.nodes} nodes. "
                f"Use a node count that divides {groups}, or leave the groups out to place globally."
            )

    def _check_redundancy(self, experts: int) -> None:
        candidates = experts // self.nodes if self.node_limited else experts
        valid = range(-experts % self.gpus, candidates * self.gpus - experts + 1, self.gpus)
        if self.redundant < 0:
            raise InputError(f"redundant is {self.redundant}; it cannot be negative. The fewest that fit: {valid[0]}.")
        if self.redundant > valid[-1]:
            raise InputError(
                f"with {self.redundant:,} redundant experts a GPU would hold an expert twice. Use at most {valid[-1]}."
            )
        if self.redundant not in valid:
            below = self.redundant - (experts + self.redundant) % self.gpus
            nearest = " or ".join(str(count) for count in (below, below + self.gpus) if count in valid)
            raise InputError(
                f"{experts} experts and {self.redundant} redundant ones do not divide among {self.gpus} GPUs. "
                f"Use {nearest} redundant experts."
            )


def checkpoint_order(layers: int, experts: int, redundant: int) -> Ints:
    """What an engine loads without a placement: [layer, slot]. Redundant slots start again from the first expert."""
    return np.tile(np.arange(experts + redundant) % experts, (layers, 1))
