"""The most output from a number of GPUs, ignoring racks: an unbounded knapsack for each phase."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from costmodel.candidates import Array
from optimizer.sweep import Kind
from optimizer.task import Budget


def relaxed_counts(phases: Sequence[Sequence[Kind]], budget: Budget) -> Counter[Kind]:
    """The counts with the most output, on the fewest GPUs; empty if the budget cannot hold each phase."""
    step = math.gcd(*(kind.gpus for kinds in phases for kind in kinds))
    curves = [_capacity(kinds, budget.of(kinds[0].sweep.phase) // step, step) for kinds in phases]
    shared = len(phases) == 2 and budget.prefill_gpus is None
    output = np.minimum(curves[0], curves[1][::-1]).max() if shared else min(curve[-1] for curve in curves)
    counts = Counter[Kind]()
    for kinds, curve in zip(phases, curves, strict=True):
        left = int(np.searchsorted(curve, output))
        for kind in sorted(kinds, key=lambda kind: -kind.units / kind.gpus):
            size = kind.gpus // step
            numbers = np.arange(left // size + 1)
            most = int(numbers[curve[left - numbers * size] + numbers * kind.units == curve[left]].max())
            counts[kind], left = most, left - most * size
    return +counts


def _capacity(kinds: Sequence[Kind], steps: int, step: int) -> Array:
    """The most output from 0, 1, ... `steps` times `step` GPUs."""
    curve = np.zeros(steps + 1, np.int64)
    for kind in kinds:
        size = kind.gpus // step
        # One column per remainder. Going down a column adds one instance, which a running maximum does at once.
        table = np.concatenate([curve, np.zeros(-len(curve) % size, np.int64)]).reshape(-1, size)
        added = kind.units * np.arange(len(table))[:, None]
        curve = (np.maximum.accumulate(table - added) + added).ravel()[: steps + 1]
    return curve
