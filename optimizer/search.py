"""The best fleet over all sweeps, by branch and bound on the placements.

A layout whose placement has not been made yet is scored at its lower bound. So the best fleet bounds every plan, and
once all of its own placements are real, it is the best plan.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from costmodel.candidates import Array
from costmodel.errors import Infeasible
from optimizer.fleet.counts import count, fluid_tok_s
from optimizer.fleet.fleet import Fleet
from optimizer.placer import Effort
from optimizer.sweep import Kind, Sweep
from optimizer.task import Budget, Task

Mode = Literal["disaggregated", "aggregated"]


class Part(NamedTuple):
    """The layouts of one sweep that may serve together."""

    sweep: Sweep
    rows: Array

    def kinds(self, among: Effort = Effort.BOUND) -> list[Kind]:
        rows = self.rows[self.sweep.known(self.rows, among)]
        return self.sweep.kinds(rows, self.sweep.steps[rows], self.sweep.tok_s_per_gpu[rows])


@dataclass(frozen=True)
class Arrangement:
    """A way to serve, with one part for each phase that it needs."""

    mode: Mode
    parts: tuple[Part, ...]


def arrangements(task: Task) -> list[Arrangement]:
    """Engines need MTP on both sides of a KV transfer or on neither, so drafting and plain decoders never mix."""
    sweeps, faults = {}, []
    for phase in task.systems:
        try:
            sweeps[phase] = Sweep(task, phase)
        except Infeasible as fault:
            faults.append(fault)
    whole = {phase: Part(sweep, np.arange(len(sweep.layouts))) for phase, sweep in sweeps.items()}
    found = [Arrangement("aggregated", (whole["aggregated"],))] if "aggregated" in whole else []
    if "prefill" in whole and "decode" in whole:
        drafting = sweeps["decode"].layouts.draft_tokens > 0
        decoders = [Part(sweeps["decode"], np.flatnonzero(rows)) for rows in (~drafting, drafting) if rows.any()]
        found += [Arrangement("disaggregated", (whole["prefill"], part)) for part in decoders]
    if not found:
        raise faults[0]
    return found


def best_of(options: Iterable[Sequence[Sequence[Kind]]], budget: Budget, final: bool = False) -> Fleet | None:
    """The best fleet among several sets of kinds; those whose fluid bound falls short of it are not solved."""
    best = None
    for phases in sorted(options, key=lambda phases: -fluid_tok_s(phases, budget)):
        if best and fluid_tok_s(phases, budget) < best.tok_s:
            break
        fleet = count(phases, budget, final)
        if fleet and (best is None or fleet.merit > best.merit):
            best = fleet
    return best


def best_fleet(
    ways: Sequence[Arrangement], budget: Budget, among: Effort = Effort.BOUND, final: bool = False
) -> Fleet | None:
    """With the placements as far as they are known, over the layouts whose own are known at least to `among`."""
    return best_of(([part.kinds(among) for part in way.parts] for way in ways), budget, final)


def place(kinds: Sequence[Kind], effort: Effort) -> None:
    for sweep in dict.fromkeys(kind.sweep for kind in kinds):
        sweep.place([kind.row for kind in kinds if kind.sweep is sweep], effort)


def unplaced(fleet: Fleet, effort: Effort) -> list[Kind]:
    return [kind for kind, _ in fleet.groups if not kind.sweep.known(kind.row, effort)]


def settle(ways: Sequence[Arrangement], budget: Budget, effort: Effort, among: Effort = Effort.BOUND) -> Fleet | None:
    """The best fleet whose placements are all made with this effort."""
    while fleet := best_fleet(ways, budget, among, final=effort == Effort.FINAL):
        place(unplaced(fleet, effort), effort)
        if all(kind == kind.sweep.kind(kind.row) for kind, _ in fleet.groups):
            break  # the placements changed nothing
    return fleet


def mode_of(fleet: Fleet) -> Mode:
    return "aggregated" if fleet.groups[0].kind.sweep.phase == "aggregated" else "disaggregated"
