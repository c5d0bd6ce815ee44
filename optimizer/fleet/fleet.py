"""A fleet: how many instances of each kind run, what they sustain, and where they sit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from optimizer.fleet import racks
from optimizer.sweep import UNITS_PER_TOK_S, Kind
from optimizer.task import Budget


class Group(NamedTuple):
    kind: Kind
    instances: int


@dataclass(frozen=True)
class Fleet:
    groups: tuple[Group, ...]
    budget: Budget
    bound_tok_s: float  # what the solver could not rule out
    flows: dict[bool, dict[racks.Arc, int]]  # the racks' packing, by whether the GPUs are prefill's own

    @property
    def gpus(self) -> int:
        return sum(kind.gpus * count for kind, count in self.groups)

    @property
    def phase_tok_s(self) -> dict[str, float]:
        units = dict.fromkeys((kind.sweep.phase for kind, _ in self.groups), 0)
        for kind, count in self.groups:
            units[kind.sweep.phase] += count * kind.units
        return {phase: total / UNITS_PER_TOK_S for phase, total in units.items()}

    @property
    def tok_s(self) -> float:
        return min(self.phase_tok_s.values())

    @property
    def merit(self) -> tuple[float, int, int]:
        """More output, then fewer GPUs, then fewer kinds."""
        return self.tok_s, -self.gpus, -len(self.groups)

    def without(self, lost: Mapping[Kind, int]) -> Fleet:
        return replace(self, groups=tuple(Group(kind, number - lost.get(kind, 0)) for kind, number in self.groups))

    @cached_property
    def seats(self) -> list[list[racks.Seat]]:
        """[group][instance]. Where prefill has GPUs of its own, its nodes follow the others in use."""
        result: list[list[racks.Seat]] = [[] for _ in self.groups]
        first = 0
        for apart, flow in sorted(self.flows.items()):
            members = [
                i
                for i, (kind, count) in enumerate(self.groups)
                if self.budget.apart(kind.sweep.phase) == apart
                for _ in range(count)
            ]
            sweep = self.groups[members[0]].kind.sweep
            sizes = [self.groups[i].kind.gpus for i in members]
            for i, seat in zip(
                members, racks.seats(sweep.system.gpu, self.budget.of(sweep.phase), sizes, flow), strict=True
            ):
                result[i].append(seat._replace(nodes=[first + node for node in seat.nodes]))
            first = 1 + max(max(seat.nodes) for seats in result for seat in seats)
        return result
