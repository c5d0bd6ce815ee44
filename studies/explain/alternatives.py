"""Why not otherwise: the best fleet when one choice is forced, or one part of the hardware is doubled.

The mode, the budget, the SLOs and the pins stay. No new placement is made: one that the search did not make counts at
its lower bound, which flatters the alternative.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from costmodel.candidates import Array, Candidates
from costmodel.roles import Phase
from costmodel.specs.base import Spec
from optimizer.fleet.fleet import Fleet
from optimizer.search import Arrangement, Part, best_fleet, best_of, mode_of
from optimizer.sweep import Kind, Sweep

UPGRADES = {
    "Twice the network bandwidth": ("link_gb_s", "nic_gb_s"),
    "Twice the memory capacity": ("memory_gib",),
    "Twice the memory bandwidth": ("hbm_tb_s",),
    "Twice the compute": ("bf16_tflops", "fp8_tflops", "fp4_tflops"),
}
# A field, the value at which its feature is off, and the names of doing without the feature and with it.
FEATURES = (
    ("microbatches", 1, "No overlap", "Two-batch overlap"),
    ("redundant_experts", 0, "No redundant experts", "Redundant experts"),
    ("draft_tokens", 0, "No MTP", "MTP"),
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
    """Which layouts one phase may use."""

    name: str
    sweep: Sweep
    allows: Callable[[Candidates], Array]

    def restrict(self, part: Part) -> Part:
        if part.sweep is not self.sweep:
            return part
        return Part(part.sweep, part.rows[self.allows(part.sweep.layouts)[part.rows]])


def other_choices(ways: Sequence[Arrangement], fleet: Fleet) -> list[Alternative]:
    """Those that the engine, the pins and the budget leave open."""
    ways = _of_its_mode(ways, fleet)
    found = []
    for rule in _rules(fleet):
        if np.any(rule.allows(rule.sweep.layouts) & _affordable(rule.sweep, fleet)):
            left = [replace(way, parts=tuple(map(rule.restrict, way.parts))) for way in ways]
            found.append(_alternative(rule.name, best_fleet(left, fleet.budget)))
    return found


def upgrades(ways: Sequence[Arrangement], fleet: Fleet) -> list[Alternative]:
    """Only the layouts that lead today are loaded anew, so a full search on that hardware may gain more."""
    ways = _of_its_mode(ways, fleet)
    contenders = {sweep: _contenders(sweep, fleet) for sweep in _chosen(fleet)}

    def best(fields: Sequence[str]) -> Fleet | None:
        loads = {sweep: _reloaded(sweep, rows, fields) for sweep, rows in contenders.items()}

        def kinds(part: Part) -> list[Kind]:
            rows, (steps, rates) = contenders[part.sweep], loads[part.sweep]
            return part.sweep.kinds(rows, steps, rates * np.isin(rows, part.rows))

        return best_of(([kinds(part) for part in way.parts] for way in ways), fleet.budget)

    return [_alternative(name, best(fields)) for name, fields in UPGRADES.items()]


def _of_its_mode(ways: Sequence[Arrangement], fleet: Fleet) -> list[Arrangement]:
    return [way for way in ways if way.mode == mode_of(fleet)]


def _chosen(fleet: Fleet) -> dict[Sweep, list[int]]:
    """The rows of each sweep that the fleet runs."""
    rows: dict[Sweep, list[int]] = {}
    for kind, _ in fleet.groups:
        rows.setdefault(kind.sweep, []).append(kind.row)
    return rows


def _affordable(sweep: Sweep, fleet: Fleet) -> Array:
    return sweep.layouts.gpus <= fleet.budget.of(sweep.phase)


def _rules(fleet: Fleet) -> Iterator[Rule]:
    chosen = _chosen(fleet)
    for sweep, rows in chosen.items():
        c, phase = sweep.layouts, sweep.phase.capitalize()
        for ep, side, words in _neighbours(c.ep[_affordable(sweep, fleet)], c.ep[rows]):
            yield Rule(f"{phase} at EP{ep:g}{words}", sweep, _compared("ep", side, ep))
        if c.comm_sms[rows].any():
            for sms, _, _ in _neighbours(c.comm_sms[c.comm_sms > 0], c.comm_sms[rows]):
                yield Rule(f"{phase} with {sms:g} communication SMs", sweep, _compared("comm_sms", np.equal, sms))
    for field, off, without, with_it in FEATURES:
        for sweep, rows in chosen.items():
            used = np.any(getattr(sweep.layouts, field)[rows] > off)
            name, side = (without, np.equal) if used else (with_it, np.greater)
            yield Rule(name + f" in {sweep.phase}" * (len(chosen) > 1), sweep, _compared(field, side, off))


def _neighbours(values: Array, own: Array) -> Iterator[tuple[float, np.ufunc, str]]:
    """The next value below all of a fleet's own and the next above, each with the comparison that leads away."""
    if (below := values[values < own.min()]).size:
        yield below.max(), np.less_equal, " or less" if below.min() < below.max() else ""
    if (above := values[values > own.max()]).size:
        yield above.min(), np.greater_equal, " or more" if above.min() < above.max() else ""


def _compared(field: str, comparison: np.ufunc, value: float) -> Callable[[Candidates], Array]:
    return lambda c: comparison(getattr(c, field), value)


def _contenders(sweep: Sweep, fleet: Fleet) -> Array:
    """The fleet's rows, and the fastest of each size, overlap and number of drafts."""
    c = sweep.layouts
    rows = np.flatnonzero(_affordable(sweep, fleet))
    rows = rows[np.argsort(-sweep.tok_s_per_gpu[rows], kind="stable")]
    families = np.stack([c.gpus, c.microbatches, c.draft_tokens], axis=1)[rows]
    return np.union1d(rows[np.unique(families, axis=0, return_index=True)[1]], _chosen(fleet)[sweep])


def _reloaded(sweep: Sweep, rows: Array, doubled: Sequence[str]) -> tuple[Array, Array]:
    gpu = sweep.system.gpu
    gpu = gpu.replace(**{field: 2 * value for field in doubled if (value := getattr(gpu, field))})
    return replace(sweep.loader, system=sweep.system.replace(gpu=gpu)).heaviest(sweep.placed(rows), sweep.task.slo)


def _alternative(name: str, fleet: Fleet | None) -> Alternative:
    groups = [
        Instances(phase=kind.sweep.phase, instances=count, gpus=kind.gpus, ep=int(kind.sweep.layouts.ep[kind.row]))
        for kind, count in (fleet.groups if fleet else ())
    ]
    return Alternative(name=name, tok_s=fleet.tok_s if fleet else None, fleet=groups)
