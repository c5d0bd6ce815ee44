"""The few layouts that a tuned plan could use, and the fleet of them that can be counted on for the most."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from costmodel.arrays import Flags
from costmodel.calibration.error import layout_of
from costmodel.calibration.failures import chance_of_running
from costmodel.delivery import predict
from costmodel.roles import Phase
from costmodel.specs import Workload
from optimizer.fleet import Fleet
from optimizer.goal import Goal
from optimizer.option import Menu, Option
from optimizer.placer import Effort
from optimizer.search import Search
from studies.tune.benchmark import Benchmark
from studies.tune.doubts import Doubts, Factors, Key, scaled, scaled_fleet
from studies.tune.sweep import same_layout

CONTENDERS = 4  # of each phase and kind: any layout, one that a benchmark can hold, and one like a measured one
Allowed = Mapping[Phase, Flags]  # [layout] for each phase


def layouts_of(search: Search, rows: Sequence[Mapping[str, object]]) -> dict[Phase, Flags]:
    """Flags the layouts that some rows were run on, or that some pools have."""
    flags = {phase: np.zeros(len(sweep.rows), bool) for phase, sweep in search.sweeps.items()}
    for columns, (phase, sweep) in itertools.product(rows, search.sweeps.items()):
        flags[phase] |= same_layout(sweep.space, columns)
    return flags


def measured_layouts(search: Search, benchmarks: Sequence[Benchmark]) -> dict[Phase, Flags]:
    return layouts_of(search, [run.columns for benchmark in benchmarks for run in benchmark.supporting])


@dataclass(frozen=True)
class Contest:
    goal: Goal  # for a budget
    menus: Sequence[Menu]
    doubts: Doubts

    @classmethod
    def of(
        cls, search: Search, goal: Goal, workload: Workload, measured: Allowed, also: Allowed, most_gpus: float
    ) -> Self:
        """A contest of the measured layouts, those in `also`, and those that may beat them. All get real placements."""
        entrants = {phase: measured[phase] | also[phase] for phase in search.sweeps}
        for phase, row in _contenders(search, goal, measured, most_gpus):
            entrants[phase][row] = True
        for phase, sweep in search.sweeps.items():
            sweep.place(np.flatnonzero(entrants[phase]).tolist(), Effort.QUICK)
        all_menus = ([part.options(part.rows) for part in way.parts] for way in search.within(entrants).arrangements)
        menus = [
            judged for menu in _usable(list(all_menus)) for judged in search.judge.menus(menu, True, hopeful=False)
        ]

        slowest_first = sorted(
            (o for menu in menus for options in menu for o in options), key=lambda option: option.capacity
        )
        fastest_variants = {(option.phase, option.row): option for option in slowest_first}
        options = [option for _, option in sorted(fastest_variants.items())]
        return cls(goal, menus, Doubts.of(options, workload, measured))

    def winner(self, factors: Factors) -> Fleet | None:
        """The best fleet under these factors. Its options keep their predicted rates."""
        originals = {scaled(option, factors): option for menu in self.menus for options in menu for option in options}
        menus = [[[scaled(option, factors) for option in options] for options in menu] for menu in self.menus]
        fleet = self.goal.best_fleet(_usable(menus))
        if fleet is None:
            return None
        return fleet._replace(options=tuple(originals[option] for option in fleet.options))

    def worth(self, fleet: Fleet | None, factors: Factors) -> float:
        return self.goal.preference.score(scaled_fleet(fleet, factors)) if fleet else 0.0


def supported(search: Search, goal: Goal, benchmarks: Sequence[Benchmark]) -> Search:
    """The search, kept to the layouts that can be counted on for the most.

    Before any benchmark, those are the model's best.
    """
    if not any(benchmark.trusted or benchmark.status == "failed" for benchmark in benchmarks):
        return search
    unrestricted = search.best(goal)
    if not unrestricted:
        return search
    workload = predict(unrestricted.fleet.deployment, search.task.traffic).workload
    measured = measured_layouts(search, benchmarks)
    in_budget = Goal(unrestricted.fleet.budget, goal.preference)
    contest = Contest.of(search, in_budget, workload, measured, _layouts_in(search, unrestricted.fleet), math.inf)
    winner = contest.winner(contest.doubts.factors())

    def counted_on(narrowed: Search) -> float:
        """The cautious rate of a search's best fleet, per GPU so that the fleets for a demand compare too.

        The contest goes by beliefs, so the search's judge has the last word.
        """
        if not (verdict := narrowed.best(goal)):
            return 0.0
        fleet = verdict.fleet
        cautious = scaled_fleet(fleet, Doubts.of(fleet.options, workload, measured).factors())
        return verdict.rate * cautious.rate() / fleet.rate() * goal.preference.discount(fleet) / fleet.budget.total

    fleets = [winner, unrestricted.fleet] if winner else [unrestricted.fleet]
    all_measured = search.within(measured)
    return max([all_measured, *(search.within(_layouts_in(search, fleet)) for fleet in fleets)], key=counted_on)


def _layouts_in(search: Search, fleet: Fleet) -> dict[Phase, Flags]:
    flags = {phase: np.zeros(len(sweep.rows), bool) for phase, sweep in search.sweeps.items()}
    for option in fleet.options:
        flags[option.phase][option.row] = True
    return flags


def _contenders(search: Search, goal: Goal, measured: Allowed, most_gpus: float) -> Iterator[Key]:
    """The layouts of the best fleet, then of the best without its layout in one phase, and so on."""
    spaces = {phase: sweep.space for phase, sweep in search.sweeps.items()}
    chances = {phase: chance_of_running(space.system, space.layouts) for phase, space in spaces.items()}

    def discounted(option: Option) -> Option:
        return option._replace(capacity=option.capacity * chances[option.phase][option.row])

    all_menus = search.menus(by_family=True, min_effort=Effort.BOUND, hopeful=False)
    for phase, space in spaces.items():
        menus = [[list(map(discounted, options)) for options in menu] for menu in all_menus if _has(menu, phase)]
        sites = layout_of(space.layouts)
        at_measured_site = (sites[:, None] == sites[measured[phase]]).all(axis=-1).any(axis=-1)
        is_new = np.ones(len(sites), bool)
        for kind in (is_new.copy(), space.gpus <= most_gpus, at_measured_site):
            for _ in range(CONTENDERS):
                allowed = kind & is_new
                left = [
                    [[o for o in options if o.phase != phase or allowed[o.row]] for options in menu] for menu in menus
                ]
                if not (fleet := goal.best_fleet(_usable(left))):
                    break
                is_new[[option.row for option in fleet.options if option.phase == phase]] = False
                yield from ((option.phase, option.row) for option in fleet.options)


def _has(menu: Menu, phase: Phase) -> bool:
    return any(option.phase == phase for options in menu for option in options)


def _usable(menus: Sequence[Menu]) -> list[Menu]:
    """The menus without the options that serve nothing, and without those menus that then lack a phase."""
    serving = ([[option for option in options if option.rate > 0] for options in menu] for menu in menus)
    return [menu for menu in serving if all(menu)]
