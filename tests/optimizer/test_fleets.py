"""Instance counts and rack packing, against brute force."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from constraints import Slo
from optimizer.budget import Budget, Supply
from optimizer.fleet import Preference, best_within, cheapest_for, racks
from optimizer.option import Option

PHASES = ("prefill", "decode")
PEAK, DEPENDABLE = Preference(), Preference(dependable=True)


class MadeUpSpace:
    """With one layout of each size, whose row is its GPUs."""

    size = family = np.arange(200)
    layouts = SimpleNamespace(column=lambda name: np.zeros(200))

    def __init__(self, phase):
        self.phase = phase
        self.pins = {}


def menu_of(prefill, decode):
    """From the capacity per GPU of each size."""
    return [
        [Option(space, gpus, gpus, 1.0, Slo(), 1, gpus * rate) for gpus, rate in sorted(rates.items())]
        for space, rates in zip(map(MadeUpSpace, PHASES), (prefill, decode), strict=True)
    ]


def budget_of(gpus, node=8, domain=None):
    return Budget((Supply("made up", node, domain or node, gpus, PHASES),))


def apart(prefill, decode):
    return Budget((Supply("a", 8, 8, decode, ("decode",)), Supply("b", 8, 8, prefill, ("prefill",))))


def sizes(fleet):
    return [(option.gpus, count) for option, count in zip(fleet.options, fleet.counts, strict=True)]


def packs(sizes, gpus, domain):
    """Whether the instances fit the domains, by trying every assignment."""

    def fit(sizes, room):
        if not sizes:
            return True
        size, *rest = sizes
        roomy = (room.index(free) for free in set(room) if free >= size)
        return any(fit(rest, [*room[:i], room[i] - size, *room[i + 1 :]]) for i in roomy)

    pieces = [piece for size in sizes for piece in [domain] * (size // domain) + [size % domain] if piece]
    return sum(sizes) <= gpus and fit(sorted(pieces, reverse=True), [domain] * (gpus // domain) + [gpus % domain])


def every_fleet(menu, gpus, domain):
    """Each as its rate, its GPUs, and the share that one lost instance takes."""
    for pair in itertools.product(*menu):
        for counts in itertools.product(*(range(option.fewest, gpus // option.gpus + 1) for option in pair)):
            pools = list(zip(pair, counts, strict=True))
            sizes = [option.gpus for option, count in pools for _ in range(count)]
            if packs(sizes, gpus, domain if domain > 4 else 10**6):
                rate, left = (min(option.capacity * (count - lost) for option, count in pools) for lost in (0, 1))
                yield rate, sum(sizes), 1 - left / rate


offers = st.dictionaries(st.sampled_from([8, 12, 16, 20, 28]), st.integers(500, 900), min_size=1, max_size=3)


@settings(max_examples=60)
@given(offers, offers, st.integers(8, 110), st.sampled_from([4, 24]), st.sampled_from([1, 20, 40]), st.booleans())
def test_counts_are_optimal_and_on_the_fewest_gpus(prefill, decode, gpus, domain, cache_gpus, dependable):
    menu = menu_of(prefill, decode)
    menu[0] = [option._replace(fewest=-(-cache_gpus // option.gpus)) for option in menu[0]]
    preference = Preference(dependable)
    fleet = best_within([menu], budget_of(gpus, 4, domain), preference)
    fleets = every_fleet(menu, gpus, domain)
    loss_weight = 0.2 if dependable else 0.0
    merits = ((round(rate * (1 - loss_weight * loss), 5), -used) for rate, used, loss in fleets)
    merit = (round(preference.score(fleet), 5), -fleet.gpus) if fleet else None
    assert merit == max(merits, default=None)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(1, 14), st.integers(1, 6)), min_size=2, max_size=2), st.integers(0, 8))
def test_two_sizes_fit_racks_exactly_when_some_assignment_does(pools, spare):
    """In nodes, of which a rack has nine."""
    nodes = [size for size, count in pools for _ in range(count)]
    supply = Supply("made up", 4, 36, 4 * (sum(nodes) + spare), PHASES)
    assert racks.fit(supply, tuple((4 * size, n) for size, n in pools)) == packs(nodes, sum(nodes) + spare, 9)


@settings(max_examples=40)
@given(
    st.dictionaries(st.sampled_from([1, 2, 4, 16, 32]), st.integers(500, 900), min_size=1),
    st.dictionaries(st.sampled_from([24, 48, 64, 72, 96, 160]), st.integers(500, 900), min_size=1),
    st.integers(200, 700),
    st.sampled_from([(4, 72), (8, 8)]),
)
def test_locations_are_disjoint_and_span_no_more_domains_than_they_must(prefill, decode, gpus, shape):
    node, domain = shape
    fleet = best_within([menu_of(prefill, decode)], budget_of(gpus, *shape), PEAK)
    taken = []
    for (size, count), locations in zip(sizes(fleet), fleet.locations(), strict=True):
        assert len(locations) == count
        for location in locations:
            instance_gpus = [n * node + location.first_gpu + i for n in location.nodes for i in range(min(node, size))]
            assert len(instance_gpus) == size
            assert len({gpu // domain for gpu in instance_gpus}) == -(-size // domain)
            taken += instance_gpus
    assert len(set(taken)) == len(taken) == fleet.gpus
    assert max(taken) < gpus


def test_226_gpus_hold_one_of_deepseeks_decode_units_and_two_prefill_units():
    assert sizes(best_within([menu_of({32: 2544}, {144: 1850})], budget_of(226), PEAK)) == [(32, 2), (144, 1)]


def test_pinned_counts_and_separate_budgets_hold():
    menu = menu_of({16: 900}, {32: 500})
    assert best_within([menu], apart(16, 64), PEAK).counts == (1, 1)
    menu[0][0].space.pins["instances"] = (3.0,)
    assert best_within([menu], budget_of(128), PEAK).counts == (3, 2)


def least_left(instances, survive):
    """Of instances given as (option, nodes), by losing every set of nodes in turn."""
    nodes = {node for _, its_nodes in instances for node in its_nodes}
    return min(
        sum(
            option.capacity
            for option, its_nodes in instances
            if option.phase == phase and not set(its_nodes) & set(lost)
        )
        for lost in itertools.combinations(nodes, min(survive, len(nodes)))
        for phase in PHASES
    )


def deployments(options, rooms, first=0):
    """Every way to fill nodes that have these GPUs, as lists of (option, nodes)."""
    if not rooms:
        yield []
        return
    for index, option in enumerate(options[first:], first):
        nodes = -(-option.gpus // 4)
        if sum(rooms[:nodes]) >= option.gpus:
            left = rooms[nodes:] if nodes > 1 else [rooms[0] - option.gpus, *rooms[1:]]
            for rest in deployments(options, left, index if nodes == 1 else 0):
                yield [(option, range(len(rooms) - nodes, len(rooms))), *rest]
    if not any(option.gpus <= rooms[0] for option in options[first:]):
        yield from deployments(options, rooms[1:])


small_offers = st.dictionaries(st.sampled_from([1, 2, 4, 8]), st.integers(500, 900), min_size=1, max_size=2)


@settings(max_examples=50)
@example({1: 502}, {2: 501, 1: 500}, 13, 1, 1)  # two of the slower layout on a node, where one faster would fit
@given(small_offers, small_offers, st.integers(6, 13), st.integers(1, 2), st.sampled_from([1, 2]))
def test_no_deployment_keeps_more_after_losing_nodes(prefill, decode, gpus, survive, scale):
    """At scale 2, fewer instances share nodes, and the budget holds several that span them."""
    prefill, decode = ({size * scale: rate for size, rate in rates.items()} for rates in (prefill, decode))
    menu = menu_of(prefill, decode)
    gpus = gpus * scale
    rooms = [4] * (gpus // 4) + [gpus % 4]
    best = max(
        least_left(instances, survive) for pair in itertools.product(*menu) for instances in deployments(pair, rooms)
    )
    fleet = best_within([menu], budget_of(gpus, 4), Preference(lost_nodes=survive))
    assert (fleet.rate(survive) if fleet else 0) == best
    if fleet:
        pools = zip(fleet.options, fleet.locations(), strict=True)
        assert least_left([(option, at.nodes) for option, locations in pools for at in locations], survive) == best


@settings(max_examples=60)
@given(offers, offers, st.integers(1000, 60_000), st.sampled_from([4, 24]), st.integers(0, 1), st.booleans())
def test_a_demand_and_a_budget_agree(prefill, decode, demand, domain, survive, dependable):
    """The fleet takes the demand, and the plan of no smaller budget does."""
    menus = [menu_of(prefill, decode)]
    preference = Preference(dependable, survive)
    fleet = cheapest_for(menus, budget_of(0, 4, domain), demand, preference)
    assert fleet.fits() and fleet.rate(survive) >= demand
    smaller = (best_within(menus, budget_of(gpus, 4, domain), preference) for gpus in range(4, fleet.budget.total, 4))
    assert all(plan.rate(survive) < demand for plan in smaller if plan)


def test_a_spare_node_holds_prefixes_rather_than_idles():
    [cold], decode = menu_of({8: 3000}, {16: 500})
    warm = cold._replace(hit=0.9, fewest=2, capacity=2 * cold.capacity)
    assert best_within([[[cold._replace(hit=0.8), warm], decode]], budget_of(32), PEAK).counts == (2, 1)


def test_a_phases_instances_are_spread_over_the_nodes():
    fleet = best_within([menu_of({1: 3000}, {1: 1000})], budget_of(20), PEAK)
    prefill, decode = ([at.nodes[0] for at in locations] for locations in fleet.locations())
    assert (prefill, decode) == ([0, 0, 1, 1, 2], [0] * 6 + [1] * 6 + [2] * 3)
    assert fleet.node_loss() == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("decode", "chosen"),
    [
        ({96: 1000, 48: 900}, (48, 2)),  # 10% less, to keep half rather than nothing
        ({96: 1000, 48: 850}, (96, 1)),
        ({48: 1000, 32: 970}, (32, 3)),
        ({48: 1000, 32: 950}, (48, 2)),
    ],
)
def test_dependable_gives_up_a_fifth_of_the_loss_that_it_avoids(decode, chosen):
    fleet = best_within([menu_of({8: 3100}, decode)], apart(64, 96), DEPENDABLE)
    assert sizes(fleet) == [(8, 4), chosen]  # of the 8 prefill instances that would fit


def test_dependable_gives_up_nothing_where_any_fleet_stops_with_its_node():
    menus = [menu_of({2: 1000, 1: 990}, {4: 1000, 1: 990})]
    assert best_within(menus, budget_of(8), DEPENDABLE) == best_within(menus, budget_of(8), PEAK)
