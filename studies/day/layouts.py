"""One layout for each phase, chosen for the cost of the whole day.

Each phase follows the curve by itself, so their layouts are chosen apart. Batch caps are those of the busiest window.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Floats
from costmodel.errors import Infeasible
from costmodel.limits import MAX_GPUS
from optimizer.diagnosis import diagnose
from optimizer.objective import Objective
from optimizer.option import Option
from optimizer.placer import Effort
from optimizer.progress import Progress
from optimizer.remedies import Demand
from optimizer.search import Part, Search
from optimizer.task import Budget, Task
from studies.day.capacity import requests_per_s
from studies.day.counts import Changes
from studies.day.curve import Day
from studies.day.headroom import LOADS, MARGIN, max_load, overloaded
from studies.day.timetable import Timetable

FAMILY = ("gpus", "attention_tp", "pp", "cp", "draft_tokens")  # of layouts that agree in these, one is tried


class Choice(NamedTuple):
    timetables: list[Timetable]

    @property
    def options(self) -> list[Option]:
        return [timetable.option for timetable in self.timetables]


def best_timetables(
    task: Task, like: Budget, day: Day, changes: Changes, attain: float, seed: int, progress: Progress | None = None
) -> list[Timetable]:
    """One for each phase of the cheapest mode. `task` is that of the busiest window, and `like` has its supplies.

    It chooses, computes the placements and the headroom that the choice assumed, and chooses again.
    """
    search = Search.start(task, Objective())
    chooser = Chooser(search, day, changes)
    while search.until_placed(chooser.cheapest, Effort.QUICK):
        if not (choice := search.until_placed(partial(chooser.cheapest, Effort.QUICK), Effort.FINAL)):
            continue
        if assumed := [own for own in choice.timetables if own.option not in chooser.max_loads]:
            if progress:
                progress(len(chooser.max_loads), len(chooser.max_loads) + len(assumed))
            chooser.max_loads[assumed[0].option] = max_load(assumed[0], attain, seed)
        elif blamed := overloaded(choice.timetables, attain, seed):
            chooser.max_loads[blamed.option] = max((load for load in LOADS if load < blamed.load.max()), default=0.0)
        else:
            return choice.timetables
    raise Infeasible(_why_none(task, like, day, attain))


@dataclass
class Chooser:
    """Remembers what is slow to find out about an option."""

    search: Search
    day: Day
    changes: Changes
    capacities: dict[Option, Floats] = field(default_factory=dict)
    max_loads: dict[Option, float] = field(default_factory=dict)  # of those that were replayed
    timetables: dict[tuple[Option, float], Timetable] = field(default_factory=dict)

    def cheapest(self, min_effort: Effort = Effort.BOUND) -> Choice | None:
        """Over the layouts that have a placement of at least `min_effort`. A tie goes to the smaller and plainer."""
        menus = ([self._timetables(part, min_effort) for part in own.parts] for own in self.search.arrangements)
        choices = (Choice([min(own, key=lambda t: t.cost) for own in menu]) for menu in menus if all(menu))
        return min(choices, key=lambda choice: sum(t.cost for t in choice.timetables), default=None)

    def _timetables(self, part: Part, min_effort: Effort) -> list[Timetable]:
        """Of the leading layouts that can serve every window."""
        options = _leaders(part, min_effort)
        if new := [option for option in options if option not in self.capacities]:
            self.capacities |= zip(new, requests_per_s(new, self.day.workloads)[:, self.day.workload_of], strict=True)
        by_kind = {_kind(option): load for option, load in sorted(self.max_loads.items(), key=lambda pair: pair[1])}
        loads = {o: self.max_loads.get(o, by_kind.get(_kind(o), MARGIN * max(LOADS))) for o in options}
        return [self._timetable(o, load) for o, load in loads.items() if load and self.capacities[o].all()]

    def _timetable(self, option: Option, load: float) -> Timetable:
        drain_s = option.space.system.role.decodes * self.day.longest_output * float(option.space.task.slo.tpot_s)
        fresh = Timetable(option, self.day, self.capacities[option], load, replace(self.changes, drain_s=drain_s))
        return self.timetables.setdefault((option, load), fresh)


def _kind(option: Option) -> tuple[object, ...]:
    """Until a layout is replayed, it is taken to need the headroom of the best replayed one of its kind."""
    return option.phase, option.gpus / option.value("dp"), option.value("dp") > 1


def _leaders(part: Part, min_effort: Effort) -> list[Option]:
    """In the busiest window, the fastest layout of each family."""
    sweep = part.sweep
    rows = part.rows[sweep.is_placed(part.rows, min_effort) & (sweep.tok_s_per_gpu[part.rows] > 0)]
    rows = rows[np.argsort(-sweep.tok_s_per_gpu[rows], kind="stable")]
    families = np.column_stack([part.space.layouts.column(name)[rows] for name in FAMILY])
    return [sweep.option(row) for row in rows[np.unique(families, axis=0, return_index=True)[1]]]


def _why_none(task: Task, like: Budget, day: Day, attain: float) -> str:
    unlimited = like.resized(*(MAX_GPUS for _ in like.supplies))
    for window in sorted(day.extremes, key=lambda window: -day.input_len[window]):
        search = Search.start(replace(task, workload=day.workload(window)), Objective())
        if not search.best_placed_fleet(unlimited, Effort.QUICK):
            lengths = f"{day.input_len[window]:,.0f} tokens in and {day.output_len[window]:,.0f} out"
            caveat = "That is for such requests without queues, so a schedule may need looser limits still."
            return f"for requests of {lengths}, {diagnose(search, like, Demand(0.0))}\n{caveat}"
    limits = "--ttft or --slo" if math.isfinite(task.slo.ttft_s) else "--slo"
    return (
        f"no layout keeps {100 * attain:.6g}% of the requests within the SLOs at all of the day's lengths, even at "
        f"{min(LOADS):.0%} load. Loosen {limits}, or give a lower --attain."
    )
