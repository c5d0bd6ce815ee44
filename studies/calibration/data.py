"""Measured rows, and the model's predictions of them with their derivatives."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from costmodel.arrays import Flags, Floats, Ints
from costmodel.calibration.intervals import adjusted, loop_errors, time_errors
from costmodel.calibration.parameters import SPREAD, Parameters
from costmodel.calibration.profile import Profile
from costmodel.candidates import Candidates
from costmodel.closed_loop import Adjust, ClosedLoops, speeds
from costmodel.errors import InputError
from costmodel.roles import DECODE, PREFILL, ROLES, Role
from costmodel.system import System
from studies.fleets import FleetPoint, cases
from studies.points import Point, batches

STEP = 1e-4  # the nudge to a parameter's log from which its derivative is taken
T = TypeVar("T")
Row = Point | FleetPoint
Figure = Literal["tpot_ms", "tok_s_per_gpu", "output_tok_s", "ttft_ms"]


class Observation(NamedTuple):
    """One measured figure. An instance has one; a fleet has up to three."""

    row: Row
    figure: Figure
    point: Point  # the row's instance; for a fleet's row, its decode instance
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
    if row.tpot_ms and row.role.decodes:
        return ["tpot_ms"]
    return ["tok_s_per_gpu"] if row.tok_s_per_gpu else []


class Data:
    """Rows, batched once for many evaluations. Arrays are [observation]."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self.observations: list[Observation] = []
        self.probes: list[Point] = []  # every row's instances
        for row in rows:
            self.probes += row.instances if isinstance(row, FleetPoint) else [row]
            point = row.decode if isinstance(row, FleetPoint) else row
            if not (figures := _figures(row)):
                fix = "tpot_ms or tok_s_per_gpu" if point is row else "output_tok_s, tpot_ms or ttft_ms"
                raise InputError(f"row {point.id} has no measurement. Give it {fix}.")
            self.observations += [Observation(row, name, point, len(self.probes) - 1) for name in figures]
        fleets = [row for row in rows if isinstance(row, FleetPoint)]
        self.loops = ClosedLoops(cases(fleets, Profile())) if fleets else None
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
        self.fleet_of = np.cumsum(self.of_fleet & self.first_of_row) - 1
        self._output_len = np.array([point.workload.output_len for point in self.points])
        self._batch_of = np.zeros(len(self.probes), int)
        for number, batch in enumerate(self.batches):
            self._batch_of[batch.rows] = number

    def __len__(self) -> int:
        return len(self.observations)

    def subset(self, observations: Flags) -> "Data":
        """The data of the chosen observations, which must make up whole rows."""
        return Data([o.row for o in itertools.compress(self.observations, observations & self.first_of_row)])

    @property
    def systems(self) -> list[System]:
        return [self.batches[number].system for number in self._batch_of[self.probe_of]]

    def predict(self, profile: Profile) -> Floats:
        """The prediction of each observation, in the units of `measured`."""
        fitted = under(profile)
        return self._observed(fitted, fitted)

    def too_fast(self, predicted: Floats) -> Floats:
        """The log of the predicted speed over the measured one, which is the error in log time."""
        return np.log(predicted / self.measured) * np.where(self.timed, -1, 1)

    def intervals(self, profile: Profile) -> Floats:
        """The 80% interval of `too_fast`: [end, observation]."""
        ends = time_errors(adjusted(self.batches, under(profile)))[:, self.probe_of]
        if not self.loops:
            return ends
        per_request, tpot, _ = (figure[:, self.fleet_of] for figure in loop_errors(self.loops, under(profile)))
        return np.where(self.of_fleet, np.where(self.timed, tpot, per_request), ends)

    def linearize(self, profile: Profile) -> tuple[Floats, list[Slopes]]:
        """The predictions' logs, and their derivatives, from passes in which each parameter is nudged in turn.

        A fleet's two pools may have parameters of their own, so they are nudged apart.
        """
        fitted = under(profile)

        def nudging(*roles: Role) -> Adjust:
            return lambda system: _nudged(fitted(system)) if system.role in roles else fitted(system)

        logs = np.log(self._observed(nudging(*ROLES.values()), nudging(DECODE)))
        slopes = self._slopes(logs, np.ones(len(self), bool), self.probe_of)
        if self.loops:
            prefill_logs = np.log(self._observed(fitted, nudging(PREFILL)))
            slopes += self._slopes(prefill_logs, self.of_fleet, self.probe_of - 1)
        return logs[0], slopes

    def _slopes(self, logs: Floats, observed: Flags, probes: Ints) -> list[Slopes]:
        """`logs` is [nudge, observation], and `probes` are the instances that were nudged."""
        slopes = []
        for number, batch in enumerate(self.batches):
            rows = np.flatnonzero(observed & (self._batch_of[probes] == number))
            if len(rows):
                slopes.append(Slopes(batch.system.tags, rows, (logs[1:, rows] - logs[0, rows]).T / STEP))
        return slopes

    def _observed(self, adjust_instances: Adjust, adjust_fleets: Adjust) -> Floats:
        """The predicted value of each observation: [..., observation]."""
        alone = speeds(self.batches, adjust_instances)
        result = self._figure(self.probe_of, alone.tok_s_per_gpu, alone.tpot_s, alone.ttft_s)
        if not self.loops:
            return result
        fleets = self._figure(self.fleet_of, *self.loops.solve(adjust_fleets))
        return np.where(self.of_fleet, fleets * np.where(self.timed, 1.0, self._output_len), result)

    def _figure(self, index: Ints, rate: Floats, tpot_s: Floats, ttft_s: Floats) -> Floats:
        """Picks the rate, the TPOT or the TTFT, whichever each observation measured."""
        time_ms = 1e3 * np.where(self.figures == "ttft_ms", ttft_s[..., index], tpot_s[..., index])
        return np.where(self.timed, time_ms, rate[..., index])

    def by_probe(self, profile: Profile, ask: Callable[[System, Candidates], list[T]]) -> list[T]:
        answers = {
            row: answer
            for system, instances, rows in self.batches
            for row, answer in zip(rows, ask(system.replace(profile=profile), instances), strict=True)
        }
        return [answers[row] for row in range(len(self.probes))]


def under(profile: Profile) -> Adjust:
    return lambda system: system.replace(profile=profile)


def _nudged(system: System) -> System:
    """The system with an array [nudge, 1] for each parameter: first unchanged, then with each one nudged in turn."""
    nudges = np.exp(STEP * np.eye(len(SPREAD) + 1))[1:, :, None]
    values = vars(system.parameters).values()
    return system.replace(trial_parameters=Parameters(*(v * nudge for v, nudge in zip(values, nudges, strict=True))))
