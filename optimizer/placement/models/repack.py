"""The model that repacks the busiest GPU with a few others."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from ortools.sat.python import cp_model

from costmodel.arrays import Floats
from optimizer.placement.layer import Layer
from optimizer.placement.models.cpsat import FOUND, run, total, units
from optimizer.placement.swaps import ANYWHERE, IN_NODE, PINNED, movable_range

_REPACKED_GPUS, _REPACKED_SLOTS = 4, 4


def repack(layer: Layer, seconds: float) -> float:
    """Redistribute some replicas among the busiest GPU and a few others, keeping every share as it is."""
    slots, rng = layer.slots, layer.rng
    per_gpu = len(slots) // layer.topology.gpus
    size = layer.sizes(slots)  # [window, slot]
    load = size.reshape(len(size), -1, per_gpu).sum(axis=2)
    gpus = _neighbourhood(load[rng.integers(len(load))], layer)
    loose = {gpu: (gpu * per_gpu + rng.permutation(per_gpu)[:_REPACKED_SLOTS]).tolist() for gpu in gpus}

    model = cp_model.CpModel()
    goes = {move: model.new_bool_var("") for move in _moves(layer, loose)}  # by (slot, GPU)
    for (slot, gpu), variable in goes.items():
        model.add_hint(variable, slot in loose[gpu])
    for slot in chain(*loose.values()):
        model.add_exactly_one(goes[slot, gpu] for gpu in gpus if (slot, gpu) in goes)
    elsewhere = units(np.delete(load, gpus, axis=1).max(axis=1, initial=0))
    peaks = [model.new_int_var(low, high + 1, "") for low, high in zip(elsewhere, units(load.sum(axis=1)), strict=True)]
    for gpu in gpus:
        arrivals = [slot for slot, target in goes if target == gpu]
        variables = [goes[slot, gpu] for slot in arrivals]
        model.add(sum(variables) == len(loose[gpu]))
        for expert in np.unique(slots[arrivals]):
            model.add_at_most_one(goes[slot, gpu] for slot in arrivals if slots[slot] == expert)
        staying = units(load[:, gpu] - size[:, loose[gpu]].sum(axis=1)).tolist()
        for window, peak in enumerate(peaks):
            model.add(staying[window] + total(variables, units(size[window, arrivals]).tolist()) <= peak)
    if layer.limit:
        copies = layer.copies()
        spent = int(np.delete(copies[layer.gpu_of, slots], list(chain(*loose.values()))).sum())
        costs = [int(copies[gpu, slots[slot]]) for slot, gpu in goes]
        model.add(spent + total(list(goes.values()), costs) <= layer.limit.most)
    model.minimize(sum(peaks))

    solver, status, work = run(model, seconds, cp_model_presolve=False, linearization_level=0)
    if status in FOUND:
        better = slots.copy()
        for gpu in gpus:
            better[loose[gpu]] = [slots[slot] for slot, to in goes if to == gpu and solver.value(goes[slot, gpu])]
        layer.offer(better)
    return work


def _moves(layer: Layer, loose: dict[int, list[int]]) -> Iterator[tuple[int, int]]:
    """Each loose slot with each GPU that its replica may end on."""
    freedom, per_node = movable_range(layer.slots[None], layer.topology)[0], layer.topology.gpus_per_node
    for gpu in loose:
        staying = set(layer.slots[np.setdiff1d(np.flatnonzero(layer.gpu_of == gpu), loose[gpu])])
        for home, slots in loose.items():
            needed = PINNED if home == gpu else IN_NODE if home // per_node == gpu // per_node else ANYWHERE
            yield from ((slot, gpu) for slot in slots if freedom[slot] >= needed and layer.slots[slot] not in staying)


def _neighbourhood(load: Floats, layer: Layer) -> list[int]:
    """The busiest GPU and a few others that it may trade with, more often light ones."""
    busiest, per_node = int(load.argmax()), layer.topology.gpus_per_node
    others = np.array([gpu for gpu in np.argsort(load, kind="stable") if gpu != busiest], dtype=np.int64)
    if layer.topology.node_limited:
        others = others[others // per_node == busiest // per_node]
    order = np.argsort((np.arange(len(others)) + 4) * layer.rng.exponential(size=len(others)))
    return [busiest, *others[order[: _REPACKED_GPUS - 1]].tolist()]
