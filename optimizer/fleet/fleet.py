"""A fleet: how many instances of each option run, what they sustain, and on which nodes."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from costmodel.roles import Phase
from optimizer.fleet import racks, sharing
from optimizer.fleet.sharing import Group
from optimizer.option import UNITS_PER_TOK_S, Option
from optimizer.task import Budget, Supply


@dataclass(frozen=True)
class Fleet:
    counts: Mapping[Option, int]
    budget: Budget
    bound_tok_s: float  # the objective's score that the solver could not rule out
    flows: Sequence[Mapping[racks.Arc, int]] = ()  # [supply]: how its racks are packed, where that was solved
    survive: int = 0  # the lost nodes that it was counted for
    shared: Mapping[Group, int] | None = None  # the nodes that instances share, where that was solved

    @property
    def options(self) -> list[Option]:
        return list(self.counts)

    @property
    def gpus(self) -> int:
        return sum(option.gpus * count for option, count in self.counts.items())

    @property
    def phase_tok_s(self) -> dict[Phase, float]:
        capacity = dict.fromkeys((option.phase for option in self.counts), 0)
        for option, count in self.counts.items():
            capacity[option.phase] += count * option.capacity
        return {phase: total / UNITS_PER_TOK_S for phase, total in capacity.items()}

    @property
    def tok_s(self) -> float:
        return min(self.phase_tok_s.values())

    @property
    def tok_s_in_equal_shares(self) -> float:
        """Under the exported router, which gives a phase's instances the same load whatever their size."""
        phases = ([option for option in self.counts if option.phase == phase] for phase in self.phase_tok_s)
        capacities = (min(o.capacity for o in own) * sum(self.counts[o] for o in own) for own in phases)
        return min(capacities) / UNITS_PER_TOK_S

    @property
    def surviving_tok_s(self) -> float:
        return self.tok_s_without(self.survive)

    @property
    def merit(self) -> tuple[float, int, int]:
        """More output, then fewer GPUs, then fewer pools."""
        return self.surviving_tok_s, -self.gpus, -len(self.counts)

    def on(self, supply: Supply) -> dict[Option, int]:
        return {option: count for option, count in self.counts.items() if option.phase in supply.phases}

    @cached_property
    def groups(self) -> Counter[Group]:
        """All the instances, by what fails together."""
        groups = Counter[Group](self.shared)
        for supply in self.budget.supplies:
            own = self.on(supply)
            groups.update({(o,): count for o, count in own.items() if o.gpus >= supply.gpu.gpus_per_node})
            if self.shared is None:
                groups.update(sharing.spread(supply, own))
        return groups

    def tok_s_without(self, nodes: int) -> float:
        """What is left when the nodes that hurt most fail, and with them every instance that uses one."""

        def left(phase: Phase) -> int:
            total, to_lose = 0, nodes
            capacities = ((sharing.capacity_of(group, phase), count) for group, count in self.groups.items())
            for capacity, count in sorted(capacities, reverse=True):
                total += capacity * max(count - to_lose, 0)
                to_lose = max(to_lose - count, 0)
            return total

        return min(map(left, self.phase_tok_s)) / UNITS_PER_TOK_S if nodes else self.tok_s

    @cached_property
    def locations(self) -> dict[Option, list[racks.Location]]:
        """One for each instance. Each supply's nodes follow those in use of the one before."""
        result: dict[Option, list[racks.Location]] = {option: [] for option in self.counts}
        first = 0
        for supply, flow in zip(self.budget.supplies, self.flows, strict=True):
            placed = self._nodes(supply, flow)
            for group, nodes in placed:
                first_gpu = 0
                for option in sorted(group, key=lambda option: -option.gpus):
                    result[option].append(racks.Location([first + node for node in nodes], first_gpu))
                    first_gpu += option.gpus
            first += 1 + max(max(nodes) for _, nodes in placed)
        return {option: sorted(locations) for option, locations in result.items()}

    def _nodes(self, supply: Supply, flow: Mapping[racks.Arc, int]) -> list[tuple[Group, list[int]]]:
        """Shared nodes take what the others leave; the emptiest last, where the budget may have a part of a node."""
        groups = [group for group in self.groups.elements() if group[0].phase in supply.phases]
        whole = [group for group in groups if group[0].gpus >= supply.gpu.gpus_per_node]
        shared = [group for group in groups if group[0].gpus < supply.gpu.gpus_per_node]
        spans = racks.locate(supply.gpu, supply.gpus, list(map(sharing.gpus_of, whole)), flow)
        used = {node for span in spans for node in span}
        free = ([node] for node in itertools.count() if node not in used)
        shared.sort(key=sharing.gpus_of, reverse=True)
        return [*zip(whole, spans, strict=True), *zip(shared, free, strict=False)]
