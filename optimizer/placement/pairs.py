"""Two slots per GPU. The best pairing is heaviest with lightest, so the replica counts decide everything.

Greedy counts spend every redundant slot on heavy experts. It often pays to spend some on light ones instead, whose
slivers make partners for the heavy replicas that remain.
"""

import numpy as np

from costmodel.arrays import Floats, Ints
from optimizer.placement.dispatch import tally

_TRIED = 32  # transfers per layer and round
_SHARPNESS = (100, 800)  # the soft maximum's sharpness in the first round and in the last
_HEAT = 0.15  # lets a long search climb out of a local optimum


def recount(load: Floats, counts: Ints, gpus: int, rounds: int, rng: np.random.Generator) -> Ints:
    """Better counts by local search, each step passing one replica to another expert: [layer, expert]."""
    layers, experts = load.shape
    rows = np.arange(layers)[:, None]
    load = (load + 1e-12).astype(np.float32)  # a whole node may be idle
    held = np.repeat(np.tile(np.arange(experts), layers), counts.ravel()).reshape(layers, -1)
    best, best_peak = counts.copy(), np.full(layers, np.inf)
    heat = _HEAT * min(1, rounds / 400)
    for sharpness in np.geomspace(*_SHARPNESS, rounds).tolist():
        counts = tally(held, experts)
        slot, taker = _transfers(load, counts, held, rng)
        giver = held[rows, slot]
        # The first transfer of each layer changes nothing, and so stands in for those that are not allowed.
        idle = (giver == taker) | (counts[rows, taker] == gpus) | (counts[rows, giver] == 1) | (np.arange(_TRIED) == 0)
        taker = np.where(idle, giver, taker)
        given = load[rows, giver] / (counts[rows, giver] - ~idle).astype(np.float32)
        taken = load[rows, taker] / (counts[rows, taker] + ~idle).astype(np.float32)

        sizes = np.repeat((load / counts.astype(np.float32))[rows, held][:, None], _TRIED, axis=1)
        short = held.astype(np.int16)[:, None]
        np.copyto(sizes, given[..., None], where=short == giver.astype(np.int16)[..., None])
        np.copyto(sizes, taken[..., None], where=short == taker.astype(np.int16)[..., None])
        sizes[rows, np.arange(_TRIED), slot] = taken
        sizes.sort(axis=-1)
        pairs = sizes[..., :gpus] + sizes[..., : gpus - 1 : -1]
        peak = pairs.max(axis=-1)
        excess = np.maximum(sharpness * (pairs / peak[..., None] - 1), -30)
        soft = np.log(peak) + np.log(np.exp(excess).sum(axis=-1)) / sharpness

        for layer in np.flatnonzero(peak.min(axis=1) < best_peak):
            choice = peak[layer].argmin()
            best[layer], best_peak[layer] = counts[layer], peak[layer, choice]
            best[layer, giver[layer, choice]] -= 1
            best[layer, taker[layer, choice]] += 1
        choice = (soft - heat / sharpness * rng.gumbel(size=soft.shape)).argmin(axis=1)[:, None]
        held[rows, slot[rows, choice]] = taker[rows, choice]
    return best


def _transfers(load: Floats, counts: Ints, held: Ints, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Random (slot to give up, expert to take it), leaning to givers that stay light and to extreme takers."""
    layers, experts = load.shape
    rows = np.arange(layers)[:, None]
    after_giving = np.where(counts > 1, load / np.maximum(counts - 1, 1), np.inf)
    givers = np.argsort(after_giving, axis=1, kind="stable")
    giver = givers[rows, (rng.random((layers, _TRIED)) ** 2 * (counts > 1).sum(axis=1, keepdims=True)).astype(int)]
    slot = np.empty_like(counts)
    slot[rows, held] = np.arange(held.shape[1])
    rank = (rng.beta(0.3, 0.3, (layers, _TRIED)) * experts).astype(int).clip(max=experts - 1)
    return slot[rows, giver], np.argsort(load / counts, axis=1, kind="stable")[rows, rank]
