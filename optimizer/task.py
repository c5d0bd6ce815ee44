"""What is to be served, with which systems, within which limits."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from constraints import Slo
from costmodel.roles import MODES, Mode, Phase
from costmodel.system import System
from costmodel.traffic import Traffic
from optimizer.placer import Placer
from optimizer.promise import Promise

Pins = Mapping[str, tuple[float, ...]]  # the values that some fields of one phase's pool may take


@dataclass(frozen=True)
class Task:
    systems: Mapping[Phase, System]  # one for each phase that may be used
    placers: Mapping[Phase, Placer]
    traffic: Traffic
    promise: Promise
    pins: Mapping[Phase, Pins] = field(default_factory=dict)
    max_instance_gpus: int | None = None
    attention_ffn: bool = False  # also try decode instances whose experts have GPUs of their own
    trusts_router: bool = False  # it is known to find the prefixes, whatever the engine's own would do
    running: frozenset[Phase] = frozenset()  # their pinned layouts are known to run, whatever our rules say

    @property
    def slo(self) -> Slo:
        return self.promise.slo

    @property
    def modes(self) -> list[Mode]:
        return [mode for mode, roles in MODES.items() if all(role.phase in self.systems for role in roles)]
