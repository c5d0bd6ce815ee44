"""What the search is to find: the best fleet in a budget, or the cheapest for a demand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from optimizer.budget import Budget
from optimizer.fleet import Fleet, Preference, best_within, cheapest_for
from optimizer.option import Menu


@dataclass(frozen=True)
class Goal:
    budget: Budget  # under a demand, only its kinds of GPU count
    preference: Preference = Preference()  # noqa: RUF009
    demand: float | None = None  # requests per second

    by_family: ClassVar[bool] = False  # a layout that is slower than another of its size may still be the best

    @property
    def lost_nodes(self) -> int:
        """The number of failed nodes that its fleets are judged with."""
        return self.preference.lost_nodes

    def best_fleet(self, menus: Sequence[Menu]) -> Fleet | None:
        if self.demand is None:
            return best_within(menus, self.budget, self.preference)
        return cheapest_for(menus, self.budget, self.demand, self.preference)
