"""The objective behind `--prefer dependable`: throughput, less a few percent for each thing that worries an operator.

The weights are judgements, not measurements. docs/planning.md lists them.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from costmodel.arrays import Floats, Ints, Values
from optimizer.fleet import Fleet, breaks_no_rule, fluid_tok_s, in_racks
from optimizer.fleet.uniform import UniformFleets
from optimizer.objective import Objective
from optimizer.option import Menu, Option
from optimizer.sweep import Sweep
from optimizer.task import Budget

NODE_LOSS = 0.2  # of the throughput that one lost node takes
EXTRA_LAYOUT = 0.05  # for each layout of a phase after its first
UNMEASURED = 0.02  # for each phase with a kind of layout that has not been measured
MOST_GIVEN_UP = 0.1  # of the most output, unless one node would stop all of that


def weighted(tok_s: Values, without_a_node: Values, extra_layouts: Values, unmeasured_phases: Values) -> Values:
    kept = tok_s - NODE_LOSS * (tok_s - without_a_node)
    return kept * (1 - EXTRA_LAYOUT) ** extra_layouts * (1 - UNMEASURED) ** unmeasured_phases


def _routed_share(fleet: Fleet) -> float:
    return fleet.tok_s_in_equal_shares / fleet.tok_s


class Dependable(Objective):
    """The best by these weights of the peak fleet, and the fleets with one layout for each phase.

    A fleet of unequal instances counts for what the exported router gets out of it.
    """

    def options(self, sweep: Sweep, rows: Ints, batch: Floats, tok_s_per_gpu: Floats) -> list[Option]:
        """The fastest of each size, and the fastest measured one."""
        fastest = super().options(sweep, rows, batch, tok_s_per_gpu)
        measured = super().options(sweep, rows, batch, tok_s_per_gpu * sweep.space.measured[rows])
        return list(dict.fromkeys([*fastest, *measured]))

    def best_fleet(self, menus: Iterable[Menu], budget: Budget, final: bool = False) -> Fleet | None:
        menus = sorted(menus, key=lambda menu: -fluid_tok_s(menu, budget, self.survive))
        if not (peak := super().best_fleet(menus, budget)):
            return None
        best, least_tok_s = peak, (1 - MOST_GIVEN_UP) * peak.surviving_tok_s if peak.tok_s_without(1) else 0.0
        for floor in dict.fromkeys((least_tok_s, least_tok_s * _routed_share(peak))):
            for menu in menus if best is peak else ():
                if fluid_tok_s(menu, budget, self.survive) >= max(self.score(best), floor):
                    best = self._best_of(UniformFleets(menu, budget, self.survive), best, floor)
        best = replace(best, bound_tok_s=self.score(best))
        return in_racks(best) if final else best

    def score(self, fleet: Fleet) -> float:
        """With `survive`, the weights apply to what is left, and to the loss of one node more."""
        extra_layouts = len(fleet.counts) - len(fleet.phase_tok_s)
        unmeasured = {option.phase for option in fleet.options if not option.measured}
        left = fleet.tok_s_without(self.survive), fleet.tok_s_without(self.survive + 1)
        return _routed_share(fleet) * float(weighted(*left, extra_layouts, len(unmeasured)))

    def _best_of(self, fleets: UniformFleets, rival: Fleet, least_tok_s: float) -> Fleet:
        left = fleets.tok_s_without(self.survive), fleets.tok_s_without(self.survive + 1)
        bounds = (left[0] >= least_tok_s) * weighted(*left, 0, (1 - fleets.column("measured")).sum(axis=1))
        best, best_score = rival, self.score(rival)
        for index in np.lexsort((fleets.gpus, -bounds)):
            if bounds[index] <= best_score:
                break
            fleet = fleets.fleet(index)
            if fleet and fleet.surviving_tok_s >= least_tok_s and (score := self.score(fleet)) > best_score:
                best, best_score = fleet, score
        return best if best is rival else self._without_useless_instances(best)

    def _without_useless_instances(self, fleet: Fleet) -> Fleet:
        for option in fleet.options:
            fleet = self._with_fewest(fleet, option)
        return fleet

    def _with_fewest(self, fleet: Fleet, option: Option) -> Fleet:
        score = self.score(fleet)

        def with_only(count: int) -> Fleet:
            return replace(fleet, counts={**fleet.counts, option: count})

        def is_enough(count: int) -> bool:
            return breaks_no_rule(fewer := with_only(count)) and self.score(fewer) >= score

        return with_only(bisect_left(range(fleet.counts[option]), True, lo=1, key=is_enough))
