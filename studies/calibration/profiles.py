"""Profiles from measurements: the shipped one from scratch, and a user's own as a pull on it."""

import numpy as np

from costmodel.calibration.evidence import CALIBRATED, NEW_CLUSTER
from costmodel.calibration.profile import Profile, Widths
from optimizer.progress import Progress, reporting
from studies.calibration.data import Data
from studies.calibration.fit import Fit, weights
from studies.calibration.training import Trainer
from studies.calibration.validation import FOLDS, cross_validate, folds, refits, with_evidence

# How far one cluster may differ from the public measurements in logs. Most of it is taken as overall pace.
CLUSTER_SPREAD = {
    "all": 0.4,
    "latency": 0.15,
    "compute": 0.1,
    "memory": 0.1,
    "fused": 0.15,
    "grouped": 0.15,
    "attention": 0.15,
    "host": 0.3,
    "exchange_transfer": 0.15,
    "interruption": 0.25,
    "handoff": 0.5,
    "burst": 0.7,
}
OWN_WEIGHT = 4  # of a user's row, against a public one
PHASE_SPREAD = 0.1  # between decode and aggregated instances

# The proportions are assumed, since there are too few origins to fit each term. One factor on all of them is fitted.
WIDTH_PROPORTIONS = Widths(
    layout={NEW_CLUSTER: 0.16, CALIBRATED: 0.1},
    model=0.15,
    gpu=0.1,
    engine=0.15,
    phase=0.15,
    fabric=0.15,
    path=0.2,
    ep_doubling=0.07,
    untimed=0.25,
)


def calibrate(data: Data, base: Profile) -> Profile:
    """`base`, with offsets for each GPU and engine that was measured, prefill's separately. Others stay as they are."""
    spreads: dict[str, float] = {}
    for system in (points.system for points in data.batches):
        scope = "+".join([*system.traits["gpu"], *system.traits["engine"]])
        work = "+".join([scope, *(system.traits["work"] or [system.phase])])  # aggregated steps are mostly decode steps
        spreads |= {f"{target}@{work}": spread for target, spread in CLUSTER_SPREAD.items()}
        spreads.setdefault(f"all@{scope}+{system.phase}", PHASE_SPREAD)
    every_row = np.ones(len(data), bool)
    fit = Fit(data, OWN_WEIGHT * weights(data, every_row), spreads, with_evidence(data, every_row, base, own=True))
    fit.run(2, robust=False)  # or rows that all lie far from the model would count as outliers
    fit.run(6)
    return with_evidence(data, every_row, fit.profile, own=True).replace(own_rows=base.own_rows + len(data.rows))


def from_scratch(data: Data, seed: int = 0, progress: Progress | None = None) -> Profile:
    """Coefficients from all rows, and intervals from refits without each origin; with few origins, without layouts."""
    trainer, every_row = Trainer(data), np.ones(len(data), bool)
    fold_of = folds(data, "origin" if len(set(data.origins)) >= FOLDS else "layout", seed)
    left_out = cross_validate(data, reporting(refits(trainer, fold_of, WIDTH_PROPORTIONS), fold_of.max() + 1, progress))
    widths = left_out.scaled_widths(WIDTH_PROPORTIONS, every_row)
    return with_evidence(data, every_row, trainer.train(every_row).replace(widths=widths))
