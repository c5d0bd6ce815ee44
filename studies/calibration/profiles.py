"""Profiles from measurements: the shipped one from scratch, and a user's own as a pull on it."""

from itertools import count

import numpy as np

from costmodel.calibration.profile import Profile, Widths
from optimizer.progress import Progress
from studies.calibration.fit import Data, Fit
from studies.calibration.training import train
from studies.calibration.validation import covering, cross_validate, folds, settings

# How far one cluster may differ from the public measurements, in logs. Most of a difference is taken as overall pace.
CLUSTER_SPREAD = {
    "all": 0.4,
    "latency": 0.2,
    "compute": 0.12,
    "memory": 0.12,
    "fused": 0.15,
    "grouped": 0.15,
    "attention": 0.2,
    "host": 0.4,
    "exchange_transfer": 0.15,
    "interruption": 0.25,
}
PHASE_SPREAD = 0.1
MIN_WIDENING = 0.05  # assumed: something new is never as sure as something measured


def calibrate(data: Data, base: Profile) -> Profile:
    """`base`, with offsets for each GPU and engine that was measured. Others stay as they are."""
    spreads: dict[str, float] = {}
    for system in (batch.system for batch in data.batches):
        scope = "+".join([*system.traits["gpu"], *system.traits["engine"]])
        spreads |= {f"{target}@{scope}": spread for target, spread in CLUSTER_SPREAD.items()}
        spreads[f"all@{scope}+{system.phase}"] = PHASE_SPREAD
    fit = Fit(data, data.weights(np.ones(len(data.points), bool)), spreads, base.coefficients)
    fit.run(15)
    measured = tuple(dict.fromkeys([*base.measured, *settings(list(data.points))]))
    return base.replace(coefficients=fit.rounded(), measured=measured, own_rows=base.own_rows + len(data.points))


def from_scratch(data: Data, seed: int = 0, progress: Progress = lambda done, total: None) -> Profile:
    """Coefficients from all rows, and each width from refits that left out what it stands for."""
    splits = {term: folds(data, term, seed) for term in ("layout", "model", "gpu", "engine")}
    wide = np.array([point.ep_size > 2 * point.gpu.gpus_per_node for point in data.points])
    if wide.any() and not wide.all():
        splits["ep_doubling"] = np.where(wide, 0, -1)
    done, total = count(1), sum(fold_of.max() + 1 for fold_of in splits.values())
    results = {
        term: cross_validate(data, fold_of, lambda: progress(next(done), total)) for term, fold_of in splits.items()
    }

    by_layout, every_row = results.pop("layout"), np.ones(len(data.points), bool)
    base = by_layout.half_widths(by_layout.layout_widths(Widths(), every_row))
    further = {}
    for term, result in results.items():
        times = np.array([far.terms.get(term, 0.0) for far in result.novelties])
        excess = (result.log_errors**2 - base**2)[times > 0] / times[times > 0]
        further[term] = max(covering(excess), MIN_WIDENING)
    widths = by_layout.layout_widths(Widths().replace(**further), every_row)
    return Profile(coefficients=train(data, every_row), measured=settings(list(data.points)), widths=widths)
