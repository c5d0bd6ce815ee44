"""Chooses the layout to measure next.

A benchmark can raise what the best fleet is counted on for in two ways. It may show that another fleet is better, and
it takes doubt away. The mean rise over its possible results is its knowledge gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from costmodel.deployment import Pool
from costmodel.specs import Workload
from optimizer.goal import Goal
from optimizer.search import Search
from studies.pools import PlannedPool
from studies.tune import sweep
from studies.tune.benchmark import LAYOUT, Benchmark, net_gain
from studies.tune.contest import Contest, layouts_of, measured_layouts
from studies.tune.doubts import Doubts
from studies.tune.record import measured_pool

# A benchmark's possible results, in standard deviations, and their weights: Gauss-Hermite quadrature.
RESULTS, WEIGHTS = np.polynomial.hermite_e.hermegauss(5)
SITE = ("gpus", "ep", "attention_tp", "pp", "cp", "microbatches")  # a layout like a measured one in these tells no more


@dataclass(frozen=True)
class LayoutPrior:
    search: Search
    goal: Goal  # for the plan's budget
    workload: Workload
    pools: Sequence[PlannedPool]  # of the plan
    known: Sequence[Benchmark]  # the finished ones, which the search's profile has learnt from
    most_gpus: float = math.inf

    @property
    def parameters(self) -> Sequence[str]:
        return sweep.PARAMETERS

    def choose(self, benchmarks: Sequence[Benchmark], left: int) -> Benchmark | None:
        """What other workers are measuring counts as known, and as what the model predicts.

        The last benchmarks are kept for the plan's own pools, so that it does not end as a guess.
        """
        search = self.search
        finished = {benchmark.number for benchmark in self.known}
        running = [benchmark for benchmark in benchmarks if benchmark.number not in finished]
        entered = layouts_of(search, [*map(dict, self.pools), *(benchmark.asked[0].columns for benchmark in running)])
        measured = measured_layouts(search, self.known)
        contest = Contest.of(search, self.goal, self.workload, measured, entered, self.most_gpus)

        doubts = contest.doubts
        planned = layouts_of(search, [dict(pool) for pool in self.pools])
        eligible = []
        owed = []
        for index, option in enumerate(doubts.options):
            if any(sweep.parameters_of(option) == benchmark.parameters for benchmark in running):
                doubts, _ = doubts.after(index)
            elif option.gpus <= self.most_gpus:
                is_planned = planned[option.phase][option.row]
                if not self._is_measured(doubts.responses[index].pool, LAYOUT if is_planned else SITE):
                    eligible.append(index)
                    if is_planned:
                        owed.append(index)
        eligible = _one_of_each_site(doubts, eligible, owed)
        leader = contest.winner(doubts.factors())
        now = contest.worth(leader, doubts.factors())

        def gain_of(index: int) -> float:
            """The mean rise from today's best fleet, with today's doubts, to the best fleet after each result."""
            later, pull = doubts.after(index)
            rises = []
            for result in RESULTS:
                factors = later.factors(pull * result)
                unchanged = contest.worth(leader, doubts.factors(pull * result))
                rises.append(contest.worth(contest.winner(factors), factors) - unchanged)
            rise = float(doubts.chances[index] * np.average(rises, weights=WEIGHTS))
            return rise / max(now, rise, 1e-9)

        def best_of(indices: Sequence[int]) -> Benchmark | None:
            gains = {index: gain_of(index) for index in indices}
            hours = {index: sweep.hours_of(doubts.responses[index], self.workload) for index in indices}
            nets = {i: net_gain(gains[i], self.goal.budget.total, doubts.options[i].gpus, hours[i]) for i in indices}
            if max(nets.values(), default=0.0) <= 0:
                return None
            i = max(nets, key=nets.__getitem__)
            return sweep.benchmark_of(doubts.options[i], doubts.responses[i], self.workload, self.goal.budget, gains[i])

        owed_phases = {doubts.options[index].phase for index in owed}
        if left <= len(owed_phases) and (planned_benchmark := best_of(owed)):
            return planned_benchmark
        return best_of(eligible)

    def _is_measured(self, pool: Pool, fields: Sequence[str]) -> bool:
        """Whether a run had the same `fields` and about this batch. The same runs again would repeat their errors."""
        measured = measured_pool(vars(pool.instance) | {"phase": pool.role.phase}, self.known, fields)
        return measured is not None and measured.covers_batch


def _one_of_each_site(doubts: Doubts, eligible: Sequence[int], planned: Sequence[int]) -> list[int]:
    """Layouts that differ only in such things as their number of drafts tell the same. The plan's own is the one to
    start, or else the fastest."""
    best_last = sorted(eligible, key=lambda i: (i in planned, doubts.options[i].capacity))
    by_site = {(doubts.options[i].phase, doubts.responses[i].site.layout.tobytes()): i for i in best_last}
    return sorted(by_site.values())
