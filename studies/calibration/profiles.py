"""Profiles from measurements: the shipped one from scratch, and a user's own as a posterior on it."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from costmodel import catalog
from costmodel.arrays import Flags, Ints
from costmodel.calibration.profile import Profile
from optimizer.progress import Progress, reporting
from studies.calibration.data import Data
from studies.calibration.error_fit import USUAL, fit_error
from studies.calibration.residuals import Residual, residuals
from studies.calibration.training import Trainer
from studies.calibration.validation import FOLDS, folds, with_evidence, with_measured

Fold = tuple[Flags, Profile]  # the observations that were left out, and a profile that was fitted on all others


def calibrate(data: Data, base: Profile) -> Profile:
    """`base`, with these rows added to the user's measurements. A measurement that is given twice counts once."""
    user_rows = dict.fromkeys([*base.own, *(residual.row for residual in residuals(data, base))])
    profile = with_measured(data, np.ones(len(data), bool), base)
    return profile.replace(own=tuple(user_rows), own_rows=base.own_rows + len(data.rows))


def from_scratch(data: Data, seed: int = 0, progress: Progress | None = None) -> Profile:
    """Coefficients from all rows, and their error from refits without each origin.

    A few origins cannot tell how others differ, so their profile has no centre, and the shipped sizes.
    """
    trainer = Trainer(data)
    every_row = np.ones(len(data), bool)
    profile = trainer.train(every_row).replace(error_sizes=catalog.profile().error_sizes)
    if len(set(data.origins)) >= FOLDS:
        fold_of = folds(data, "origin", seed)
        left_out = left_out_residuals(data, reporting(refits(trainer, fold_of), fold_of.max() + 1, progress))
        profile = with_error(data, profile, left_out)
    return with_evidence(data, every_row, profile)


def refit(trainer: Trainer, left_out: Flags) -> Fold:
    """Fits on all observations but those that are left out. The profile has no centre."""
    return left_out, with_evidence(trainer.data, ~left_out, trainer.train(~left_out).replace(error_sizes=USUAL))


def refits(trainer: Trainer, fold_of: Ints) -> Iterator[Fold]:
    return (refit(trainer, fold_of == fold) for fold in np.unique(fold_of))


def left_out_residuals(data: Data, fitted: Iterable[Fold]) -> list[Residual]:
    return [
        residual._replace(observation=np.flatnonzero(rows)[residual.observation])
        for rows, profile in fitted
        for residual in residuals(data.subset(rows), profile)
    ]


def with_error(data: Data, profile: Profile, left_out: Sequence[Residual]) -> Profile:
    centre, sizes = fit_error(left_out, [data.origins[residual.observation] for residual in left_out])
    return profile.replace(centre=centre, error_sizes=sizes)


def with_errors_of_others(data: Data, fitted: Sequence[Fold]) -> Iterator[Fold]:
    """Gives each fold of origins the centre and the sizes of the error that the other origins show."""
    left_out = left_out_residuals(data, fitted)
    for rows, profile in fitted:
        others = [residual for residual in left_out if not rows[residual.observation]]
        yield rows, with_evidence(data, ~rows, with_error(data, profile, others))
