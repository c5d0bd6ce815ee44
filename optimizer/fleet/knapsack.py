"""The most output from a number of GPUs, ignoring racks: an unbounded knapsack for each phase.

Where nodes may be lost, a phase has one layout, and each node is taken to stop one instance. That is exact unless
instances share a node.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Ints
from optimizer.option import Menu, Option, least_count
from optimizer.task import Budget


class Curve(NamedTuple):
    """The options of a phase; or a single one, if instances are lost."""

    options: Sequence[Option]
    capacity: Ints  # [steps of GPUs]: the most from the instances that are left
    lost: int  # steps of GPUs in the others
    least: Sequence[int]  # [option]: instances that must be left, if it is used at all

    @property
    def surviving(self) -> Ints:
        """[steps of GPUs], counting the lost ones."""
        return np.pad(self.capacity, (min(self.lost, len(self.capacity)), 0))[: len(self.capacity)]


def relaxed_counts(menu: Menu, budget: Budget, survive: int = 0) -> tuple[dict[Option, int], int]:
    """The counts with the most output, on the fewest GPUs, and that output; 0 if the budget cannot hold each phase."""
    step = math.gcd(*(option.gpus for options in menu for option in options))

    def curves(options: Sequence[Option]) -> Iterator[Curve]:
        return _curves(options, budget.of(options[0].phase).gpus // step, step, survive)

    best = {own[0].phase: reduce(np.maximum, (curve.surviving for curve in curves(own))) for own in menu}
    output = min(_shared([best[phase] for phase in supply.phases if phase in best]) for supply in budget.supplies)
    if not output:
        return {}, 0
    counts: dict[Option, int] = {}
    for options, surviving in zip(menu, best.values(), strict=True):
        steps = int(np.searchsorted(surviving, output))
        curve = next(curve for curve in curves(options) if curve.surviving[steps] == surviving[steps])
        counts |= _counts(curve, steps - curve.lost, step)
        counts[curve.options[0]] += survive
    return {option: counts[option] for options in menu for option in options if counts.get(option)}, int(output)


def _shared(curves: Sequence[Ints]) -> int:
    """The most output of one phase on all of a supply, or of two that divide it."""
    return np.minimum(curves[0], curves[1][::-1]).max() if len(curves) > 1 else curves[0][-1]


def _curves(options: Sequence[Option], steps: int, step: int, survive: int) -> Iterator[Curve]:
    """Over 0, 1, ... `steps` times `step` GPUs: one for each option, or one for all if none is lost."""
    options = sorted(options, key=lambda option: option.capacity)
    for own in [[option] for option in options] if survive else [options]:
        least = [max(least_count(option, survive) - survive, 1) for option in own]
        yield Curve(own, _most_capacity(own, least, steps, step), survive * own[0].gpus // step, least)


def _most_capacity(options: Sequence[Option], least: Sequence[int], steps: int, step: int) -> Ints:
    capacity = np.zeros(steps + 1, np.int64)
    for option, first in zip(options, least, strict=True):
        size = option.gpus // step
        # One column per remainder. Going down a column adds one instance, which a running maximum does at once.
        table = np.concatenate([capacity, np.zeros(-len(capacity) % size, np.int64)]).reshape(-1, size)
        added = option.capacity * np.arange(len(table))[:, None]
        with_any = np.maximum.accumulate(table - added) + added
        table[first:] = np.maximum(table[first:], with_any[:-first] + first * option.capacity)
        capacity = table.ravel()[: steps + 1]
    return capacity


def _counts(curve: Curve, steps: int, step: int) -> dict[Option, int]:
    """The instances behind one point of a curve, with as many of the most efficient as it allows."""
    counts, capacity = {}, curve.capacity
    for option, first in sorted(zip(curve.options, curve.least, strict=True), key=lambda o: -o[0].capacity / o[0].gpus):
        size = option.gpus // step
        numbers = np.append(0, np.arange(first, steps // size + 1))
        most = int(numbers[capacity[steps - numbers * size] + numbers * option.capacity == capacity[steps]].max())
        counts[option], steps = most, steps - most * size
    return counts
