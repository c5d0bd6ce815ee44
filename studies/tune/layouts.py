"""Chooses the layout to measure next, and the layouts that a plan may rest on.

Both follow from one rule: a fleet is worth what it delivers if each of its layouts is half a standard deviation slower
than predicted, times their chances of running at all. A benchmark can raise that in two ways. It may show that another
fleet is better, and it takes doubt away. The mean rise over its possible results is its knowledge gradient.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Flags, Floats
from costmodel.calibration.error import Sites
from costmodel.calibration.failures import chance_of_running
from costmodel.delivery import predict
from costmodel.deployment import Deployment, Pool
from costmodel.roles import Phase
from costmodel.specs import Workload
from optimizer.fleet import Fleet
from optimizer.goal import Goal
from optimizer.option import Menu, Option, instances_of
from optimizer.placer import Effort
from optimizer.search import Search
from studies.outlook import Promised, Response, outlooks
from studies.tune import sweep
from studies.tune.benchmark import Benchmark, net_gain

RISK = 0.5  # standard deviations. A judgement.
NEVER_STARTED = 0.98  # the chance that a layout runs, where nothing has failed. Assumed.
CONTENDERS = 8  # of each phase, beside those that were measured
# A benchmark's possible results, in standard deviations, and their weights: Gauss-Hermite quadrature.
RESULTS, WEIGHTS = np.polynomial.hermite_e.hermegauss(5)
Key = tuple[Phase, int]  # a layout, by its row in its space


def measured_layouts(search: Search, benchmarks: Sequence[Benchmark]) -> dict[Phase, Flags]:
    """[layout] for each phase."""
    runs = [run for benchmark in benchmarks for run in benchmark.supporting]
    flags = {phase: np.zeros(len(own.rows), bool) for phase, own in search.sweeps.items()}
    for run, (phase, own) in itertools.product(runs, search.sweeps.items()):
        flags[phase] |= sweep.same_layout(own.space, run.columns)
    return flags


class Doubts(NamedTuple):
    """Of some layouts of one phase. Arrays are [layout]."""

    options: Sequence[Option]
    responses: Sequence[Response]
    covariance: Floats  # of their errors
    chances: Floats  # of running

    @classmethod
    def of(cls, options: Sequence[Option], workload: Workload, measured: Flags) -> "Doubts":
        system, c = options[0].space.system, instances_of(options)
        alone = (Deployment((Pool(system, c.single(i), 1),)) for i in range(len(options)))
        cases = [Promised(own, workload, option.slo) for own, option in zip(alone, options, strict=True)]
        responses = [outlook.responses[0] for outlook in outlooks(cases)]
        sites = Sites._make(map(np.concatenate, zip(*(response.site for response in responses), strict=True)))
        has_run = measured[[option.row for option in options]]
        chances = np.where(has_run, 1.0, NEVER_STARTED * chance_of_running(system, c))
        return cls(options, responses, system.posterior.covariance(sites), chances)

    def factors(self, shifts: Floats | float = 0.0) -> dict[Key, float]:
        """On each layout's predicted rate, if its mean error has moved by `shifts`."""
        errors = shifts + RISK * np.sqrt(np.diagonal(self.covariance).clip(0))
        return {
            (option.phase, option.row): chance * float(response.share(error))
            for option, response, error, chance in zip(self.options, self.responses, errors, self.chances, strict=True)
        }

    def after(self, index: int) -> tuple["Doubts", Floats]:
        """Once that layout has run; and how far a result of one standard deviation moves each layout's mean error."""
        noise = self.options[0].space.system.profile.error_sizes.row ** 2 / sweep.RUNS + 1e-6
        pull = self.covariance[index] / math.sqrt(self.covariance[index, index] + noise)
        chances = np.where(np.arange(len(pull)) == index, 1.0, self.chances)
        return self._replace(covariance=self.covariance - np.outer(pull, pull), chances=chances), pull


def supported(search: Search, goal: Goal, benchmarks: Sequence[Benchmark]) -> Search:
    """Kept to the measured layouts, but for the phases in which another is better by more than its doubt."""
    measured = measured_layouts(search, benchmarks)
    phases = [phase for phase, flags in measured.items() if flags.any()]
    if not (phases or any(system.profile.failed for system in search.task.systems.values())):
        return search
    likely = {phase: _likely_to_run(search, phase) | flags for phase, flags in measured.items()}
    subsets = (own for size in range(len(phases), -1, -1) for own in itertools.combinations(phases, size))
    narrowed = [search.within(likely | {phase: measured[phase] for phase in subset}) for subset in subsets]

    def worth(own: Search) -> float:
        if not (verdict := own.best(goal)):
            return 0.0
        fleet = verdict.fleet
        workload = predict(fleet.deployment, search.task.traffic).workload
        doubts = [Doubts.of([option], workload, measured[option.phase]) for option in fleet.options]
        cautious = fleet._replace(options=tuple(_scaled(own.options[0], own.factors()) for own in doubts))
        per_gpu = verdict.rate / fleet.budget.total * goal.preference.discount(fleet)
        return per_gpu * cautious.rate() / fleet.rate()

    worths = [worth(own) for own in narrowed]
    return narrowed[int(np.argmax(worths))] if max(worths) else search


def _likely_to_run(search: Search, phase: Phase) -> Flags:
    """Those that are more likely to than not; or all, if none is."""
    space = search.sweeps[phase].space
    likely = chance_of_running(space.system, space.layouts) > 0.5
    return likely if (likely & (search.sweeps[phase].rate > 0)).any() else np.ones(len(likely), bool)


def _scaled(option: Option, factors: Mapping[Key, float]) -> Option:
    return option._replace(capacity=option.capacity * factors[option.phase, option.row])


