"""The best fleet in a budget.

A bound is computed for every choice of options at once. They are then counted exactly, best bound first, until no bound
is left that could win.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from costmodel.arrays import Floats
from optimizer.budget import Budget, Supply
from optimizer.fleet import racks
from optimizer.fleet.choices import Choices, by_rising
from optimizer.fleet.fleet import Fleet
from optimizer.fleet.preference import NODE_LOSS_WEIGHT, Preference
from optimizer.option import Menu, Option, undominated

TIE = 1 - 1e-9  # scores this near are equal but for rounding
NEAR_BALANCE = 2  # instances to either side of the count at which two pools are equally fast


def best_within(menus: Iterable[Menu], budget: Budget, preference: Preference) -> Fleet | None:
    """The fleet with the best score.

    Ties go to the most hits, then the fewest GPUs, the smallest node loss and the fewest redundant experts.
    """
    tables = [Choices([_affordable(options, budget) for options in menu]) for menu in menus]
    best_score, tied = 0.0, []
    for negated_bound, options in by_rising([(-_bound(table, budget, preference), table) for table in tables]):
        if -negated_bound <= TIE * best_score:
            break
        for fleet in _filled(options, budget, preference.lost_nodes):
            score = preference.score(fleet)
            if TIE * score > best_score:
                best_score, tied = score, [fleet]
            elif score > TIE * best_score:
                tied.append(fleet)
    return min((_trimmed(fleet, preference) for fleet in tied), key=_tie_breakers, default=None)


def _affordable(options: Sequence[Option], budget: Budget) -> list[Option]:
    gpus = budget.of(options[0].phase).gpus if options else 0
    return undominated([option for option in options if option.gpus * option.fewest <= gpus])


def _tie_breakers(fleet: Fleet) -> tuple[float, ...]:
    redundant = sum(option.value("redundant_experts") for option in fleet.options)
    return -(fleet.options[0].hit or 0.0), fleet.gpus, fleet.node_loss(), redundant


def _bound(choices: Choices, budget: Budget, preference: Preference) -> Floats:
    most = choices.each(lambda option: _most_instances(option, budget))
    rate = _most_rate(choices, budget, most, preference.lost_nodes)
    if not preference.dependable:
        return rate
    # A lost node takes at least one instance of either pool, which is the smallest share where there are the most.
    if preference.lost_nodes or (choices.rate != choices.capacity).any():
        return rate * (1 - NODE_LOSS_WEIGHT / np.maximum(most.max(axis=1), 1))
    return (1 - NODE_LOSS_WEIGHT) * rate + NODE_LOSS_WEIGHT * _most_rate(choices, budget, most, 1)


def _most_rate(choices: Choices, budget: Budget, most: Floats, lost: int) -> Floats:
    """A bound on the rate, as if a lost node took one instance of each pool, and pools could share racks in any way."""
    rate = choices.rate
    apart = (np.maximum(most - lost, 0) * rate).min(axis=1)
    if rate.shape[1] == 1 or len(budget.supplies) > 1:
        return apart
    gpus = np.maximum(budget.total - lost * choices.gpus.sum(axis=1, keepdims=True), 0)
    balanced = np.floor(gpus / (choices.gpus / rate).sum(axis=1, keepdims=True) / rate)
    counts = np.stack([balanced, balanced + 1])  # [rounding, choice, pool]; the other pool takes the GPUs that are left
    others = (gpus - counts * choices.gpus) // choices.gpus[:, ::-1]
    return np.minimum(apart, np.minimum(counts * rate, others * rate[:, ::-1]).max(axis=(0, 2)))


def _filled(options: tuple[Option, ...], budget: Budget, lost_nodes: int) -> Iterator[Fleet]:
    """The counts that could be the best. In each, one pool takes all the room that the other leaves."""
    fullest = Fleet(options, tuple(_most_instances(option, budget) for option in options), budget)
    if len(options) == 1 or len(budget.supplies) > 1:
        yield fullest
        return
    large, small = sorted(range(2), key=lambda pool: -options[pool].gpus)
    counts = options[large].pinned_counts or range(1, fullest.counts[large] + 1)

    def with_large(count: int) -> Fleet:
        room = _most_that_fit(budget.supplies[0], options[small].gpus, (options[large].gpus, count))
        return fullest.with_count(large, count).with_count(small, _within_pins(options[small], room))

    def outruns_the_other(count: int) -> bool:
        fleet = with_large(count)
        if not fleet.counts[small]:
            return True
        rates = fleet.pool_rates(lost_nodes)
        return rates[large] >= rates[small]

    balance = bisect_left(counts, True, key=outruns_the_other)
    fleets = map(with_large, counts[max(balance - NEAR_BALANCE, 0) : balance + NEAR_BALANCE])
    yield from (fleet for fleet in fleets if fleet.counts[small])


def _most_instances(option: Option, budget: Budget) -> int:
    return _within_pins(option, _most_that_fit(budget.of(option.phase), option.gpus))


@lru_cache(2**16)
def _most_that_fit(supply: Supply, gpus: int, *other_pools: tuple[int, int]) -> int:
    """How many instances of this size fit beside other pools, each given as its instance size and count."""
    counts = range(1, (supply.gpus - sum(size * count for size, count in other_pools)) // gpus + 1)
    if counts and racks.fit(supply, ((gpus, counts[-1]), *other_pools)):
        return counts[-1]
    return bisect_left(counts, True, key=lambda count: not racks.fit(supply, ((gpus, count), *other_pools)))


def _within_pins(option: Option, count: int) -> int:
    """The count rounded down to a pinned number of instances, or to 0."""
    pinned = option.pinned_counts
    return [0, *pinned][bisect_right(pinned, count)] if pinned else count


def _trimmed(fleet: Fleet, preference: Preference) -> Fleet:
    """The fleet without the instances that add nothing to its score."""
    least_score = TIE * preference.score(fleet)

    def fewest(fleet: Fleet, pool: int) -> int:
        most = fleet.counts[pool]
        fewer = [count for count in fleet.options[pool].pinned_counts if count < most]
        counts = fewer if fleet.options[pool].pinned_counts else range(1, most)
        enough = bisect_left(counts, True, key=lambda n: preference.score(fleet.with_count(pool, n)) >= least_score)
        return counts[enough] if enough < len(counts) else most

    for pool in range(len(fleet.options)):
        fleet = fleet.with_count(pool, fewest(fleet, pool))
    return fleet
