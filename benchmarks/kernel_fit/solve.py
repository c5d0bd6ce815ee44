"""A robust fit on log time, and its error on shapes that it has not seen."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from costmodel import catalog
from costmodel.operators.collectives import LINK_SHARE
from kernel_fit.forms import Kernel, time_us
from kernel_fit.timings import FOLDS, Rows, take

OUTLIER = 0.1  # in log time; a larger error counts by its size and not by its square

# Start, least and most. No fit starts from the presets, so a second run gives the same values.
_FIXED_COST = (15.0, 0.01, 1e3)
_SHARE = (0.6, 0.05, 1.0)
_PASSES = (1.0, 0.01, 20.0)
_LINK = (150.0, 10.0, np.inf)
RANGES = {
    **dict.fromkeys(("t0_us", "low_latency_us", "normal_us", "reduce_us"), _FIXED_COST),
    **dict.fromkeys(("compute", "memory", "forwarding_share"), _SHARE),
    **dict.fromkeys(("a", "reduce_a"), _PASSES),
    **dict.fromkeys(("low_latency_gb_s", "normal_gb_s", "reduce_gb_s"), _LINK),
    "p": (2.0, 1.0, 30.0),
    "k0": (500.0, 1.0, 2e4),
    "sm_gb_s": (15.0, 1.0, 200.0),
}


class Fit(NamedTuple):
    values: dict[str, float]
    errors: NDArray[np.float64]  # the relative error of each row while its shape was held out


def _on_one_gpu(kernel: Kernel, free: Sequence[str], rows: Rows) -> NDArray[np.float64]:
    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        values = {**kernel.values, **dict(zip(free, np.exp(logs), strict=True))}
        return np.log(time_us(kernel._replace(values=values), rows) / rows["time_us"])

    start, least, most = np.array([RANGES[name] for name in free]).T
    most[np.isinf(most)] = kernel.gpu.link_gb_s * LINK_SHARE  # the cost model ignores a higher rate
    bounds = np.log(least), np.log(most)
    # Under a maximum, a term that starts as the shorter has no slope to follow. So each share also starts low.
    starts = [
        start,
        *(np.where(np.equal(free, name), start / 3, start) for name in ("compute", "memory") if name in free),
    ]
    tries = [least_squares(residuals, np.log(x), bounds=bounds, loss="soft_l1", f_scale=OUTLIER) for x in starts]
    found = min(tries, key=lambda result: result.cost)
    if idle := [name for name, slopes in zip(free, found.jac.T, strict=True) if not slopes.any()]:
        raise ValueError(f"The {kernel.family} timings of the {kernel.gpu.name} do not determine {', '.join(idle)}.")
    return np.exp(found.x)


def fit(
    family: str, dtype: str | None, timings: Mapping[str, Rows], free: Sequence[str], given: Mapping[str, float]
) -> Fit:
    """The mean of each GPU's own fit, to three digits. The errors are those of that mean, on all of the GPUs."""
    measured = [(Kernel(family, dtype, catalog.gpu(gpu), given), rows) for gpu, rows in timings.items()]

    def without(fold: int | None) -> dict[str, float]:
        if not free:
            return dict(given)
        gpu_fits = [_on_one_gpu(kernel, free, take(rows, rows["fold"] != fold)) for kernel, rows in measured]
        return {**given, **{name: float(f"{x:.3g}") for name, x in zip(free, np.mean(gpu_fits, axis=0), strict=True)}}

    errors = np.empty(0)
    for fold in range(FOLDS):
        values = without(fold)
        for kernel, rows in measured:
            ratio = time_us(kernel._replace(values=values), rows) / rows["time_us"]
            errors = np.append(errors, np.abs(ratio - 1)[rows["fold"] == fold])
    return Fit(without(None), errors)


def describe(found: Fit) -> str:
    median, p90 = np.quantile(found.errors, [0.5, 0.9])
    return f"held out {median:5.1%} / {p90:5.1%}"
