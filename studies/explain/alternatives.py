"""The best fleet when one choice is forced, or one part of the hardware is doubled.

The mode, the budget, the SLOs and the pins stay. No new placement is made: one that the search did not make counts at
its lower bound, which flatters the alternative.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Flags, Floats, Ints
from costmodel.layout import FIELDS
from costmodel.roles import Phase
from costmodel.specs import Spec
from optimizer.fleet import Fleet
from optimizer.option import Option
from optimizer.search import Part, Search, mode_of
from optimizer.space import Space
from optimizer.sweep import Sweep

UPGRADES = {
    "Twice the network bandwidth": ("link_gb_s", "nic_gb_s"),
    "Twice the memory capacity": ("memory_gib",),
    "Twice the memory bandwidth": ("hbm_tb_s",),
    "Twice the compute": ("bf16_tflops", "fp8_tflops", "fp4_tflops"),
}
# A field, and the names of doing without its feature and with it.
FEATURES = (
    ("microbatches", "No overlap", "Two-batch overlap"),
    ("redundant_experts", "No redundant experts", "Redundant experts"),
    ("draft_tokens", "No MTP", "MTP"),
    ("pp", "No pipeline", "A pipeline"),
    ("cp", "No context parallelism", "Context parallelism"),
)


class Instances(Spec):
    phase: Phase
    instances: int
    gpus: int
    ep: int


class Alternative(Spec):
    name: str
    tok_s: float | None  # None where no fleet meets the limits
    fleet: list[Instances]


class Rule(NamedTuple):
    """The layouts that one phase may use."""

    name: str
    space: Space
    allowed: Flags  # [layout]

    def restrict(self, part: Part) -> Part:
        return part._replace(rows=part.rows[self.allowed[part.rows]]) if part.space is self.space else part


def other_choices(search: Search, fleet: Fleet) -> list[Alternative]:
    """Those that the engine, the pins and the budget leave open."""
    search, found = search.of_mode(mode_of(fleet)), []
    for rule in _rules(fleet):
        if np.any(rule.allowed & _affordable(rule.space, fleet)):
            left = [replace(own, parts=tuple(map(rule.restrict, own.parts))) for own in search.arrangements]
            found.append(_alternative(rule.name, replace(search, arrangements=left).best_fleet(fleet.budget)))
    return found


def upgrades(search: Search, fleet: Fleet) -> list[Alternative]:
    """Only the layouts that lead today are scored again, so a full search on that hardware may gain more.

    More memory is left out where it would change the hit rate.
    """
    search = search.of_mode(mode_of(fleet))
    leaders = {sweep: _leaders(sweep, fleet) for phase, sweep in search.sweeps.items() if phase in fleet.phase_tok_s}

    def best(doubled: Sequence[str]) -> Fleet | None:
        batches = {sweep: _upgraded(sweep, rows, doubled) for sweep, rows in leaders.items()}

        def options(part: Part) -> list[Option]:
            rows, (batch, rates) = leaders[part.sweep], batches[part.sweep]
            return search.objective.options(part.sweep, rows, batch, rates * np.isin(rows, part.rows))

        return search.objective.best_fleet((list(map(options, own.parts)) for own in search.arrangements), fleet.budget)

    changes_hits = {"memory_gib"} if search.task.prefix_tokens else set()
    return [_alternative(name, best(fields)) for name, fields in UPGRADES.items() if changes_hits.isdisjoint(fields)]


def _chosen(fleet: Fleet) -> dict[Space, list[int]]:
    """The rows of each space that the fleet runs."""
    return {option.space: [o.row for o in fleet.options if o.space is option.space] for option in fleet.options}


def _affordable(space: Space, fleet: Fleet) -> Flags:
    return space.gpus <= fleet.budget.of(space.phase).gpus


def _rules(fleet: Fleet) -> Iterator[Rule]:
    chosen = _chosen(fleet)
    for space, rows in chosen.items():
        eps, sms, phase = space.layouts.column("ep"), space.layouts.column("comm_sms"), space.phase.capitalize()
        for ep, side, words in _neighbours(eps[_affordable(space, fleet)], eps[rows]):
            yield Rule(f"{phase} at EP{ep:g}{words}", space, side(eps, ep))
        if sms[rows].any():
            for count, _, _ in _neighbours(sms[sms > 0], sms[rows]):
                yield Rule(f"{phase} with {count:g} communication SMs", space, sms == count)
    for field, without, with_it in FEATURES:
        for space, rows in chosen.items():
            on = space.layouts.column(field) != FIELDS[field].default
            name, allowed = (without, ~on) if on[rows].any() else (with_it, on)
            yield Rule(name + f" in {space.phase}" * (len(chosen) > 1), space, allowed)


def _neighbours(values: Floats, own: Floats) -> Iterator[tuple[float, np.ufunc, str]]:
    """The next value below all of a fleet's own and the next above, each with the comparison that leads away."""
    if (below := values[values < own.min()]).size:
        yield below.max(), np.less_equal, " or less" if below.min() < below.max() else ""
    if (above := values[values > own.max()]).size:
        yield above.min(), np.greater_equal, " or more" if above.min() < above.max() else ""


def _leaders(sweep: Sweep, fleet: Fleet) -> Ints:
    """The fleet's rows, and the fastest of each size, overlap and number of drafts."""
    c, rows = sweep.space.layouts, sweep.rows[_affordable(sweep.space, fleet)]
    rows = rows[np.argsort(-sweep.tok_s_per_gpu[rows], kind="stable")]
    families = np.stack([c.gpus, c.microbatches, c.draft_tokens], axis=1)[rows]
    return np.union1d(rows[np.unique(families, axis=0, return_index=True)[1]], _chosen(fleet)[sweep.space])


def _upgraded(sweep: Sweep, rows: Ints, doubled: Sequence[str]) -> tuple[Floats, Floats]:
    space, gpu = sweep.space, sweep.space.system.gpu
    gpu = gpu.replace(**{field: 2 * value for field in doubled if (value := getattr(gpu, field))})
    batcher = replace(space.batcher, system=space.system.replace(gpu=gpu))
    return batcher.max_batch(sweep.candidates(rows), space.task.slo, sweep.batch[rows])


def _alternative(name: str, fleet: Fleet | None) -> Alternative:
    pools = [
        Instances(phase=option.phase, instances=count, gpus=option.gpus, ep=int(option.value("ep")))
        for option, count in (fleet.counts.items() if fleet else ())
    ]
    return Alternative(name=name, tok_s=fleet.tok_s if fleet else None, fleet=pools)
