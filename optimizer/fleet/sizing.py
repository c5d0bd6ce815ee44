"""The cheapest fleet that takes a demand."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from costmodel.limits import MAX_GPUS
from optimizer.budget import Budget, Supply
from optimizer.fleet import racks, sharing
from optimizer.fleet.choices import Choices, by_rising
from optimizer.fleet.filling import TIE, best_within
from optimizer.fleet.fleet import Fleet
from optimizer.fleet.preference import Preference
from optimizer.option import Menu, Option, undominated


class Offer(NamedTuple):
    cost: float  # the GPUs of its budget, or a day's GPU-hours
    fleet: Fleet


def cheapest_for(menus: Sequence[Menu], gpu_kinds: Budget, demand: float, preference: Preference) -> Fleet | None:
    """The cheapest fleet for the demand, in a budget of any size with the supplies of `gpu_kinds`."""

    def needed(option: Option) -> int:
        return max(math.ceil(TIE * demand / option.rate), option.fewest)

    def least_gpus(option: Option) -> float:
        return option.gpus * (needed(option) + preference.lost_nodes)

    def offers(options: tuple[Option, ...]) -> Iterator[Offer]:
        """A second instance in a pool that needs only one may be worth its GPUs."""
        least = 2 if preference.dependable and not preference.lost_nodes else 1
        for needs in itertools.product(*({need, max(need, least)} for need in map(needed, options))):
            if fleet := smallest_with(options, needs, gpu_kinds, preference.lost_nodes):
                yield Offer(fleet.budget.total, fleet)

    return preferred([list(map(undominated, menu)) for menu in menus], least_gpus, offers, demand, preference)


def preferred(
    menus: Sequence[Menu],
    least_cost: Callable[[Option], float],
    offers_of: Callable[[tuple[Option, ...]], Iterable[Offer]],
    demand: float,
    preference: Preference,
) -> Fleet | None:
    """The fleet with the lowest cost, where the preference's discount on throughput counts as a surcharge.

    It never pays for more than the smallest budget whose own plan takes the demand, so the two questions agree.
    """

    def plan_serves(budget: Budget) -> bool:
        plan = best_within(menus, budget, preference)
        return plan is not None and plan.rate(preference.lost_nodes) >= TIE * demand

    best, lowest_cost = None, math.inf
    budgets: dict[Budget, bool] = {}  # the cheaper offers' budgets, and whether each one's plan was asked for yet
    for cost, fleet in _contenders(menus, least_cost, offers_of, preference):
        surcharged = cost / preference.discount(fleet)
        if surcharged < TIE * lowest_cost:
            smaller = [budget for budget, asked in budgets.items() if not asked and budget.total < fleet.budget.total]
            if any(map(plan_serves, smaller)):
                break
            budgets |= dict.fromkeys(smaller, True)
            best, lowest_cost = fleet, surcharged
        budgets.setdefault(fleet.budget, False)
    return best


def _contenders(
    menus: Sequence[Menu],
    least_cost: Callable[[Option], float],
    offers_of: Callable[[tuple[Option, ...]], Iterable[Offer]],
    preference: Preference,
) -> list[Offer]:
    """The offers that could be the best, cheapest first. Of equal ones, that with the most to spare comes first."""

    def cheapest_of_each_size(options: Sequence[Option]) -> list[Option]:
        dearest_first = sorted(options, key=lambda option: (-least_cost(option), option.rate))
        return list({option.gpus: option for option in dearest_first}.values())

    tables = [Choices([cheapest_of_each_size(options) for options in menu]) for menu in menus]
    offers = []
    to_beat = math.inf
    for bound, options in by_rising([(table.each(least_cost).sum(axis=1), table) for table in tables]):
        if TIE * bound > to_beat:
            break
        for offer in offers_of(options):
            offers.append(offer)
            to_beat = min(to_beat, offer.cost / preference.discount(offer.fleet))
    return sorted(offers, key=lambda offer: (offer.cost, offer.fleet.gpus, -offer.fleet.rate()))


def smallest_with(
    options: tuple[Option, ...], needs: Sequence[int], gpu_kinds: Budget, lost_nodes: int
) -> Fleet | None:
    """The fleet on the fewest GPUs that keeps so many instances of each option after the loss of any such nodes."""
    counts: dict[Option, int] = {}
    sizes = []
    for supply in gpu_kinds.supplies:
        supply_needs = {
            option: need for option, need in zip(options, needs, strict=True) if option.phase in supply.phases
        }
        found = _smallest_supply(supply, supply_needs, lost_nodes)
        if not found:
            return None
        gpus, supply_counts = found
        sizes.append(gpus)
        counts |= zip(supply_needs, supply_counts, strict=True)
    return Fleet(options, tuple(counts[option] for option in options), gpu_kinds.resized(*sizes))


def _smallest_supply(supply: Supply, needs: dict[Option, int], lost_nodes: int) -> tuple[int, list[int]] | None:
    """The fewest GPUs that meet the needs, and the instance counts.

    Racks may need spare GPUs, and so do instances that must not share a node.
    """
    least = sum(option.gpus * _up_to_pins(option, need + lost_nodes) for option, need in needs.items())
    sizes = range(least, min(2 * least + (lost_nodes + 2) * supply.domain_gpus, MAX_GPUS) + 1)

    def counts_in(gpus: int) -> list[int] | None:
        return _counts_in(supply._replace(gpus=gpus), needs, lost_nodes)

    first = 0 if counts_in(least) else bisect_left(sizes, True, key=lambda gpus: counts_in(gpus) is not None)
    counts = counts_in(sizes[first]) if first < len(sizes) else None
    return (sizes[first], counts) if counts else None


def _counts_in(supply: Supply, needs: dict[Option, int], lost_nodes: int) -> list[int] | None:
    counts = [_up_to_pins(option, need + lost_nodes) for option, need in needs.items()]
    sizes = [option.gpus for option in needs]
    while racks.fit(supply, pools := tuple(zip(sizes, counts, strict=True))):
        left = sharing.survivors(supply, pools, lost_nodes) if lost_nodes else counts
        short = [max(need - alive, 0) for need, alive in zip(needs.values(), left, strict=True)]
        if not any(short):
            return counts
        counts = [_up_to_pins(option, n + more) for option, n, more in zip(needs, counts, short, strict=True)]
    return None


def _up_to_pins(option: Option, count: int) -> int:
    """The count rounded up to a pinned number of instances, or to more than any budget holds."""
    pinned = option.pinned_counts
    return next((allowed for allowed in pinned if allowed >= count), MAX_GPUS + 1) if pinned else count
