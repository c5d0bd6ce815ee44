"""The model that repacks the busiest GPU with a few others."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from costmodel.arrays import Floats
from optimizer.placement.integers import SECONDS_PER_UNIT, IntegerProgram, values
from optimizer.placement.layer import Layer, units
from optimizer.placement.swaps import ANYWHERE, IN_NODE, PINNED, movable_range

_REPACKED_GPUS, _REPACKED_SLOTS = 4, 4
_BUILDING_S = 7e-3


def repack(layer: Layer, seconds: float) -> float:
    """Redistribute some replicas among the busiest GPU and a few others, keeping every share. Returns its seconds."""
    slots = layer.slots
    rng = layer.rng
    per_gpu = len(slots) // layer.topology.gpus
    size = layer.sizes(slots)  # [window, slot]
    load = size.reshape(len(size), -1, per_gpu).sum(axis=2)
    gpus = _neighbourhood(load[rng.integers(len(load))], layer)
    loose = {gpu: (gpu * per_gpu + rng.permutation(per_gpu)[:_REPACKED_SLOTS]).tolist() for gpu in gpus}

    program = IntegerProgram()
    goes = {move: program.integer(1) for move in _moves(layer, loose)}  # by (slot, GPU)
    program.hint(goes.values(), (slot in loose[gpu] for slot, gpu in goes))
    for slot in chain(*loose.values()):
        program.add(sum(goes[slot, gpu] for gpu in gpus if (slot, gpu) in goes) == 1)
    elsewhere = units(np.delete(load, gpus, axis=1).max(axis=1, initial=0)).tolist()
    rises = [program.integer(most) for most in units(load.sum(axis=1)).tolist()]  # each window's peak over `elsewhere`
    unit_sizes = units(size).tolist()
    for gpu in gpus:
        arrivals = [slot for slot, target in goes if target == gpu]
        program.add(sum(goes[slot, gpu] for slot in arrivals) == len(loose[gpu]))
        for expert in np.unique(slots[arrivals]):
            program.add(sum(goes[slot, gpu] for slot in arrivals if slots[slot] == expert) <= 1)
        staying = units(load[:, gpu] - size[:, loose[gpu]].sum(axis=1)).tolist()
        for window, sizes in enumerate(unit_sizes):
            arriving = sum(sizes[slot] * goes[slot, gpu] for slot in arrivals)
            program.add(staying[window] + arriving <= elsewhere[window] + rises[window])
    if layer.limit:
        copies = layer.copies()
        spent = int(np.delete(copies[layer.gpu_of, slots], list(chain(*loose.values()))).sum())
        program.add(sum(goes[slot, gpu] for slot, gpu in goes if copies[gpu, slots[slot]]) <= layer.limit.most - spent)

    if program.maximize(-sum(rises), (seconds - _BUILDING_S) / SECONDS_PER_UNIT, "linearization_level: 0"):
        better = slots.copy()
        chosen = values(goes)
        for gpu in gpus:
            better[loose[gpu]] = [slots[slot] for slot, to in chosen if to == gpu]
        layer.offer(better)
    return _BUILDING_S if program.proved else seconds


def _moves(layer: Layer, loose: dict[int, list[int]]) -> Iterator[tuple[int, int]]:
    """Each loose slot with each GPU that its replica may end on."""
    freedom = movable_range(layer.slots[None], layer.topology)[0]
    per_node = layer.topology.gpus_per_node
    for gpu in loose:
        staying = set(layer.slots[np.setdiff1d(np.flatnonzero(layer.gpu_of == gpu), loose[gpu])])
        for home, slots in loose.items():
            if home == gpu:
                needed = PINNED
            elif home // per_node == gpu // per_node:
                needed = IN_NODE
            else:
                needed = ANYWHERE
            yield from ((slot, gpu) for slot in slots if freedom[slot] >= needed and layer.slots[slot] not in staying)


def _neighbourhood(load: Floats, layer: Layer) -> list[int]:
    """The busiest GPU and a few others that it may trade with, more often light ones."""
    busiest = int(load.argmax())
    per_node = layer.topology.gpus_per_node
    others = np.array([gpu for gpu in np.argsort(load, kind="stable") if gpu != busiest], dtype=np.int64)
    if layer.topology.node_limited:
        others = others[others // per_node == busiest // per_node]
    order = np.argsort((np.arange(len(others)) + 4) * layer.rng.exponential(size=len(others)))
    return [busiest, *others[order[: _REPACKED_GPUS - 1]].tolist()]
