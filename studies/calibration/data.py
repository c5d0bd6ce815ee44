"""Measured rows, and the model's predictions of them with their derivatives."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.calibration.parameters import SPREAD, Parameters
from costmodel.calibration.profile import Profile
from costmodel.candidates import Candidates
from costmodel.errors import InputError
from costmodel.system import System
from studies.fleets import FleetPoint, Probed, closed_loop, probe_all
from studies.points import Point, PointSet, batches

STEP = 1e-4  # of a parameter's log, for derivatives
T = TypeVar("T")
Row = Point | FleetPoint
Figure = Literal["tpot_ms", "tok_s_per_gpu", "output_tok_s", "ttft_ms"]


class Observation(NamedTuple):
    """One measured figure. An instance has one; a fleet has up to three."""

    row: Row
    figure: Figure
    point: Point  # the row's instance; of a fleet, its decode instance
    probe: int  # that instance's place among the probes; a fleet's prefill instance comes just before

    @property
    def of_fleet(self) -> bool:
        return isinstance(self.row, FleetPoint)


class Slopes(NamedTuple):
    """The derivatives of some observations' logs by the logs of one system's parameters."""

    tags: frozenset[str]
    observations: Ints
    by_parameter: Floats  # [observation, parameter]


def _figures(row: Row) -> list[Figure]:
    if isinstance(row, FleetPoint):
        names: list[Figure] = ["output_tok_s", "tpot_ms", "ttft_ms"]
        return [name for name in names if getattr(row, name)]
    if row.ttft_ms and row.role.sends_cache and row.splits_requests:  # its throughput is that of a lone prompt
        return ["ttft_ms"]
    return ["tpot_ms"] if row.tpot_ms and row.role.decodes else ["tok_s_per_gpu"] if row.tok_s_per_gpu else []


class Data:
    """Rows, batched once for many evaluations. Arrays are [observation]."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows, self.fleets = rows, [row for row in rows if isinstance(row, FleetPoint)]
        self.observations: list[Observation] = []
        self.probes: list[Point] = []
        fleet_probes = []
        for row in rows:
            point, probes = (row.decode, row.probes) if isinstance(row, FleetPoint) else (row, [row])
            if not (figures := _figures(row)):
                fix = "output_tok_s, tpot_ms or ttft_ms" if len(probes) > 1 else "tpot_ms or tok_s_per_gpu"
                raise InputError(f"row {point.id} has no measurement. Give it {fix}.")
            fleet_probes += [len(self.probes)] * (len(probes) > 1)
            self.probes += probes
            self.observations += [
                Observation(row, name, point, len(self.probes) - len(probes[1:] or probes)) for name in figures
            ]
        self.points = [o.point for o in self.observations]
        self.batches = batches(self.probes, Profile())
        self.measured = np.array([getattr(o.row, o.figure) for o in self.observations])
        self.figures = np.array([o.figure for o in self.observations])
        self.origins = np.array([point.origin for point in self.points])
        self.timed = np.char.endswith(self.figures, "_ms")
        self.absolute = np.array([not point.ratio_only for point in self.points])
        self.first_of_row = np.diff([o.probe for o in self.observations], prepend=-1) > 0
        self.of_fleet = np.array([o.of_fleet for o in self.observations])
        self.queued = self.of_fleet & (self.figures == "ttft_ms")
        self.probe_of = np.array([o.probe for o in self.observations])
        self._fleet_probes = np.array(fleet_probes, int)
        self._batch_of = np.zeros(len(self.probes), int)
        for number, batch in enumerate(self.batches):
            self._batch_of[batch.rows] = number

    def __len__(self) -> int:
        return len(self.observations)

    @property
    def systems(self) -> list[System]:
        return [self.batches[number].system for number in self._batch_of[self.probe_of]]

    def batches_under(self, profile: Profile) -> list[PointSet]:
        return [batch.under(profile) for batch in self.batches]

    def predict(self, profile: Profile) -> Floats:
        """In the units of `measured`."""
        probed = probe_all(self.batches_under(profile), len(self.probes))
        return self._observed(probed, probed)

    def linearize(self, profile: Profile) -> tuple[Floats, list[Slopes]]:
        """The predictions' logs, and their derivatives, from one pass in which each parameter is nudged in turn."""
        nudges = np.exp(STEP * np.eye(len(SPREAD) + 1))[1:, :, None]

        def nudged(batch: PointSet) -> PointSet:
            values = vars(batch.system.parameters).values()
            trial = Parameters(*(value * nudge for value, nudge in zip(values, nudges, strict=True)))
            return replace(batch, system=batch.system.replace(trial_parameters=trial))

        probed = probe_all([nudged(batch) for batch in self.batches_under(profile)], len(self.probes))
        plain, slopes = Probed(*(figure[:1] for figure in probed)), []
        sides = [(probed, plain, self.of_fleet, self.probe_of - 1), (plain, probed, True, self.probe_of)]
        for prefill, decode, applies, probes in sides:  # a fleet's two pools may have parameters of their own
            logs = np.log(self._observed(prefill, decode))
            for number, batch in enumerate(self.batches):
                if len(own := np.flatnonzero(applies & (self._batch_of[probes] == number))):
                    slopes.append(Slopes(batch.system.tags, own, (logs[1:, own] - logs[0, own]).T / STEP))
        return logs[0], slopes

    def _observed(self, prefill: Probed, others: Probed) -> Floats:
        """[..., observation], with the fleets' prefill instances from `prefill`."""
        shape = (*np.broadcast_shapes(prefill.tpot_s.shape, others.tpot_s.shape)[:-1], len(self))
        ms = 1e3 * np.where(self.figures == "ttft_ms", *(s[..., self.probe_of] for s in (others.ttft_s, others.tpot_s)))
        result = np.zeros(shape) + np.where(self.timed, ms, others.tok_s_per_gpu[..., self.probe_of])
        if self.fleets:
            loop = closed_loop(self.fleets, self._fleet_probes, prefill, others)
            for name, values in {
                "output_tok_s": loop.output_tok_s,
                "tpot_ms": loop.tpot_s * 1e3,
                "ttft_ms": loop.ttft_s * 1e3,
            }.items():
                own = self.of_fleet & (self.figures == name)
                result[..., own] = values[..., np.searchsorted(self._fleet_probes, self.probe_of[own] - 1)]
        return result

    def by_probe(self, profile: Profile, ask: Callable[[System, Candidates], list[T]]) -> list[T]:
        answers = {
            row: answer
            for b in self.batches_under(profile)
            for row, answer in zip(b.rows, ask(b.system, b.given), strict=True)
        }
        return [answers[row] for row in range(len(self.probes))]
