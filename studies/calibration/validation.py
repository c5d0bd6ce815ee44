"""Predicted against measured: with a given profile, or refitted with layouts, models, GPUs or engines left out."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Flags, Floats, Ints
from costmodel.calibration.profile import Measured, Profile, Widths
from costmodel.calibration.uncertainty import Novelty, half_width, novelty, regime
from costmodel.errors import InputError
from costmodel.specs import Spec
from studies.calibration.fit import Data
from studies.calibration.training import train
from studies.points import Point

LeftOut = Literal["layout", "model", "gpu", "engine"]
Tick = Callable[[], None]

FOLDS = 5
COVERAGE = 0.8
MIN_ROWS = 20  # for a regime to get a width of its own


class Accuracy(Spec):
    group: str
    rows: int
    median_error: float
    mean_error: float
    bias: float  # median of predicted over measured speed, less 1
    coverage: float  # share of rows inside their 80% interval


@dataclass(frozen=True)
class Predictions:
    data: Data
    predicted: Floats  # [row], in the units of data.measured
    novelties: list[Novelty]  # [row], against what its fit saw
    folds: Ints  # [row]

    @property
    def log_errors(self) -> Floats:
        return np.log(self.predicted / self.data.measured)

    @property
    def regimes(self) -> NDArray[np.str_]:
        return np.array(
            [regime(system, p.ep_size) for system, p in zip(self.data.systems, self.data.points, strict=True)]
        )

    def half_widths(self, widths: Widths) -> Floats:
        return np.array([half_width(widths, own, far) for own, far in zip(self.regimes, self.novelties, strict=True)])

    def layout_widths(self, widths: Widths, rows: Flags) -> Widths:
        """`widths` with the base widths at which these rows' intervals hold 80% of them."""
        rest = self.log_errors**2 - np.array([far.variance(widths) for far in self.novelties])
        own = {name: rows & (self.regimes == name) for name in sorted(set(self.regimes))}
        enough = {name: mask for name, mask in own.items() if mask.sum() >= MIN_ROWS} or {"any": rows}
        return widths.replace(layout={str(name): covering(rest[mask]) for name, mask in enough.items()})

    def held_out_half_widths(self, widths: Widths) -> Floats:
        """Each fold's base widths come from the other folds' errors."""
        result = np.zeros(len(self.folds))
        for fold in np.unique(self.folds):
            result = np.where(
                self.folds == fold, self.half_widths(self.layout_widths(widths, self.folds != fold)), result
            )
        return result

    def rows(self) -> list[dict[str, Any]]:
        columns = zip(
            self.data.points, self.data.timed, self.data.measured.tolist(), self.predicted.tolist(), strict=True
        )
        return [
            {"id": p.id, "group": p.group, "measured": real, "predicted": ours, "unit": "ms" if timed else "tok/s/GPU"}
            for p, timed, real, ours in columns
        ]

    def accuracy(self, half_widths: Floats) -> list[Accuracy]:
        """Over all rows, by group, and by vendor where there are several."""
        groups = np.array([point.group for point in self.data.points])
        vendors = np.array([system.kernels.tags[0] for system in self.data.systems])
        masks = [("all", np.ones(len(groups), bool))]
        masks += [
            (str(n), column == n) for column in (groups, vendors) if len(set(column)) > 1 for n in sorted(set(column))
        ]
        errors = np.abs(self.predicted / self.data.measured - 1)
        faster = np.where(self.data.timed, -self.log_errors, self.log_errors)
        return [
            Accuracy(
                group=name,
                rows=mask.sum(),
                median_error=np.median(errors[mask]),
                mean_error=errors[mask].mean(),
                bias=np.expm1(np.median(faster[mask])),
                coverage=np.mean(np.abs(self.log_errors[mask]) <= half_widths[mask]),
            )
            for name, mask in masks
        ]


def covering(squares: Floats) -> float:
    """The half-width whose square covers 80% of these."""
    return round(float(np.sqrt(max(float(np.quantile(squares, COVERAGE)), 0.0))), 4)


def settings(points: list[Point]) -> tuple[Measured, ...]:
    """The widest EP of each model, GPU, engine and phase."""
    widest: dict[tuple[str, str, str, str], int] = {}
    for p in points:
        key = (p.model.name, p.gpu.name, p.engine.name, p.phase)
        widest[key] = max(widest.get(key, 1), p.ep_size)
    return tuple(
        Measured(model=m, gpu=g, engine=e, phase=phase, ep=ep) for (m, g, e, phase), ep in sorted(widest.items())
    )


def rows_in_seen_settings(data: Data, profile: Profile) -> int:
    seen = {(m.model, m.gpu, m.engine, m.phase) for m in profile.measured}
    return sum(point.layout[:4] in seen for point in data.points)


def with_profile(data: Data, profile: Profile) -> Predictions:
    novelties = [
        novelty(profile.measured, system, p.ep_size) for system, p in zip(data.systems, data.points, strict=True)
    ]
    return Predictions(data, data.predict(profile.coefficients), novelties, np.zeros(len(novelties), int))


def folds(data: Data, left_out: LeftOut, seed: int = 0) -> Ints:
    """[row]: layouts are split into five random folds; each model, GPU or engine is a fold of its own."""
    keys: list[Hashable] = [p.layout if left_out == "layout" else getattr(p, left_out).name for p in data.points]
    distinct = sorted(set(keys), key=str)
    if len(distinct) < 2:
        raise InputError(
            f"leaving a {left_out} out needs rows of at least two. Add measurements of another {left_out}."
        )
    numbers = np.random.default_rng(seed).permutation(len(distinct))
    fold_of = dict(zip(distinct, numbers % FOLDS if left_out == "layout" else numbers, strict=True))
    return np.array([fold_of[key] for key in keys])


def refits(data: Data, fold_of: Ints) -> Iterator[tuple[Flags, Profile]]:
    """Each fold's rows, with a profile fitted on all others. Fold -1 is never left out."""
    for fold in np.unique(fold_of[fold_of >= 0]):
        seen = [point for point, own in zip(data.points, fold_of, strict=True) if own != fold]
        yield fold_of == fold, Profile(coefficients=train(data, fold_of != fold), measured=settings(seen))


def cross_validate(data: Data, fold_of: Ints, tick: Tick = lambda: None) -> Predictions:
    predicted, novelties = data.measured.copy(), [Novelty({}, [])] * len(fold_of)
    for rows, profile in refits(data, fold_of):
        own = with_profile(data, profile)
        predicted[rows] = own.predicted[rows]
        novelties = [
            new if left_out else old for new, old, left_out in zip(own.novelties, novelties, rows, strict=True)
        ]
        tick()
    return Predictions(data, predicted, novelties, fold_of)
