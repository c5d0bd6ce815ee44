"""Every layout of one phase at its largest batch, kept up to date as real placements replace their lower bounds.

Layouts are scored with the hits of a cache that never evicts, so each figure is a bound.
"""

import copy
from collections.abc import Iterable
from typing import Self

import numpy as np

from costmodel.arrays import Flags, Floats, Ints
from costmodel.candidates import Candidates
from optimizer.option import Option
from optimizer.placer import Effort
from optimizer.space import Space


class Sweep:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.effort = np.full(len(space.placings), Effort.BOUND)  # [placing]
        self.packing = np.array([space.placer.imbalance(placing, Effort.BOUND) for placing in space.placings])
        self.rows = np.arange(len(space.layouts))
        self.batch, self.rate = space.batcher.max_batch(self.candidates(self.rows), space.task.slo)  # rate per GPU
        self.variants: dict[tuple[int, float, float], list[Option]] = {}  # by row, packing and `Slo.receive_s`
        self._at_bounds = [state.copy() for state in (self.effort, self.packing, self.batch, self.rate)]

    def at_bounds(self) -> Self:
        """A copy as it was before any placement."""
        fresh = copy.copy(self)
        fresh.effort, fresh.packing, fresh.batch, fresh.rate = (state.copy() for state in self._at_bounds)
        return fresh

    def packing_of(self, rows: Ints | int) -> Floats:
        return self.packing[self.space.placing_of[rows]]

    def candidates(self, rows: Ints) -> Candidates:
        """Layouts with the packing that is known for them so far."""
        return self.space.layouts[rows].replace(packing=self.packing_of(rows))

    def is_placed(self, rows: Ints | int, effort: Effort) -> Flags:
        return self.effort[self.space.placing_of[rows]] >= effort

    def place(self, rows: Iterable[int], effort: Effort) -> None:
        """Compute the placements that these layouts need."""
        space = self.space
        needed = {space.placing_of[row] for row in rows if not self.is_placed(row, effort)}
        self.update({index: space.placer.imbalance(space.placings[index], effort) for index in needed}, effort)

    def update(self, imbalances: dict[int, float], effort: Effort) -> None:
        """Record the imbalance of some placements, and score the layouts that use them again."""
        new = {placing: imbalance for placing, imbalance in imbalances.items() if self.effort[placing] < effort}
        changed = [placing for placing in new if new[placing] != self.packing[placing]]
        self.effort[list(new)] = effort
        self.packing[list(new)] = list(new.values())
        if changed:
            space = self.space
            rows = np.flatnonzero(np.isin(self.space.placing_of, changed))
            found = space.batcher.max_batch(self.candidates(rows), space.task.slo, near=self.batch[rows])
            self.batch[rows], self.rate[rows] = found

    def options(self, rows: Ints) -> list[Option]:
        return self.options_with(rows, self.batch[rows], self.rate[rows])

    def options_with(self, rows: Ints, batch: Floats, rate: Floats) -> list[Option]:
        """Layouts with other batches than their largest."""
        space = self.space
        gpus = self.space.gpus[rows]
        columns = rows, gpus.astype(int), self.packing_of(rows), batch.astype(int), rate * gpus
        return [
            Option(space, row, size, packing, space.task.slo, units, capacity)
            for row, size, packing, units, capacity in zip(*(column.tolist() for column in columns), strict=True)
        ]


def fastest(groups: Ints, rate: Floats) -> Ints:
    """The index of each group's highest rate, if it is above 0. Of equal ones, the first."""
    highest = np.zeros(groups.max(initial=0) + 1)
    np.maximum.at(highest, groups, rate)
    tied = np.flatnonzero((rate == highest[groups]) & (rate > 0))
    return tied[np.unique(groups[tied], return_index=True)[1]]
