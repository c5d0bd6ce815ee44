"""Fitting coefficients to measured points: robust least squares on log time, with every factor drawn towards 1."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from costmodel.arrays import Flags, Floats
from costmodel.calibration.parameters import SPREAD, Parameters, parameters_for, scaled_parameters
from costmodel.calibration.profile import Profile
from costmodel.errors import InputError
from costmodel.serving import estimate
from costmodel.system import System
from studies.points import Batch, Point, batches

NOISE = 0.06  # errors beyond this count less and less, as in a Cauchy loss; repeated runs differ by about as much
TRUST = 1.5  # in the rows, against the spreads
STEP = 1e-4  # of a parameter's log, for derivatives


@dataclass(frozen=True)
class Data:
    """Measured points, batched once for many evaluations."""

    points: Sequence[Point]

    def __post_init__(self) -> None:
        for point in self.points:
            if not (point.tok_s_per_gpu or _timed(point)):
                raise InputError(f"row {point.id} has no measurement. Give it tpot_ms or tok_s_per_gpu.")

    @cached_property
    def batches(self) -> list[Batch]:
        return batches(self.points, Profile())

    @cached_property
    def systems(self) -> list[System]:
        """[row]"""
        by_row = {row: batch.system for batch in self.batches for row in batch.rows}
        return [by_row[row] for row in range(len(self.points))]

    @cached_property
    def timed(self) -> Flags:
        """Whether each row is scored on its TPOT, and not on its throughput."""
        return np.array([_timed(point) for point in self.points])

    @cached_property
    def measured(self) -> Floats:
        return np.array([point.tpot_ms if _timed(point) else point.tok_s_per_gpu for point in self.points])

    def predict(self, coefficients: Mapping[str, float], nudge: bool = False) -> Floats:
        """In the units of `measured`: [row], or with `nudge` [1 + parameter, row], each in turn raised by STEP."""
        nudges = np.exp(STEP * np.eye(len(SPREAD) + 1))[1:, :, None] if nudge else np.ones(len(SPREAD))
        result = np.empty((len(SPREAD) + 1, len(self.points)) if nudge else len(self.points))
        for batch in self.batches:
            values = vars(parameters_for(coefficients, batch.system.tags)).values()
            system = batch.system.replace(
                trial_parameters=Parameters(*(v * n for v, n in zip(values, nudges, strict=True)))
            )
            e = estimate(system, batch.candidates(system))
            result[..., batch.rows] = np.where(self.timed[batch.rows], e.tpot_s * 1e3, e.tok_s_per_gpu)
        return result

    def weights(self, train: Flags) -> Floats:
        """Rows of a layout share their error and small groups matter most, so both counts are discounted.

        Instances that span domains count as groups of their own: they alone measure the network.
        """
        keys = [(p.layout, (p.group, p.gpus > p.gpu.domain_gpus)) for p in self.points]
        counts = Counter(key for pair, kept in zip(keys, train, strict=True) if kept for key in pair)
        largest = max(counts.values())
        return train * np.array([(largest / max(counts[group] * counts[layout], 1)) ** 0.3 for layout, group in keys])


def _timed(point: Point) -> bool:
    return point.tpot_ms is not None and point.role.decodes


@dataclass
class Fit:
    """Gauss-Newton steps on the logs of some coefficients, on top of a base that stays as it is."""

    data: Data
    weights: Floats  # [row]; 0 leaves a row out
    spreads: dict[str, float]  # the coefficients to fit, and how far each may plausibly lie from 1, in logs
    base: Mapping[str, float]

    def __post_init__(self) -> None:
        self.logs = np.zeros(len(self.spreads))

    @property
    def coefficients(self) -> dict[str, float]:
        fitted = zip(self.spreads, np.exp(self.logs), strict=True)
        return {**self.base, **{name: self.base.get(name, 1.0) * float(factor) for name, factor in fitted}}

    def rounded(self) -> dict[str, float]:
        return {name: float(f"{factor:.4g}") for name, factor in sorted(self.coefficients.items())}

    def run(self, steps: int) -> None:
        for _ in range(steps):
            matrix, target = self.normal_equations()
            self.logs += np.clip(0.8 * (np.linalg.solve(matrix, target) - self.logs), -0.5, 0.5)

    def keep(self, names: Sequence[str]) -> None:
        logs = dict(zip(self.spreads, self.logs, strict=True))
        self.spreads = {name: self.spreads[name] for name in names}
        self.logs = np.array([logs[name] for name in names])

    def normal_equations(self) -> tuple[Floats, Floats]:
        """Of the problem as linearised here; their solution is the logs' next value."""
        predicted = np.log(self.data.predict(self.coefficients, nudge=True))
        residual, by_parameter = predicted[0] - np.log(self.data.measured), (predicted[1:] - predicted[0]) / STEP
        jacobian = np.zeros((len(residual), len(self.spreads)))
        for batch in self.data.batches:
            jacobian[batch.rows] = by_parameter[:, batch.rows].T @ _scaling(tuple(self.spreads), batch.system.tags)
        weighted = jacobian.T * (TRUST * self.weights / (NOISE**2 + residual**2))
        prior = np.diag(1 / np.array(list(self.spreads.values())) ** 2)
        return weighted @ jacobian + prior, weighted @ (jacobian @ self.logs - residual)


@lru_cache(1024)
def _scaling(names: tuple[str, ...], tags: frozenset[str]) -> Floats:
    """[parameter, coefficient]: 1 where the coefficient moves the parameter."""
    moved = [scaled_parameters(name, tags) for name in names]
    return np.array([[parameter in parameters for parameters in moved] for parameter in SPREAD], float)
