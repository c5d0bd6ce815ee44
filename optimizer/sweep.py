"""Every layout of one phase at its largest batch, kept up to date as real placements replace their lower bounds."""

from collections.abc import Iterable

import numpy as np

from costmodel.arrays import Flags, Ints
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
        self.batch, self.tok_s_per_gpu = space.batcher.max_batch(self.candidates(self.rows), space.task.slo)
        self.fewest = np.ones(len(self.rows), np.int64)  # [row]: instances that hold the task's prefixes
        if space.task.prefix_tokens and space.system.role.prefills:
            held = space.gpus * space.batcher.prefix_tokens(self.candidates(self.rows), self.batch)
            self.fewest = np.ceil(space.task.prefix_tokens / np.maximum(held, 1) - 1e-9).astype(np.int64)

    def candidates(self, rows: Ints) -> Candidates:
        """Layouts with the packing that is known for them so far."""
        return self.space.layouts[rows].replace(packing=self.packing[self.space.placing_of[rows]])

    def is_placed(self, rows: Ints | int, effort: Effort) -> Flags:
        return self.effort[self.space.placing_of[rows]] >= effort

    def place(self, rows: Iterable[int], effort: Effort) -> None:
        """Compute the placements that these layouts need."""
        space = self.space
        needed = {space.placing_of[row] for row in rows if not self.is_placed(row, effort)}
        self.update({t: space.placer.imbalance(space.placings[t], effort) for t in needed}, effort)

    def update(self, imbalances: dict[int, float], effort: Effort) -> None:
        """Record the imbalance of some placements, and score the layouts that use them again."""
        space, new = self.space, {t: imbalance for t, imbalance in imbalances.items() if self.effort[t] < effort}
        rows = np.flatnonzero(np.isin(space.placing_of, [t for t in new if new[t] != self.packing[t]]))
        self.effort[list(new)], self.packing[list(new)] = effort, list(new.values())
        self.batch[rows], self.tok_s_per_gpu[rows] = space.batcher.max_batch(
            self.candidates(rows), space.task.slo, self.batch[rows]
        )

    def option(self, row: int) -> Option:
        return self.option_with(row, self.batch[row], self.tok_s_per_gpu[row])

    def option_with(self, row: int, batch: float, tok_s_per_gpu: float) -> Option:
        """A layout with a batch that was chosen for other limits than the task's."""
        packing = float(self.packing[self.space.placing_of[row]])
        return Option(self.space, int(row), packing, int(batch), float(tok_s_per_gpu), int(self.fewest[row]))
