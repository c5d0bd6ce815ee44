"""What is to be served, on what, within which limits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from constraints import Slo
from costmodel.roles import MODES, Mode, Phase
from costmodel.specs import Gpu, Workload
from costmodel.system import System
from optimizer.placer import Placer

Pins = Mapping[str, tuple[float, ...]]  # the values that some fields of one phase's pools may take


class Supply(NamedTuple):
    """GPUs of one kind, and the phases that share them."""

    gpu: Gpu
    gpus: int
    phases: tuple[Phase, ...]

    @property
    def nodes(self) -> int:
        """The last may be a part of one."""
        return -(-self.gpus // self.gpu.gpus_per_node)


@dataclass(frozen=True)
class Budget:
    supplies: tuple[Supply, ...]  # nodes are numbered in this order

    def of(self, phase: Phase) -> Supply:
        return next(supply for supply in self.supplies if phase in supply.phases)

    @property
    def total(self) -> int:
        return sum(supply.gpus for supply in self.supplies)

    def resized(self, *gpus: int) -> Self:
        return type(self)(tuple(supply._replace(gpus=n) for supply, n in zip(self.supplies, gpus, strict=True)))


@dataclass(frozen=True)
class Task:
    systems: Mapping[Phase, System]  # of the phases that may be used
    placers: Mapping[Phase, Placer]
    workload: Workload
    slo: Slo
    pins: Mapping[Phase, Pins] = field(default_factory=dict)
    acceptance: tuple[float, ...] = ()
    max_instance_gpus: int | None = None
    attention_ffn: bool = False  # also try decode instances whose experts have GPUs of their own
    # For the workload's hits to hold: the prefix cache that a pool needs at any rate, and for each request per second.
    prefix_tokens: float = 0.0
    retention: float = 0.0

    @property
    def modes(self) -> list[Mode]:
        return [mode for mode, roles in MODES.items() if all(role.phase in self.systems for role in roles)]
