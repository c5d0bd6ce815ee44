"""A fleet: how many instances of each option run, what they sustain, and on which nodes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from costmodel.roles import Phase
from optimizer.fleet import racks
from optimizer.option import UNITS_PER_TOK_S, Option
from optimizer.task import Budget, Supply


@dataclass(frozen=True)
class Fleet:
    counts: Mapping[Option, int]
    budget: Budget
    bound_tok_s: float  # what the solver could not rule out
    flows: Sequence[Mapping[racks.Arc, int]] = ()  # [supply]: how its racks are packed, where that was solved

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
    def merit(self) -> tuple[float, int, int]:
        """More output, then fewer GPUs, then fewer pools."""
        return self.tok_s, -self.gpus, -len(self.counts)

    def on(self, supply: Supply) -> dict[Option, int]:
        return {option: count for option, count in self.counts.items() if option.phase in supply.phases}

    @cached_property
    def locations(self) -> dict[Option, list[racks.Location]]:
        """One for each instance. Each supply's nodes follow those in use of the one before."""
        result: dict[Option, list[racks.Location]] = {option: [] for option in self.counts}
        first = 0
        for supply, flow in zip(self.budget.supplies, self.flows, strict=True):
            instances = [option for option, count in self.on(supply).items() for _ in range(count)]
            located = racks.locate(supply.gpu, supply.gpus, [option.gpus for option in instances], flow)
            for option, location in zip(instances, located, strict=True):
                result[option].append(location._replace(nodes=[first + node for node in location.nodes]))
            first += 1 + max(max(location.nodes) for location in located)
        return result

    @property
    def tok_s_without_a_node(self) -> float:
        """What is left when the node that hurts most fails, and with it every instance that uses it."""
        on_node: dict[int, Counter[Option]] = defaultdict(Counter)
        for option, locations in self.locations.items():
            for location in locations:
                on_node[location.nodes[0]][option] += 1
        losses = {frozenset(lost.items()): lost for lost in on_node.values()}.values()
        return min(replace(self, counts={o: n - lost[o] for o, n in self.counts.items()}).tok_s for lost in losses)
