"""Fitting coefficients to measurements: robust least squares on logs, with every factor drawn towards 1."""

import itertools
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Flags, Floats
from costmodel.calibration.parameters import SPREAD, scaled_parameters
from costmodel.calibration.profile import Profile
from studies.calibration.data import Data, Slopes

NOISE = 0.06  # errors beyond this count less and less, as in a Cauchy loss; repeated runs differ by about as much
TTFT_NOISE = 0.4  # a benchmark's TTFT is mostly queueing
TRUST = 0.375  # the weight of the mean row against the spreads; rows are far from independent
STIFFNESS = 1e5  # the weight of the penalty on a bound that is passed


def weights(data: Data, rows: Flags) -> Floats:
    """Rows of one layout share their error, and so do those of one origin and group, so both counts are discounted."""
    rows = rows & data.absolute
    keys = [
        ((p.origin, p.layout, figure), (p.origin, p.group)) for p, figure in zip(data.points, data.figures, strict=True)
    ]
    counts = Counter(key for pair, kept in zip(keys, rows, strict=True) if kept for key in pair)
    result = rows * np.array([max(counts[group] * counts[layout], 1) ** -0.2 for layout, group in keys])
    return result * rows.sum() / result.sum()


class Bounds(NamedTuple):
    """Limits on sums of the coefficients' logs."""

    sums: Floats  # [bound, coefficient]
    most: Floats  # [bound]: the limit on each sum, in either direction


@dataclass
class Fit:
    """Gauss-Newton steps on the logs of some coefficients, on top of a base that stays as it is."""

    data: Data
    weights: Floats  # [observation]; 0 leaves one out
    spreads: dict[str, float]  # the coefficients to fit, and how far each may plausibly lie from 1, in logs
    base: Profile
    bounds: Bounds | None = None
    origin_spread: float = 0.0  # the spread of a pace for each origin and phase, which is fitted too and then dropped

    def __post_init__(self) -> None:
        self.logs: Floats = np.zeros(len(self.spreads))
        self.noise = np.where(self.data.queued, TTFT_NOISE, NOISE)
        self.paces = self._pace_columns()
        self.pace_logs: Floats = np.zeros(self.paces.shape[1])

    def _pace_columns(self) -> Floats:
        """[observation, pace]. An origin that holds most of the rows is the yardstick, and has none."""
        data = self.data
        used = self.weights > 0
        [(largest, count)] = Counter(data.origins[used]).most_common(1)
        paced = used & ((data.origins != largest) | (2 * count < used.sum()))
        keys = np.array([f"{p.origin} {p.phase}" for p in data.points])
        names = np.unique(keys[paced]) if self.origin_spread else keys[:0]
        return (keys[:, None] == names) * np.where(data.timed, 1.0, -1.0)[:, None]

    @property
    def profile(self) -> Profile:
        base = self.base.coefficients
        fitted = zip(self.spreads, np.exp(self.logs), strict=True)
        factors = base | {name: base.get(name, 1.0) * factor for name, factor in fitted}
        return self.base.replace(coefficients={name: float(f"{factors[name]:.4g}") for name in sorted(factors)})

    def linearize(self, known: tuple[Floats, list[Slopes]] | None = None) -> None:
        """Runs the cost model at the current coefficients, unless its results there are `known`."""
        predicted, slopes = known or self.data.linearize(self.profile)
        self.jacobian = np.zeros((len(self.data), len(self.spreads)))
        for tags, observations, by_parameter in slopes:
            self.jacobian[observations] += by_parameter @ scaling(tuple(self.spreads), tags)
        self.target = np.log(self.data.measured) - predicted + self.jacobian @ self.logs

    def step(self, reweightings: int = 4, most: float = 0.6, robust: bool = True) -> None:
        """Solves the linearized problem, and moves each log by at most `most`."""
        start = self.logs
        size = len(self.logs)
        for _ in range(reweightings):
            solution = np.linalg.solve(*self.normal_equations(robust))
            self.logs = start + np.clip(solution[:size] - start, -most, most)
            self.pace_logs = solution[size:]

    def run(self, steps: int, most: float = 0.6, robust: bool = True) -> None:
        for _ in range(steps):
            self.linearize()
            self.step(most=most, robust=robust)

    def keep(self, kept: Flags) -> None:
        self.spreads = dict(itertools.compress(self.spreads.items(), kept))
        self.logs = self.logs[kept]
        self.jacobian = self.jacobian[:, kept]
        if self.bounds is not None:
            self.bounds = self.bounds._replace(sums=self.bounds.sums[:, kept])

    def normal_equations(self, robust: bool = True) -> tuple[Floats, Floats]:
        """The least-squares matrix and vector. The unknowns are the coefficients' logs, and then the paces'."""
        used = self.weights > 0
        size = len(self.logs)
        columns = np.hstack([self.jacobian, self.paces])[used]
        target = self.target[used]
        residual = columns @ np.concatenate([self.logs, self.pace_logs]) - target
        variance = self.noise[used] ** 2 + (residual**2 if robust else 0.0)
        root = np.sqrt(TRUST * self.weights[used] / variance)
        weighted = columns * root[:, None]
        spreads = np.array([*self.spreads.values(), *[self.origin_spread] * len(self.pace_logs)])
        matrix, vector = weighted.T @ weighted + np.diag(1 / spreads**2), weighted.T @ (target * root)
        if self.bounds:  # those that the solution passes are pinned, and it is solved again
            sums, most = self.bounds
            pinned = np.zeros(len(most), bool)
            for _ in range(6):
                totals = sums @ np.linalg.solve(matrix, vector)[:size]
                excess = (np.abs(totals) - most) * ~pinned
                if excess.max(initial=0) < 0.005:
                    break
                new = excess > 0.4 * excess.max()
                matrix[:size, :size] += STIFFNESS * sums[new].T @ sums[new]
                vector[:size] += STIFFNESS * sums[new].T @ (np.sign(totals) * most)[new]
                pinned |= new
        return matrix, vector


@lru_cache(1024)
def scaling(names: tuple[str, ...], tags: frozenset[str]) -> Floats:
    """[parameter, coefficient]: 1 where the coefficient scales the parameter on a system with these tags."""
    result = np.zeros((len(SPREAD), len(names)))
    rows = {name: row for row, name in enumerate(SPREAD)}
    for column, name in enumerate(names):
        for parameter in scaled_parameters(name, tags):
            result[rows[parameter], column] = 1
    return result
