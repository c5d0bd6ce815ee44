"""The search's goal for a whole day: the layouts with the fewest GPU-hours.

Batch caps are those of the busiest window, and the search judges its proposals there.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Floats
from optimizer.fleet import Fleet
from optimizer.fleet.sizing import Offer, preferred, smallest_with
from optimizer.goal import Goal
from optimizer.option import Menu, Option
from studies.day.capacity import capacities
from studies.day.counts import Changes
from studies.day.curve import Day
from studies.day.timetable import Timetable


class Totals(NamedTuple):
    """What the search keeps of a timetable. Those of all layouts would take gigabytes for a month of minutes."""

    cost: float
    most_needed: int


@dataclass(frozen=True, kw_only=True)
class DayGoal(Goal):
    day: Day
    changes: Changes
    _capacities: dict[Option, Floats] = field(default_factory=dict)  # by option at load 1: [workload]
    _totals: dict[Option, Totals] = field(default_factory=dict)

    by_family = True  # another window's lengths may rule out the fastest

    @property
    def lost_nodes(self) -> int:
        """Its proposals have no spare instances; those are added to each window's."""
        return 0

    def best_fleet(self, menus: Sequence[Menu]) -> Fleet | None:
        """The busiest window's instances, of the cheapest layouts."""
        menus = [[self._serving_all_day(options) for options in menu] for menu in menus]
        peak = preferred(menus, self._least_cost, self._offers, self.demand or 0.0, self.preference)
        if not peak:
            return None
        return peak._replace(counts=tuple(int(self.timetable(o).needed[self.day.busiest]) for o in peak.options))

    def timetable(self, option: Option) -> Timetable:
        """The option's timetable at its load in every window, and without spare instances."""
        capacity = self._capacities[option._replace(load=1.0)][self.day.workload_of]
        return Timetable(option, self.day, capacity, np.full(len(capacity), option.load), self.changes)

    def peak_fleet(self, timetables: Sequence[Timetable]) -> Fleet | None:
        """Each pool at its largest, with the spare instances that the nodes to be survived can take."""
        needs = [int(timetable.needed.max()) for timetable in timetables]
        return smallest_with(tuple(t.option for t in timetables), needs, self.budget, self.preference.lost_nodes)

    def with_spares(self, timetables: Sequence[Timetable], peak: Fleet) -> list[Timetable]:
        """No node holds more of a pool than at the peak, so the peak's spare instances are enough all day."""
        pools = zip(timetables, peak.counts, strict=True)
        return [replace(timetable, spare=count - int(timetable.needed.max())) for timetable, count in pools]

    def _serving_all_day(self, options: Sequence[Option]) -> list[Option]:
        plain = [option._replace(load=1.0) for option in options]
        if new := [option for option in plain if option not in self._capacities]:
            self._capacities.update(zip(new, capacities(new, self.day), strict=True))
        return [option for option, key in zip(options, plain, strict=True) if self._capacities[key].all()]

    def _totals_of(self, option: Option) -> Totals:
        if option not in self._totals:
            timetable = self.timetable(option)
            self._totals[option] = Totals(timetable.cost, int(timetable.needed.max()))
        return self._totals[option]

    def _least_cost(self, option: Option) -> float:
        return self._totals_of(option).cost + self.preference.lost_nodes * option.gpus * self.day.hours

    def _offers(self, options: tuple[Option, ...]) -> Iterator[Offer]:
        costs, needs = zip(*map(self._totals_of, options), strict=True)
        if peak := smallest_with(options, needs, self.budget, self.preference.lost_nodes):
            spare_gpus = peak.gpus - sum(option.gpus * need for option, need in zip(options, needs, strict=True))
            yield Offer(sum(costs) + spare_gpus * self.day.hours, peak)