@dataclass(frozen=True)
class LayoutPrior:
    search: Search
    goal: Goal  # with the plan's budget, and no demand
    workload: Workload
    known: Sequence[Benchmark]  # the finished ones, which the search's profile has learnt from
    planned: Sequence[Key]
    most_gpus: float = math.inf

    @property
    def parameters(self) -> Sequence[str]:
        return sweep.PARAMETERS

    def choose(self, benchmarks: Sequence[Benchmark]) -> Benchmark | None:
        """What other workers are measuring counts as known, and as what the model predicts."""
        measured = measured_layouts(self.search, self.known)
        finished = {benchmark.number for benchmark in self.known}
        running = [benchmark for benchmark in benchmarks if benchmark.number not in finished]
        menus = self._menus(measured, running)
        doubts = {phase: Doubts.of(own, self.workload, measured[phase]) for phase, own in _layouts(menus).items()}
        taken = [benchmark.parameters for benchmark in running]
        for phase, index, option in _each(doubts):
            if sweep.parameters_of(option) in taken:
                doubts[phase], _ = doubts[phase].after(index)

        factors = {key: factor for own in doubts.values() for key, factor in own.factors().items()}
        now = self._worth(menus, factors)
        best, most = None, 0.0
        for phase, index, option in _each(doubts):
            if option.gpus > self.most_gpus or sweep.parameters_of(option) in taken:
                continue
            later, pull = doubts[phase].after(index)
            worths = [self._worth(menus, factors | later.factors(pull * result)) for result in RESULTS]
            rise = doubts[phase].chances[index] * (float(np.average(worths, weights=WEIGHTS)) - now)
            gain, response = rise / max(now, rise, 1e-9), doubts[phase].responses[index]
            net = net_gain(gain, self.goal.budget.total, option.gpus, sweep.hours_of(response, self.workload))
            if net > most:
                best, most = (option, response, gain), net
        if best is None:
            return None
        option, response, gain = best
        return sweep.benchmark_of(option, response, self.workload, self.goal.budget, gain)

    def _worth(self, menus: Sequence[Menu], factors: Mapping[Key, float]) -> float:
        scaled = [[[_scaled(option, factors) for option in options] for options in menu] for menu in menus]
        fleet = self._best_fleet(scaled)
        return self.goal.preference.score(fleet) if fleet else 0.0

    def _best_fleet(self, menus: Sequence[Menu]) -> Fleet | None:
        usable = [[[option for option in options if option.rate > 0] for options in menu] for menu in menus]
        return self.goal.best_fleet([menu for menu in usable if all(menu)])

    def _menus(self, measured: Mapping[Phase, Flags], running: Sequence[Benchmark]) -> list[Menu]:
        """Of the layouts that are in the plan, were measured or may beat those; with real placements."""
        search = self.search
        rows = {phase: set(np.flatnonzero(flags).tolist()) for phase, flags in measured.items()}
        for phase, row in (*self.planned, *self._contenders(measured)):
            rows[phase].add(row)
        for benchmark, (phase, own) in itertools.product(running, search.sweeps.items()):
            rows[phase] |= set(np.flatnonzero(sweep.same_layout(own.space, benchmark.asked[0].columns)).tolist())
        for phase, own in search.sweeps.items():
            own.place(rows[phase], Effort.QUICK)
        menus = (
            [part.options(np.intersect1d(part.rows, list(rows[part.space.phase])).astype(int)) for part in way.parts]
            for way in search.arrangements
        )
        usable = ([[option for option in options if option.batch] for options in menu] for menu in menus)
        return [own for menu in usable if all(menu) for own in search.judge.menus(menu, True, hopeful=False)]

    def _contenders(self, measured: Mapping[Phase, Flags]) -> Iterator[Key]:
        """For each phase, the layouts of the best fleets; and then the best of those that a benchmark can hold."""
        search = self.search
        chances = {
            phase: np.maximum(chance_of_running(own.space.system, own.space.layouts), measured[phase])
            for phase, own in search.sweeps.items()
        }
        menus = [
            [[o._replace(capacity=o.capacity * chances[o.phase][o.row]) for o in options] for options in menu]
            for menu in search.menus(by_family=True, min_effort=Effort.BOUND, hopeful=False)
        ]
        for phase in search.sweeps:
            found: set[int] = set()
            own = [menu for menu in menus if all(menu) and any(options[0].phase == phase for options in menu)]
            for most_gpus in [math.inf] * (CONTENDERS // 2) + [self.most_gpus] * (CONTENDERS // 2):
                left = [[_without(options, phase, found, most_gpus) for options in menu] for menu in own]
                if fleet := self._best_fleet(left):
                    found |= {option.row for option in fleet.options if option.phase == phase}
                    yield from ((option.phase, option.row) for option in fleet.options)


def _without(options: Sequence[Option], phase: Phase, rows: set[int], most_gpus: float) -> list[Option]:
    return [o for o in options if o.phase != phase or (o.row not in rows and o.gpus <= most_gpus)]


def _layouts(menus: Sequence[Menu]) -> dict[Phase, list[Option]]:
    """One option of each layout: its fastest."""
    options = sorted((option for menu in menus for own in menu for option in own), key=lambda option: option.capacity)
    distinct = {(option.phase, option.row): option for option in options}
    phases = dict.fromkeys(phase for phase, _ in sorted(distinct))
    return {phase: [option for key, option in sorted(distinct.items()) if key[0] == phase] for phase in phases}


def _each(doubts: Mapping[Phase, Doubts]) -> list[tuple[Phase, int, Option]]:
    return [(phase, index, option) for phase, own in doubts.items() for index, option in enumerate(own.options)]
