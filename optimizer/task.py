"""What is to be served, on what, within which limits."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from constraints.load import Slo
from costmodel.roles import Phase
from costmodel.specs.workload import Workload
from costmodel.system import System
from optimizer.placer import Placer

Pins = Mapping[str, tuple[float, ...]]  # the values that some fields of one phase's pools may take


@dataclass(frozen=True)
class Budget:
    gpus: int
    prefill_gpus: int | None = None  # where prefill has GPUs of its own; `gpus` is then decode's

    def apart(self, phase: Phase) -> bool:
        return phase == "prefill" and self.prefill_gpus is not None

    def of(self, phase: Phase) -> int:
        return (self.prefill_gpus or 0) if self.apart(phase) else self.gpus

    @property
    def total(self) -> int:
        return self.gpus + (self.prefill_gpus or 0)


@dataclass(frozen=True)
class Task:
    systems: Mapping[Phase, System]  # of the phases that may be used
    placers: Mapping[Phase, Placer]
    workload: Workload
    slo: Slo
    pins: Mapping[Phase, Pins] = field(default_factory=dict)
    acceptance: tuple[float, ...] = ()
    max_instance_gpus: int | None = None

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)
