"""How many replicas each expert gets."""

import numpy as np

from costmodel.arrays import Floats, Ints
from optimizer.placement.dispatch import tally

_PACKS_WELL = 0.55  # replicas heavier than this share of the mean GPU's load are hard to pack evenly


def apportion(load: Floats, redundant: int, most: int) -> Ints:
    """The counts, at most `most` each, that make the heaviest replica lightest: [layer, expert] -> [layer, expert].

    Each extra replica goes to the expert with the largest load per replica, as in D'Hondt's method.
    """
    experts = load.shape[1]
    if redundant == 0:
        return np.ones(load.shape, dtype=np.int64)
    by_load = np.argsort(-load, axis=1, kind="stable")
    rank, divisor = claims(experts, redundant, most - 1)
    quotients = np.take_along_axis(load, by_load, axis=1)[:, rank] / divisor
    granted = rank[np.argpartition(-quotients, redundant - 1, axis=1)[:, :redundant]]
    return 1 + tally(np.take_along_axis(by_load, granted, axis=1), experts)


def dividing(load: Floats, counts: Ints, gpus: int) -> Ints:
    """Nearby counts that divide the number of GPUs, in the layers that can afford them: [layer, expert].

    Nearest dispatch assigns whole senders to replicas, so only such counts share without a remainder.
    """
    if gpus % 2:
        return counts
    divisors = np.flatnonzero(gpus % np.arange(1, gpus + 1) == 0) + 1
    ideal = load / (load / counts).max(axis=1, keepdims=True)
    rounded = np.where(counts > 2, divisors[np.searchsorted(np.sqrt(divisors[1:] * divisors[:-1]), ideal)], 1)
    # What is left over goes to second replicas of the heaviest other experts.
    left = counts.sum(axis=1, keepdims=True) - rounded.sum(axis=1, keepdims=True)
    rank = np.argsort(np.argsort(np.where(rounded > 1, np.inf, -load), axis=1, kind="stable"), axis=1)
    rounded += (rank < left) & (rounded == 1)
    affordable = (rounded.sum(axis=1) == counts.sum(axis=1)) & ((load / rounded).max(axis=1) <= _PACKS_WELL)
    return np.where(affordable[:, None], rounded, counts)


def heaviest_replica(descending: Floats, redundant: int) -> Floats:
    """The least that the heaviest replica can weigh, from sorted loads: [..., expert] -> [...]."""
    rank, divisor = claims(descending.shape[-1], redundant + 1, redundant + 1)
    return -np.partition(descending[..., rank] / -divisor, redundant, axis=-1)[..., redundant]


def claims(experts: int, extra: int, most: int) -> tuple[Ints, Ints]:
    """The (rank, divisor) pairs that can be among the `extra` largest quotients: those with few ahead of them."""
    each = np.minimum(extra // np.arange(1, experts + 1), most)
    rank = np.repeat(np.arange(experts), each)
    return rank, 1 + np.arange(len(rank)) - np.repeat(np.cumsum(each) - each, each)
