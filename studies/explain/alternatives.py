"""The best fleet when one choice is forced, or one part of the hardware is doubled.

The mode, the budget, the SLOs, the pins and the preference stay. No new placement is made: one that the search did not
make counts at its lower bound, which flatters the alternative. Fleets are compared at full load in closed form, and
each figure is the plan's own times that ratio.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Flags, Floats
from costmodel.layout import FIELDS
from costmodel.roles import Phase
from costmodel.specs import Spec
from optimizer.arrangements import Part
from optimizer.fleet import Fleet
from optimizer.goal import Goal
from optimizer.option import Option, candidates_of, slos_of
from optimizer.placer import Effort
from optimizer.search import Search
from optimizer.space import Space

UPGRADES = {
    "Twice the network bandwidth": ("link_gb_s", "nic_gb_s"),
    "Twice the memory capacity": ("memory_gib",),
    "Twice the memory bandwidth": ("hbm_tb_s",),
    "Twice the compute": ("bf16_tflops", "fp8_tflops", "fp4_tflops"),
}
# A field, and the names of doing without its feature and with it.
FEATURES = (
    ("microbatches", "No overlap", "Two-batch overlap"),
    ("redundant_experts", "No redundant experts", "Redundant experts"),
    ("draft_tokens", "No MTP", "MTP"),
    ("pp", "No pipeline", "A pipeline"),
    ("cp", "No context parallelism", "Context parallelism"),
)


class Instances(Spec):
    phase: Phase
    instances: int
    gpus: int
    ep: int


class Alternative(Spec):
    name: str
    tok_s: float | None  # None where no fleet meets the limits
    fleet: list[Instances]


class Rule(NamedTuple):
    """The layouts that one phase may use."""

    name: str
    space: Space
    allowed: Flags  # [layout]

    def restrict(self, part: Part) -> Part:
        return part.only(self.allowed) if part.space is self.space else part


@dataclass(frozen=True)
class Alternatives:
    search: Search  # at full load, in the plan's mode
    goal: Goal  # for the plan's budget
    fleet: Fleet  # the plan's fleet
    tok_s: float  # what that fleet delivers

    def other_choices(self) -> list[Alternative]:
        """The best fleet under each other choice that the engine, the pins and the budget leave open."""
        found = []
        for rule in _rules(self.fleet):
            if np.any(rule.allowed & _affordable(rule.space, self.fleet)):
                ways = [way._replace(parts=tuple(map(rule.restrict, way.parts))) for way in self.search.arrangements]
                found.append(self._alternative(rule.name, replace(self.search, arrangements=ways).propose(self.goal)))
        return found

    def upgrades(self) -> list[Alternative]:
        """The best fleet with each part of the hardware doubled.

        Only the layouts that lead today are scored again, so a full search on that hardware may gain more.
        More memory is left out where it would change the hit rate.
        """
        menus = [
            [[*part.leaders(Effort.BOUND, by_family=True), *self._chosen_in(part)] for part in way.parts]
            for way in self.search.arrangements
        ]
        leaders = list(dict.fromkeys(option for menu in menus for options in menu for option in options))
        found = []
        for name, doubled in UPGRADES.items():
            if self.search.task.traffic.hit_curve and "memory_gib" in doubled:
                continue
            upgraded: dict[Option, Option] = {}
            for sweep in self.search.sweeps.values():
                options = [option for option in leaders if option.space is sweep.space]
                upgraded |= zip(options, _upgraded(options, doubled), strict=True)
            new_menus = [[[upgraded[option] for option in options] for options in menu] for menu in menus]
            found.append(self._alternative(name, self.goal.best_fleet(new_menus)))
        return found

    def _chosen_in(self, part: Part) -> list[Option]:
        return [option for option in self.fleet.options if option.space is part.space and option.row in part.rows]

    @cached_property
    def _plans_rate(self) -> float:
        """The rate of the plan's fleet; where replays chose that, of the fleet that full load would have chosen."""
        fleet = self.search.propose_placed(self.goal) if self.search.task.promise.share else None
        return (fleet or self.fleet).capacity()

    def _alternative(self, name: str, fleet: Fleet | None) -> Alternative:
        if not fleet:
            return Alternative(name=name, tok_s=None, fleet=[])
        pools = [
            Instances(phase=option.phase, instances=count, gpus=option.gpus, ep=int(option.value("ep")))
            for option, count in zip(fleet.options, fleet.counts, strict=True)
        ]
        return Alternative(name=name, tok_s=self.tok_s * fleet.rate() / self._plans_rate, fleet=pools)


def _affordable(space: Space, fleet: Fleet) -> Flags:
    return space.gpus <= fleet.budget.of(space.phase).gpus


def _rules(fleet: Fleet) -> Iterator[Rule]:
    chosen = {option.space: [option.row] for option in fleet.options}
    for space, rows in chosen.items():
        eps = space.layouts.column("ep")
        sms = space.layouts.column("comm_sms")
        phase = space.phase.capitalize()
        for ep, side, words in _neighbours(eps[_affordable(space, fleet)], eps[rows]):
            yield Rule(f"{phase} at EP{ep:g}{words}", space, side(eps, ep))
        if sms[rows].any():
            for count, _, _ in _neighbours(sms[sms > 0], sms[rows]):
                yield Rule(f"{phase} with {count:g} communication SMs", space, sms == count)
    for field, without, with_it in FEATURES:
        for space, rows in chosen.items():
            on = space.layouts.column(field) != FIELDS[field].default
            name, allowed = (without, ~on) if on[rows].any() else (with_it, on)
            yield Rule(f"{name} in {space.phase}" if len(chosen) > 1 else name, space, allowed)


def _neighbours(values: Floats, chosen: Floats) -> Iterator[tuple[float, np.ufunc, str]]:
    """The next value below all the chosen ones and the next above, each with the comparison that leads away."""
    below, above = values[values < chosen.min()], values[values > chosen.max()]
    if below.size:
        yield below.max(), np.less_equal, " or less" if below.min() < below.max() else ""
    if above.size:
        yield above.min(), np.greater_equal, " or more" if above.min() < above.max() else ""


def _upgraded(options: Sequence[Option], doubled: Sequence[str]) -> list[Option]:
    if not options:
        return []
    space = options[0].space
    gpu = options[0].space.system.gpu
    gpu = gpu.replace(**{field: 2 * value for field in doubled if (value := getattr(gpu, field))})
    batcher = replace(space.batcher_with_hits, system=space.system.replace(gpu=gpu))
    near = np.array([option.batch for option in options], float)
    _, rates = batcher.max_batch(candidates_of(options), slos_of(options), near)
    return [option._replace(capacity=rate * option.gpus) for option, rate in zip(options, rates.tolist(), strict=True)]
