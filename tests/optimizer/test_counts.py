"""Instance counts and rack packing, against brute force."""

import itertools
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from costmodel import catalog
from optimizer.dependable import Dependable
from optimizer.fleet.counts import best_counts
from optimizer.task import Budget, Supply


@dataclass(eq=False)
class FakeSpace:
    system: SimpleNamespace
    pins: dict = field(default_factory=dict)


@dataclass(frozen=True)
class FakeOption:
    space: FakeSpace
    phase: str
    gpus: int
    capacity: int
    measured: bool = True
    fewest: int = 1


def menu_of(gpu, prefill, decode):
    """From the capacity per GPU of each size."""
    spaces = {phase: FakeSpace(SimpleNamespace(gpu=gpu)) for phase in ("prefill", "decode")}
    return [
        [FakeOption(space, phase, gpus, gpus * rate) for gpus, rate in sorted(own.items())]
        for (phase, space), own in zip(spaces.items(), (prefill, decode), strict=True)
    ]


def counted(menu, gpus, final=False, survive=0):
    budget = Budget((Supply(menu[0][0].space.system.gpu, gpus, ("prefill", "decode")),))
    return best_counts(menu, budget, final, survive)


def packs(sizes, room, domain):
    """Whether the instances fit the domains, by trying every assignment."""
    if not sizes:
        return True
    size, *rest = sizes
    pieces = [domain, size - domain] if size > domain else [size]
    if len(pieces) > 1:
        return packs([*pieces, *rest], room, domain)
    return any(
        packs(rest, [*room[:i], free - size, *room[i + 1 :]], domain) for i, free in enumerate(room) if free >= size
    )


