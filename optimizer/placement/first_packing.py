"""A first packing: replicas go, heaviest first, to the lightest GPU with room."""

import numpy as np

from costmodel.arrays import Floats, Ints
from optimizer.placement.topology import Topology

# What keeps a replica off a GPU, by rising weight. Loads are in units of about one GPU.
_UNEVEN, _TWICE, _FULL = 1e5, 1e7, np.inf


def first_packing(load: Floats, counts: Ints, topology: Topology) -> Ints:
    """A valid placement with these replica counts: [layer, expert] -> [layer, slot]."""
    layers = len(load)
    size = load / counts
    by_size = np.argsort(-size, axis=1, kind="stable")
    queue = np.repeat(by_size.ravel(), np.take_along_axis(counts, by_size, axis=1).ravel()).reshape(layers, -1)
    if topology.gpus == 1:
        return queue
    few_slots = queue.shape[1] <= 2 * topology.gpus
    held = _fold(queue, topology) if few_slots else _lightest_first(queue, size, counts, topology)
    for layer in np.flatnonzero((np.diff(np.sort(held, axis=-1)) == 0).any(axis=(1, 2))):
        _separate(held[layer], size[layer])
    return held.reshape(layers, -1)


def _fold(queue: Ints, topology: Topology) -> Ints:
    """Pairs heaviest with lightest, the best pairing there is. Neighbours in the queue land on different nodes."""
    gpus = topology.gpus
    halves = [queue[:, :gpus], queue[:, : gpus - 1 : -1]][: queue.shape[1] // gpus]
    return np.stack(halves, axis=-1)[:, np.arange(gpus).reshape(-1, topology.nodes).T.ravel()]


def _lightest_first(queue: Ints, size: Floats, counts: Ints, topology: Topology) -> Ints:
    """Gives each replica to the lightest GPU, in all layers together: [layer, replica] -> [layer, gpu, slot]."""
    layers, replicas = queue.shape
    gpus = topology.gpus
    sizes = np.take_along_axis(size, queue, axis=1).T
    again = np.diff(queue, prepend=-1).T == 0  # an expert's replicas follow one another
    # Nearest dispatch shares evenly when an expert's replicas each have a node to themselves, or all share one.
    count = np.take_along_axis(counts, queue, axis=1).T
    node_penalty = np.where((topology.nodes < count) & (count <= topology.gpus_per_node), -_UNEVEN, _UNEVEN)

    fill = np.zeros(replicas // gpus + 1)
    fill[-1] = _FULL
    first_gpu = np.arange(layers) * gpus
    load = np.zeros(layers * gpus)
    used = np.zeros(layers * gpus, dtype=np.int64)
    penalty = np.zeros((layers, gpus))
    chosen = np.empty((replicas, layers), dtype=np.int64)
    for step, repeats in enumerate(again.any(axis=1).tolist()):
        cost = load.reshape(layers, gpus)
        if repeats:
            last = chosen[step - 1]
            penalty.ravel()[last] += _TWICE
            if not topology.shares_evenly:
                per_node = topology.gpus_per_node
                penalty.reshape(-1, per_node)[last // per_node] += node_penalty[step, :, None]
            penalty[~again[step]] = 0
            cost = cost + penalty
        elif step and again[step - 1].any():
            penalty[:] = 0
        gpu = chosen[step] = cost.argmin(axis=1) + first_gpu
        taken = used[gpu] = used[gpu] + 1
        load[gpu] += sizes[step] + fill[taken]
    by_gpu = np.argsort((chosen - first_gpu).T.astype(np.int16), axis=1, kind="stable")  # short keys get a radix sort
    return np.take_along_axis(queue, by_gpu, axis=1).reshape(layers, gpus, -1)


def _separate(held: Ints, size: Floats) -> None:
    """Swap second copies on a GPU, in place, for replicas of similar size elsewhere: held is [gpu, slot]."""
    while True:
        held.sort(axis=1)
        second = np.diff(held, prepend=-1) == 0
        if not second.any():
            return
        gpu, slot = np.argwhere(second)[0]
        expert = held[gpu, slot]
        # Taking another GPU's second copy is progress too, and one of the two kinds of swap always exists.
        allowed = (held != expert).all(axis=1, keepdims=True) & (second | ~np.isin(held, held[gpu]))
        other = np.where(allowed, abs(size[held] - size[expert]), np.inf).argmin()
        held[gpu, slot], held.flat[other] = held.flat[other], expert
