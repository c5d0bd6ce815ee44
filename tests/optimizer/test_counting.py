"""Instance counts and rack packing, against brute force."""

import itertools
from dataclasses import dataclass, field
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from costmodel import catalog
from optimizer.fleet.counts import count
from optimizer.task import Budget


@dataclass(eq=False)
class Sweep:
    phase: str
    system: SimpleNamespace
    pins: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Kind:
    sweep: Sweep
    gpus: int
    units: int


def phases_of(gpu, *offers):
    sweeps = [Sweep(phase, SimpleNamespace(gpu=gpu)) for phase in ("prefill", "decode")]
    return [
        [Kind(s, gpus, gpus * rate) for gpus, rate in sorted(own.items())]
        for s, own in zip(sweeps, offers, strict=True)
    ]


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


def brute_force(phases, budget, domain):
    kinds, best = [*phases[0], *phases[1]], (0, 0)
    for counts in itertools.product(*(range(budget // kind.gpus + 1) for kind in kinds)):
        chosen = [kind for kind, n in zip(kinds, counts, strict=True) for _ in range(n)]
        sizes = sorted((kind.gpus for kind in chosen), reverse=True)
        merit = min(sum(k.units for k in chosen if k in own) for own in phases), -sum(sizes)
        if (
            sum(sizes) <= budget
            and merit > best
            and packs(sizes, [domain] * (budget // domain) + [budget % domain], domain)
        ):
            best = merit
    return best


offers = st.dictionaries(st.sampled_from([8, 12, 16, 20, 28]), st.integers(500, 900), min_size=1, max_size=3)


@settings(max_examples=60)
@given(offers, offers, st.integers(8, 75), st.sampled_from([4, 24]), st.booleans())
def test_counts_are_optimal_and_on_the_fewest_gpus(prefill, decode, budget, domain, final):
    phases = phases_of(catalog.gpu("gb200").replace(domain_gpus=domain), prefill, decode)
    fleet = count(phases, Budget(budget), final)
    found = (round(fleet.tok_s * 100), -fleet.gpus) if fleet else (0, 0)
    assert found == brute_force(phases, budget, domain if domain > 4 else 10**6)


@settings(max_examples=40)
@given(
    st.dictionaries(st.sampled_from([1, 2, 4, 16, 32]), st.integers(500, 900), min_size=1),
    st.dictionaries(st.sampled_from([24, 48, 64, 72, 96, 160]), st.integers(500, 900), min_size=1),
    st.integers(200, 700),
    st.sampled_from(["gb200", "h100"]),
)
def test_seats_are_disjoint_and_span_no_more_domains_than_they_must(prefill, decode, budget, name):
    gpu = catalog.gpu(name)
    node = gpu.gpus_per_node
    fleet = count(phases_of(gpu, prefill, decode), Budget(budget), final=True)
    taken = []
    for (kind, instances), seats in zip(fleet.groups, fleet.seats, strict=True):
        assert len(seats) == instances
        for seat in seats:
            own = [n * node + seat.first_gpu + i for n in seat.nodes for i in range(min(node, kind.gpus))]
            assert len(own) == kind.gpus
            assert len({g // gpu.domain_gpus for g in own}) == -(-kind.gpus // gpu.domain_gpus)
            taken += own
    assert len(set(taken)) == len(taken) == fleet.gpus
    assert max(taken) < budget


def test_226_gpus_hold_one_of_deepseeks_decode_units_and_two_prefill_units():
    fleet = count(phases_of(catalog.gpu("h800"), {32: 2544}, {144: 1850}), Budget(226), final=True)
    assert [(kind.gpus, n) for kind, n in fleet.groups] == [(32, 2), (144, 1)]


def test_pinned_counts_and_separate_budgets_hold():
    phases = phases_of(catalog.gpu("h800"), {16: 900}, {32: 500})
    assert [n for _, n in count(phases, Budget(64, prefill_gpus=16)).groups] == [1, 1]
    phases[0][0].sweep.pins["instances"] = (3.0,)
    assert [n for _, n in count(phases, Budget(128)).groups] == [3, 2]
