"""The most output from a number of GPUs, ignoring racks: an unbounded knapsack for each phase."""

import math
from collections.abc import Sequence

import numpy as np

from costmodel.arrays import Ints
from optimizer.option import Menu, Option
from optimizer.task import Budget


def relaxed_counts(menu: Menu, budget: Budget) -> dict[Option, int]:
    """The counts with the most output, on the fewest GPUs; empty if the budget cannot hold each phase."""
    step = math.gcd(*(option.gpus for options in menu for option in options))
    curves = {own[0].phase: _capacity(own, budget.of(own[0].phase).gpus // step, step) for own in menu}
    output = min(_shared([curves[phase] for phase in supply.phases if phase in curves]) for supply in budget.supplies)
    counts = {}
    for options, curve in zip(menu, curves.values(), strict=True):
        left = int(np.searchsorted(curve, output))
        for option in sorted(options, key=lambda option: -option.capacity / option.gpus):
            size = option.gpus // step
            numbers = np.arange(left // size + 1)
            most = int(numbers[curve[left - numbers * size] + numbers * option.capacity == curve[left]].max())
            counts[option], left = most, left - most * size
    return {option: counts[option] for options in menu for option in options if counts[option]}


def _shared(curves: Sequence[Ints]) -> int:
    """The most output of one phase on all of a supply, or of two that divide it."""
    return np.minimum(curves[0], curves[1][::-1]).max() if len(curves) > 1 else curves[0][-1]


def _capacity(options: Sequence[Option], steps: int, step: int) -> Ints:
    """The most output from 0, 1, ... `steps` times `step` GPUs."""
    curve = np.zeros(steps + 1, np.int64)
    for option in options:
        size = option.gpus // step
        # One column per remainder. Going down a column adds one instance, which a running maximum does at once.
        table = np.concatenate([curve, np.zeros(-len(curve) % size, np.int64)]).reshape(-1, size)
        added = option.capacity * np.arange(len(table))[:, None]
        curve = (np.maximum.accumulate(table - added) + added).ravel()[: steps + 1]
    return curve
