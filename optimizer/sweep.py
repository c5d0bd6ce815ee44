"""Every layout of one phase at its best load, kept up to date as placements replace their lower bounds."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from costmodel.candidates import Array, Candidates
from costmodel.roles import Phase
from optimizer.max_batch import Loader
from optimizer.placement import Topology
from optimizer.placer import Effort, topologies
from optimizer.space import layouts
from optimizer.task import Task

UNITS_PER_TOK_S = 100  # fleets are counted in integers, so that ties are exact


class Sweep:
    def __init__(self, task: Task, phase: Phase) -> None:
        self.task, self.phase, self.system = task, phase, task.systems[phase]
        self.placer, self.pins = task.placers[phase], task.pins.get(phase, {})
        self.loader = Loader(self.system, ("tokens_per_gpu" if phase == "prefill" else "batch_per_gpu") in self.pins)
        self.layouts = layouts(task, phase)
        self.topologies, self.topology_of = topologies(self.system, self.layouts)
        self.effort = np.full(len(self.topologies), Effort.BOUND)
        self.packing = np.array([self.placer.imbalance(topology, Effort.BOUND) for topology in self.topologies])
        self.steps, self.tok_s_per_gpu = self.loader.heaviest(self.placed(slice(None)), task.slo)

    def placed(self, rows: Array) -> Candidates:
        """Layouts with the packing that is known for them so far."""
        return self.layouts[rows].replace(packing=self.packing[self.topology_of[rows]])

    def known(self, rows: Array, effort: Effort) -> Array:
        return self.effort[self.topology_of[rows]] >= effort

    def place(self, rows: Iterable[int], effort: Effort) -> None:
        """Make the placements that these layouts need."""
        needed = {self.topology_of[row] for row in rows if not self.known(row, effort)}
        self.learn({t: self.placer.imbalance(self.topologies[t], effort) for t in needed}, effort)

    def learn(self, imbalances: dict[int, float], effort: Effort) -> None:
        """Take the imbalance of some topologies' placements, and load the layouts that use them anew."""
        news = {t: imbalance for t, imbalance in imbalances.items() if self.effort[t] < effort}
        rows = np.flatnonzero(np.isin(self.topology_of, [t for t in news if news[t] != self.packing[t]]))
        self.effort[list(news)], self.packing[list(news)] = effort, list(news.values())
        self.steps[rows], self.tok_s_per_gpu[rows] = self.loader.heaviest(self.placed(rows), self.task.slo)

    def kinds(self, rows: Array, steps: Array, tok_s_per_gpu: Array) -> list["Kind"]:
        """Of the given layouts at the given loads, the fastest of each size."""
        sizes = self.layouts.gpus[rows]
        order = np.lexsort((-tok_s_per_gpu, sizes))
        best = order[np.unique(sizes[order], return_index=True)[1]]
        return [Kind(self, int(rows[i]), int(steps[i]), float(tok_s_per_gpu[i])) for i in best if tok_s_per_gpu[i] > 0]

    def kind(self, row: int) -> "Kind":
        return Kind(self, row, int(self.steps[row]), float(self.tok_s_per_gpu[row]))


@dataclass(frozen=True)
class Kind:
    """One layout of a sweep under one load."""

    sweep: Sweep
    row: int
    steps: int
    tok_s_per_gpu: float

    @cached_property
    def gpus(self) -> int:
        return int(self.sweep.layouts.gpus[self.row])

    @property
    def topology(self) -> Topology:
        return self.sweep.topologies[self.sweep.topology_of[self.row]]

    @cached_property
    def units(self) -> int:
        """The output that one instance supports; a prefill instance, through the prompts that it takes."""
        workload = self.sweep.task.workload
        per_token = workload.output_len / workload.new_len if self.sweep.phase == "prefill" else 1.0
        return int(self.gpus * self.tok_s_per_gpu * per_token * UNITS_PER_TOK_S)
