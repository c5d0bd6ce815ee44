"""The pools that a trial may ask for, and those that the search starts from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from costmodel.arrays import Ints, one
from costmodel.roles import Phase
from optimizer.fleet import Fleet
from optimizer.option import Option, candidates_of
from optimizer.placer import Effort
from optimizer.search import Search
from optimizer.task import Budget
from studies.explain.alternatives import Rule

# These shape the tail, and are asked for in this order. The sweep picks the rest of a layout, for its throughput.
SAMPLED = ("attention_tp", "cp", "pp", "gpus", "ep", "microbatches", "draft_tokens", "tokens_per_gpu")
# A pool's neighbours differ in one of these, by up to so many of its values.
STEPS = {"gpus": 2, "attention_tp": 1, "draft_tokens": 1, "microbatches": 1, "ep": 1, "cp": 1, "pp": 1}
KEPT = ("gpus", "attention_tp", "cp", "pp", "draft_tokens")  # while another differs
# A batch is cut by this ratio, up to MOST_CUTS times, from the largest that the mean request allows.
DECODE_CUT, PREFILL_CUT, MOST_CUTS = 0.8, 0.5, 3

Ask = Callable[[str, int, int], int]  # a parameter's name and range -> its value
Start = tuple[Phase, dict[str, int]]  # a trial that no sampler chose: its phase and parameters


class Rows(NamedTuple):
    """Layouts that differ only in what the sweep picks, and how often their batch is cut."""

    rows: Ints
    cuts: int


@dataclass(frozen=True)
class Pools:
    """Of one phase."""

    search: Search
    phase: Phase
    rows: Ints  # those that can serve the mean request
    usual_gpus: int  # of the phase, in the best starting fleet that has it

    @classmethod
    def beside(cls, search: Search, phase: Phase, starts: Sequence[Fleet]) -> Self:
        sweep, most_gpus = search.sweeps[phase], max(fleet.budget.of(phase).gpus for fleet in starts)
        used = (sum(o.gpus * n for o, n in fleet.counts.items() if o.phase == phase) for fleet in starts)
        rows = sweep.rows[(sweep.batch > 0) & (sweep.space.gpus <= most_gpus)]
        return cls(search, phase, rows, next(filter(None, used)))

    def nearest(self, ask: Ask) -> Rows:
        """Each parameter keeps the layouts nearest to it. One that leaves no choice is not asked for."""
        space, rows = self.search.sweeps[self.phase].space, self.rows
        for name in SAMPLED:
            column = space.layouts.column(name)
            if np.ptp(column[rows]):
                wanted = ask(name, int(column[self.rows].min()), int(np.ceil(column[self.rows].max())))
                distance = np.abs(np.log1p(column[rows]) - np.log1p(wanted))
                rows = rows[distance == distance.min()]
        return Rows(rows, 0 if space.batcher.pinned else ask("cuts", 0, MOST_CUTS))

    def of(self, stored: Mapping[str, int]) -> Option:
        return self.option(self.nearest(lambda name, low, _: stored.get(name, low)))

    def neighbours(self, option: Option) -> Iterator[Start]:
        """With the sweep's choice of the other fields, and then the pool itself with a smaller batch."""
        columns = {name: option.space.layouts.column(name)[self.rows] for name in STEPS}
        for name, steps in STEPS.items():
            alike = np.all([columns[other] == option.value(other) for other in KEPT if other != name], axis=0)
            values = np.unique(columns[name][alike])
            own = int(np.searchsorted(values, option.value(name)))
            for value in values[max(own - steps, 0) : own + steps + 1]:
                yield start_of(self.option(Rows(self.rows[alike & (columns[name] == value)], 0)))
        yield start_of(option, cuts=1)

    def gpus(self, chosen: Rows) -> int:
        return int(self.search.sweeps[self.phase].space.gpus[chosen.rows[0]])

    def option(self, chosen: Rows) -> Option:
        """The fastest of them with a real placement. Its batch is 0 if that leaves none within the limits."""
        sweep = self.search.sweeps[self.phase]
        while not sweep.is_placed(row := chosen.rows[sweep.tok_s_per_gpu[chosen.rows].argmax()], Effort.QUICK):
            sweep.place([row], Effort.QUICK)
        option, cut = sweep.option(row), DECODE_CUT if sweep.space.system.role.decodes else PREFILL_CUT
        return capped(option, max(1, round(option.batch * cut**chosen.cuts)))


def start_of(option: Option, cuts: int = 0) -> Start:
    return option.phase, {name: int(option.value(name)) for name in SAMPLED} | {"cuts": cuts}


def capped(option: Option, batch: int) -> Option:
    if batch >= option.batch:
        return option
    estimates, _ = option.space.batcher.score(candidates_of([option]), batch, option.space.task.slo)
    return replace(option, batch=batch, tok_s_per_gpu=one(estimates.tok_s_per_gpu))


def starting_fleets(search: Search, budget: Budget) -> list[Fleet]:
    """The sweep's best fleet for each size of attention rank, which sets how long a long request takes. Best first."""
    fleets = (fleet for own in _by_rank_size(search) if (fleet := own.best_fleet(budget)))
    return sorted(fleets, key=lambda fleet: -fleet.tok_s)


def _by_rank_size(search: Search) -> Iterator[Search]:
    for sweep in search.sweeps.values():
        sizes = sweep.space.gpus / sweep.space.layouts.dp
        using = [own for own in search.arrangements if any(part.sweep is sweep for part in own.parts)]
        for size in np.unique(sizes):
            rule = Rule("", sweep.space, sizes == size)
            yield replace(search, arrangements=[replace(a, parts=tuple(map(rule.restrict, a.parts))) for a in using])