def brute_force(menu, budget, domain):
    options, best = [*menu[0], *menu[1]], (0, 0)
    for counts in itertools.product(*(range(budget // option.gpus + 1) for option in options)):
        chosen = [option for option, n in zip(options, counts, strict=True) for _ in range(n)]
        sizes = sorted((option.gpus for option in chosen), reverse=True)
        merit = min(sum(k.capacity for k in chosen if k in own) for own in menu), -sum(sizes)
        if (
            sum(sizes) <= budget
            and merit > best
            and all(n == 0 or n >= option.fewest for option, n in zip(options, counts, strict=True))
            and packs(sizes, [domain] * (budget // domain) + [budget % domain], domain)
        ):
            best = merit
    return best


offers = st.dictionaries(st.sampled_from([8, 12, 16, 20, 28]), st.integers(500, 900), min_size=1, max_size=3)


@settings(max_examples=60)
@given(offers, offers, st.integers(8, 75), st.sampled_from([4, 24]), st.booleans(), st.sampled_from([1, 20, 40]))
def test_counts_are_optimal_and_on_the_fewest_gpus(prefill, decode, budget, domain, final, cache_gpus):
    menu = menu_of(catalog.gpu("gb200").replace(domain_gpus=domain), prefill, decode)
    menu[0] = [replace(option, fewest=-(-cache_gpus // option.gpus)) for option in menu[0]]
    fleet = counted(menu, budget, final)
    found = (round(fleet.tok_s * 100), -fleet.gpus) if fleet else (0, 0)
    assert found == brute_force(menu, budget, domain if domain > 4 else 10**6)


@settings(max_examples=40)
@given(
    st.dictionaries(st.sampled_from([1, 2, 4, 16, 32]), st.integers(500, 900), min_size=1),
    st.dictionaries(st.sampled_from([24, 48, 64, 72, 96, 160]), st.integers(500, 900), min_size=1),
    st.integers(200, 700),
    st.sampled_from(["gb200", "h100"]),
)
def test_locations_are_disjoint_and_span_no_more_domains_than_they_must(prefill, decode, budget, name):
    gpu = catalog.gpu(name)
    node = gpu.gpus_per_node
    fleet = counted(menu_of(gpu, prefill, decode), budget, final=True)
    taken = []
    for option, locations in fleet.locations.items():
        assert len(locations) == fleet.counts[option]
        for location in locations:
            own = [n * node + location.first_gpu + i for n in location.nodes for i in range(min(node, option.gpus))]
            assert len(own) == option.gpus
            assert len({g // gpu.domain_gpus for g in own}) == -(-option.gpus // gpu.domain_gpus)
            taken += own
    assert len(set(taken)) == len(taken) == fleet.gpus
    assert max(taken) < budget


def test_226_gpus_hold_one_of_deepseeks_decode_units_and_two_prefill_units():
    fleet = counted(menu_of(catalog.gpu("h800"), {32: 2544}, {144: 1850}), 226, final=True)
    assert [(option.gpus, n) for option, n in fleet.counts.items()] == [(32, 2), (144, 1)]


def test_pinned_counts_and_separate_budgets_hold():
    menu = menu_of(catalog.gpu("h800"), {16: 900}, {32: 500})
    gpu = catalog.gpu("h800")
    separate = Budget((Supply(gpu, 64, ("decode",)), Supply(gpu, 16, ("prefill",))))
    assert list(best_counts(menu, separate).counts.values()) == [1, 1]
    menu[0][0].space.pins["instances"] = (3.0,)
    assert list(counted(menu, 128).counts.values()) == [3, 2]


def least_left(instances, survive):
    """Of instances given as (option, nodes), by losing every set of nodes in turn."""
    nodes = {node for _, own in instances for node in own}
    return min(
        sum(option.capacity for option, own in instances if option.phase == phase and not set(own) & set(lost))
        for lost in itertools.combinations(nodes, min(survive, len(nodes)))
        for phase in ("prefill", "decode")
    )


def deployments(options, rooms, first=0):
    """Every way to fill nodes that have these GPUs, as lists of (option, nodes)."""
    if not rooms:
        yield []
    for index, option in enumerate(options[first:] if rooms else [], first):
        nodes = -(-option.gpus // 4)
        if sum(rooms[:nodes]) >= option.gpus:
            left = rooms[nodes:] if nodes > 1 else [rooms[0] - option.gpus, *rooms[1:]]
            for rest in deployments(options, left, index * (nodes == 1)):
                yield [(option, range(len(rooms) - nodes, len(rooms))), *rest]
    if rooms and not any(option.gpus <= rooms[0] for option in options[first:]):
        yield from deployments(options, rooms[1:])


small_offers = st.dictionaries(st.sampled_from([1, 2, 4, 8]), st.integers(500, 900), min_size=1, max_size=2)


@settings(max_examples=25)
@example({1: 502}, {2: 501, 1: 500}, 13, 1, 1, False)  # two of the slower layout on a node, where one faster would fit
@given(small_offers, small_offers, st.integers(6, 13), st.integers(1, 2), st.sampled_from([1, 2]), st.booleans())
def test_no_deployment_with_a_layout_per_phase_keeps_more_after_losing_nodes(
    prefill, decode, gpus, survive, scale, final
):
    """At scale 2, fewer instances share nodes, and the budget holds several that span them."""
    prefill, decode = ({size * scale: rate for size, rate in own.items()} for own in (prefill, decode))
    menu, gpus = menu_of(catalog.gpu("gb200").replace(domain_gpus=4), prefill, decode), gpus * scale
    rooms = [4] * (gpus // 4) + [gpus % 4]
    best = max(least_left(own, survive) for pair in itertools.product(*menu) for own in deployments(pair, rooms))
    fleet = counted(menu, gpus, final, survive)
    assert (round(fleet.surviving_tok_s * 100) if fleet else 0) == best
    if fleet and final:
        located = [(option, at.nodes) for option, own in fleet.locations.items() for at in own]
        assert least_left(located, survive) == best


@pytest.mark.parametrize("final", [False, True])
def test_a_fleet_that_must_survive_takes_no_small_instance_to_fill_the_budget(final):
    """The exported router would load it like the others, and it would be full long before them."""
    menu = menu_of(catalog.gpu("h800"), {8: 9000}, {32: 1000, 8: 100})
    assert len(counted(menu, 120, final).counts) == 3
    assert [option.gpus for option in counted(menu, 136, final, survive=1).counts] == [8, 32]


def test_a_phases_instances_are_spread_over_the_nodes():
    fleet = counted(menu_of(catalog.gpu("h100"), {1: 3000}, {1: 1000}), 20, final=True)
    prefill, decode = ([at.nodes[0] for at in own] for own in fleet.locations.values())
    assert (prefill, decode) == ([0, 0, 1, 1, 2], [0] * 6 + [1] * 6 + [2] * 3)
    assert fleet.tok_s_without(1) == pytest.approx(0.6 * fleet.tok_s)


@pytest.mark.parametrize(
    ("decode", "unmeasured", "chosen"),
    [
        ({96: 1000, 48: 900}, None, {48: 2}),  # 10% less, to keep half rather than nothing
        ({96: 1000, 48: 850}, None, {96: 1}),
        ({40: 1000, 56: 1000, 48: 960}, None, {48: 2}),  # 4% less, for one layout
        ({40: 1000, 56: 1000, 48: 880}, None, {48: 2}),  # 12% less, but in equal shares 40 and 56 lose 17%
        ({48: 1000, 32: 970}, None, {32: 3}),
        ({48: 1000, 32: 970}, 32, {48: 2}),
        ({80: 1000, 16: 800, 8: 800}, None, {8: 12}),  # 80 beside 16 would be fed like two of 16
    ],
)
def test_dependable_gives_up_what_its_weights_say(decode, unmeasured, chosen):
    prefill, options = menu_of(catalog.gpu("h800"), {8: 3100}, decode)
    menu = [prefill, [replace(option, measured=option.gpus != unmeasured) for option in options]]
    gpu = catalog.gpu("h800")
    budget = Budget((Supply(gpu, 96, ("decode",)), Supply(gpu, 64, ("prefill",))))
    fleet = Dependable().best_fleet([menu], budget, final=True)
    assert {option.gpus: count for option, count in fleet.counts.items() if option.phase == "decode"} == chosen
    assert fleet.counts[prefill[0]] == 4  # of the 8 that would fit
