"""The search: branch and bound over expert placements, which are too slow to compute for every layout.

A layout that has no placement yet is scored at its lower bound on imbalance. So the best fleet bounds every plan, and
once all of its own layouts have real placements, it is the best plan.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np

from costmodel.arrays import Ints
from costmodel.errors import Infeasible
from costmodel.roles import AGGREGATED, DECODE, MODES, PREFILL, Mode, Phase
from optimizer.fleet import Fleet
from optimizer.objective import Objective
from optimizer.option import Option
from optimizer.placer import Effort
from optimizer.space import Space
from optimizer.sweep import Sweep
from optimizer.task import Budget, Task


class Choice(Protocol):
    """A fleet, or any other answer that rests on some options."""

    @property
    def options(self) -> Sequence[Option]: ...


C = TypeVar("C", bound=Choice)


class Part(NamedTuple):
    """The layouts of one sweep that may serve together."""

    sweep: Sweep
    rows: Ints

    @property
    def space(self) -> Space:
        return self.sweep.space


@dataclass(frozen=True, eq=False)
class Arrangement:
    """A way to serve, with one part for each role of its mode."""

    mode: Mode
    parts: tuple[Part, ...]

    @property
    def prefilling(self) -> Part:
        return next(part for part in self.parts if part.space.system.role.prefills)

    @property
    def decoding(self) -> Part:
        return next(part for part in self.parts if part.space.system.role.decodes)


@dataclass(frozen=True)
class Search:
    task: Task
    objective: Objective
    sweeps: Mapping[Phase, Sweep]
    arrangements: Sequence[Arrangement]

    @classmethod
    def start(cls, task: Task, objective: Objective, kept: Mapping[Phase, Sweep] = {}) -> Self:
        """With no placement computed yet, but in the sweeps that are kept from another search."""
        sweeps, faults = {}, []
        for phase in task.systems:
            try:
                sweeps[phase] = kept.get(phase) or Sweep(Space(task, phase))
            except Infeasible as fault:
                faults.append(fault)
        if not (arrangements := list(_arrangements(sweeps))):
            raise faults[0]
        return cls(task, objective, sweeps, arrangements)

    def of_mode(self, mode: Mode) -> Self:
        return replace(self, arrangements=[own for own in self.arrangements if own.mode == mode])

    def under(self, objective: Objective) -> Self:
        """For another objective. The two share their sweeps, and so every placement."""
        return replace(self, objective=objective)

    def arrangement_of(self, fleet: Fleet) -> Arrangement:
        return next(
            own
            for own in self.arrangements
            if any(option.space is own.decoding.space and option.row in own.decoding.rows for option in fleet.options)
        )

    def options(self, part: Part, min_effort: Effort = Effort.BOUND) -> list[Option]:
        sweep, rows = part.sweep, part.rows[part.sweep.is_placed(part.rows, min_effort)]
        return self.objective.options(sweep, rows, sweep.batch[rows], sweep.tok_s_per_gpu[rows])

    def best_fleet(self, budget: Budget, min_effort: Effort = Effort.BOUND, final: bool = False) -> Fleet | None:
        """With the placements known so far, over the layouts that have one of at least `min_effort`."""
        menus = ([self.options(part, min_effort) for part in own.parts] for own in self.arrangements)
        return self.objective.best_fleet(menus, budget, final)

    def best_placed_fleet(self, budget: Budget, effort: Effort, min_effort: Effort = Effort.BOUND) -> Fleet | None:
        """The best fleet whose placements are all computed with this effort."""
        return self.until_placed(lambda: self.best_fleet(budget, min_effort, final=effort == Effort.FINAL), effort)

    def until_placed(
        self, choose: Callable[[], C | None], effort: Effort, place: Callable[[C], None] | None = None
    ) -> C | None:
        """The one search loop: choose, compute the placements that the choice assumed, and choose again.

        It ends when they leave the choice as it was, or when `choose` gives None. `place` may do the computing.
        """
        while choice := choose():
            if place and not self.are_placed(choice.options, effort):
                place(choice)
            else:
                self.place(choice.options, effort)
            if self.are_placed(choice.options, effort) and all(o == self.rescored(o) for o in choice.options):
                break
        return choice

    def are_placed(self, options: Iterable[Option], effort: Effort) -> bool:
        return all(self.sweeps[option.phase].is_placed(option.row, effort) for option in options)

    def place(self, options: Sequence[Option], effort: Effort) -> None:
        for phase in dict.fromkeys(option.phase for option in options):
            self.sweeps[phase].place([option.row for option in options if option.phase == phase], effort)

    def rescored(self, option: Option) -> Option:
        """The same layout, with what is known now of its placement."""
        return self.sweeps[option.phase].option(option.row)


def _arrangements(sweeps: Mapping[Phase, Sweep]) -> Iterator[Arrangement]:
    """Stored studies name these by their position."""
    aggregated, prefill, decode = (sweeps.get(role.phase) for role in (AGGREGATED, PREFILL, DECODE))
    if aggregated:
        yield Arrangement("aggregated", (Part(aggregated, aggregated.rows),))
    if prefill and decode:
        # Engines need MTP on both sides of a KV transfer or on neither, so drafting and plain decoders never mix.
        # Nor does one engine run both ordinary decoders and those with expert GPUs.
        layouts = decode.space.layouts
        kinds = (layouts.column("draft_tokens") > 0) + 2 * (layouts.column("expert_gpus") > 0)
        for rows in (decode.rows[kinds == kind] for kind in np.unique(kinds)):
            yield Arrangement("disaggregated", (Part(prefill, prefill.rows), Part(decode, rows)))


def mode_of(fleet: Fleet) -> Mode:
    return next(mode for mode, roles in MODES.items() if fleet.options[0].space.system.role in roles)
