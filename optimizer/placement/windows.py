"""Expert loads as the search sees them: every window counts equally, and there are few of them."""

import numpy as np

from costmodel.arrays import Floats

SYNTHETIC_SIGMA = 0.65  # the standard deviation of the log of DeepSeek-V3's recorded loads within a layer
MAX_WINDOWS = 12


def synthetic_loads(layers: int, experts: int, seed: int = 0) -> Floats:
    """Made-up loads as skewed as recorded ones: [1, layer, expert]."""
    return np.random.default_rng(seed).lognormal(sigma=SYNTHETIC_SIGMA, size=(1, layers, experts))


def normalised(loads: Floats, gpus: int) -> Floats:
    """Loads in units of the mean GPU, so that the busiest GPU, averaged over windows, is a layer's imbalance.

    A window in which a layer saw no token stays zero, and the others make up its weight. A layer that never saw one
    counts as uniform.
    """
    loads = np.where(loads.any(axis=(0, 2), keepdims=True), loads, 1.0).astype(np.float64, copy=False)
    totals = loads.sum(axis=-1, keepdims=True)
    used = totals > 0
    return loads / np.where(used, totals, 1) * (gpus / used.mean(axis=0))


def merged(loads: Floats) -> Floats:
    """Neighbouring normalised windows added up until at most MAX_WINDOWS remain.

    The peak of a sum is at most the sum of the peaks, so a bound on the merged windows holds for the original ones.
    """
    windows = len(loads)
    if windows <= MAX_WINDOWS:
        return loads
    starts = np.arange(MAX_WINDOWS) * windows // MAX_WINDOWS
    return np.add.reduceat(loads, starts) * (MAX_WINDOWS / windows)


def condensed(loads: Floats) -> Floats:
    """Counts with their windows merged once, for a caller that will try many topologies on them."""
    return merged(normalised(loads, 1))


def cautious(loads: Floats) -> Floats:
    """One load per expert that allows for its swings: [window, layer, expert] -> [layer, expert]."""
    return loads[0] if len(loads) == 1 else loads.mean(axis=0) + loads.std(axis=0) / 2
