"""Improves a running placement while copying few experts' weights."""

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.errors import Infeasible
from optimizer.placement.bounds import layer_bounds
from optimizer.placement.descent import descend, without_second_copies
from optimizer.placement.dispatch import peaks
from optimizer.placement.layer import TOLERANCE, Layer, MoveLimit, holdings
from optimizer.placement.search import Packing, percent, prepared, solve
from optimizer.placement.solver import refine
from optimizer.placement.topology import Topology
from optimizer.placement.validity import second_copies
from optimizer.placement.windows import normalised
from optimizer.progress import Progress

LEAST_GAIN = 0.001  # no weights are copied for a smaller fall in imbalance, in a layer or over all of them
_SHARPNESS = 5


def rebalance(
    loads: Floats,
    running: Ints,
    topology: Topology,
    max_moves: int,
    *,
    time_limit: float,
    seed: int = 0,
    progress: Progress | None = None,
) -> Packing:
    """The best placement found that differs from `running`, [layer, slot], in at most `max_moves` slots per layer.

    `running` may hold an expert twice on a GPU, as EPLB's placements do; the first moves go to mending that.
    """
    windows = prepared(loads, topology)
    report = percent(progress)
    max_moves = min(max_moves, running.shape[1])
    needed = int(second_copies(running, topology).sum(axis=1).max())
    if needed > max_moves:
        raise Infeasible(
            f"the running placement holds experts twice on a GPU, and mending its worst layer takes {needed} "
            f"{'moves' if needed > 1 else 'move'}. Give --max-moves {needed} or more."
        )
    # With moves to spare a fresh placement may be in reach, and only that can take a group to another node.
    fresh = solve(loads, topology, time_limit=0, seed=seed).slots if 2 * max_moves > running.shape[1] else None

    layers = []
    for row, bound in enumerate(layer_bounds(windows, topology)):
        limit = MoveLimit(running[row], max_moves)
        rng = np.random.default_rng([seed, row])
        valid = without_second_copies(Layer(windows[:, row], running[row], bound, topology, rng, limit))
        layer = Layer(windows[:, row], valid, bound, topology, rng, limit)
        descend(layer, valid, limit.steps, _SHARPNESS)
        if fresh is not None:
            in_reach = layer.copies()[layer.gpu_of, fresh[row]].sum() <= max_moves
            if in_reach and layer.peak_of(fresh[row]) < layer.peak * (1 - 10 * TOLERANCE):
                layer.offer(fresh[row])
        layers.append(layer)
        report((row + 1) / len(running) / 2)
    refine(layers, time_limit if max_moves else 0, lambda share: report((1 + share) / 2))
    report(1)
    _undo_small_gains(layers, normalised(loads, topology.gpus), topology)
    slots = np.array([_aligned(layer, before) for layer, before in zip(layers, running, strict=True)])
    return Packing.scored(loads, slots, np.array([layer.bound for layer in layers]), topology)


def _undo_small_gains(layers: list[Layer], loads: Floats, topology: Topology) -> None:
    before, after = np.array([layer.first for layer in layers]), np.array([layer.slots for layer in layers])
    gains = peaks(loads, before, topology) - peaks(loads, after, topology)
    gains[gains < LEAST_GAIN] = 0
    for layer, gain in zip(layers, gains, strict=True):
        if not gain or gains.mean() < LEAST_GAIN:
            layer.slots = layer.first


def _aligned(layer: Layer, running: Ints) -> Ints:
    """The layer's placement, ordered within each GPU so that an expert that stays on it keeps its slot."""
    gpu = layer.gpu_of
    topology = layer.topology
    stays = holdings(layer.slots, topology.gpus, layer.experts)[gpu, running]
    stays &= ~second_copies(running[None], topology)[0]
    slots = running.copy()
    slots[~stays] = layer.slots[layer.copies()[gpu, layer.slots] == 1]
    return slots
