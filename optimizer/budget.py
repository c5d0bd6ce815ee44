"""The GPUs that a fleet may use."""

from typing import NamedTuple, Self

from costmodel.roles import Phase
from costmodel.specs import Gpu


class Supply(NamedTuple):
    """GPUs of one kind, and the phases that share them."""

    name: str
    node_gpus: int
    domain_gpus: int
    gpus: int  # the last node may be a part of one
    phases: tuple[Phase, ...]

    @classmethod
    def of(cls, gpu: Gpu, gpus: int, phases: tuple[Phase, ...]) -> Self:
        return cls(gpu.name, gpu.gpus_per_node, gpu.domain_gpus, gpus, phases)

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.node_gpus)


class Budget(NamedTuple):
    supplies: tuple[Supply, ...]  # nodes are numbered in this order

    def of(self, phase: Phase) -> Supply:
        return next(supply for supply in self.supplies if phase in supply.phases)

    @property
    def total(self) -> int:
        return sum(supply.gpus for supply in self.supplies)

    def resized(self, *gpus: int) -> "Budget":
        return Budget(tuple(supply._replace(gpus=n) for supply, n in zip(self.supplies, gpus, strict=True)))
