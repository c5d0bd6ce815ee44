"""Fleets of pools whose goodput is known, best first."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Floats
from costmodel.limits import MAX_GPUS
from costmodel.roles import MODES, Phase
from optimizer.fleet import Fleet, in_racks, racks
from optimizer.option import Option
from optimizer.task import Supply
from studies.goodput.curve import PARTS
from studies.goodput.goal import Counts, Goal

# Counts are tried at these multiples of a phase's share. Both phases' misses add up, so either may need more.
MULTIPLES = (1.0, 1.02, 1.05, 1.1, 1.2, 1.5, 2.0, 4.0)

Curves = Mapping[Option, Floats]  # of one instance each; see curve.py


class Candidate(NamedTuple):
    counts: Counts
    gpus: int  # with the spare instances
    rate: float
    parts: Mapping[Phase, float]  # of the allowed misses
    slack: float = 0.0  # what the stronger phase carries beyond the rate

    def gpus_of(self, phase: Phase) -> int:
        return sum(option.gpus * count for option, count in self.counts.items() if option.phase == phase)


def ranked(goal: Goal, curves: Curves) -> list[Candidate]:
    """By falling rate within a budget, or by rising GPUs for a demand."""
    found, rates = [], {option: float(curve[-1]) for option, curve in curves.items() if curve[-1]}
    for roles in MODES.values():
        for options in itertools.product(*([o for o in rates if o.phase == role.phase] for role in roles)):
            numbers = _serving(goal, options, rates, goal.demand) if goal.demand else _filling(goal, options, rates)
            found += [_candidate(goal, dict(zip(options, own, strict=True)), curves) for own in dict.fromkeys(numbers)]
    if goal.demand:
        serving = (fleet for fleet in found if fleet.rate >= goal.demand and fleet.gpus <= MAX_GPUS)
        return sorted(serving, key=lambda fleet: (fleet.gpus, -fleet.rate, -fleet.slack))
    return sorted((fleet for fleet in found if fleet.rate), key=lambda fleet: (-fleet.rate, -fleet.slack))


def _candidate(goal: Goal, counts: Counts, curves: Curves) -> Candidate:
    """With the best division of the misses between its pools."""
    phases, (first, *second) = [option.phase for option in counts], (curves[o] * n for o, n in counts.items())
    gpus = sum(option.gpus * count for option, count in goal.with_spares(counts).items())
    if not second:
        return Candidate(counts, gpus, float(first[-1]), {phases[0]: 1.0})
    both = np.stack([first, second[0][::-1]])
    best = both.min(axis=0).argmax()
    parts = {phases[0]: float(PARTS[best]), phases[1]: float(1 - PARTS[best])}
    return Candidate(counts, gpus, float(both[:, best].min()), parts, float(np.ptp(both[:, best])))


def _serving(
    goal: Goal, options: Sequence[Option], rates: Mapping[Option, float], demand: float
) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(_near(goal, option, demand / rates[option]) for option in options))


def _filling(goal: Goal, options: Sequence[Option], rates: Mapping[Option, float]) -> Iterator[tuple[int, ...]]:
    """One pool gets about its share of the budget, and each pool then takes what the others leave."""
    for first in options:
        supply = goal.budget.of(first.phase)
        rate = supply.gpus / sum(option.gpus / rates[option] for option in options if option.phase in supply.phases)
        for count in _near(goal, first, rate / rates[first]):
            counts = {first: count}
            for option in sorted(options, key=lambda option: option is first):
                counts[option] = _most(goal, option, counts)
            if all(counts.values()):
                yield tuple(counts[option] for option in options)


def _near(goal: Goal, option: Option, instances: float) -> Sequence[int]:
    whole = math.floor(instances)
    counts = {whole, whole + 1, whole + 2, *(math.ceil(instances * multiple) for multiple in MULTIPLES)}
    return _pinned(goal, option) if "instances" in option.space.pins else sorted(counts - {0})


def _most(goal: Goal, option: Option, beside: Counts) -> int:
    supply = goal.budget.of(option.phase)
    taken = sum(other.gpus * n for other, n in beside.items() if other is not option and other.phase in supply.phases)
    unpinned = range(1, (supply.gpus - taken) // option.gpus + 1)
    counts = reversed(_pinned(goal, option) if "instances" in option.space.pins else unpinned)
    return next((count for count in counts if _fits(goal.with_spares({**beside, option: count}), supply)), 0)


def _fits(counts: Counts, supply: Supply) -> bool:
    sizes = [(option.gpus, count) for option, count in counts.items() if option.phase in supply.phases]
    return sum(gpus * n for gpus, n in sizes) <= supply.gpus and racks.surely_fit(supply.gpu, supply.gpus, sizes)


def _pinned(goal: Goal, option: Option) -> list[int]:
    spare = goal.spare(option)
    return sorted(int(count) - spare for count in option.space.pins["instances"] if count > spare)


def fleet_of(goal: Goal, counts: Counts) -> Fleet:
    """With its spare instances and its nodes. Under a demand, in the smallest budget whose racks hold it."""
    counts = goal.with_spares(counts)

    def least(supply: Supply) -> int:
        gpus = sum(option.gpus * count for option, count in counts.items() if option.phase in supply.phases)
        sizes = itertools.count(gpus, supply.gpu.gpus_per_node)
        return next(size for size in sizes if _fits(counts, supply._replace(gpus=size)))

    budget = goal.budget.resized(*map(least, goal.budget.supplies)) if goal.demand else goal.budget
    return in_racks(Fleet(counts, budget, 0.0, survive=goal.survive))
