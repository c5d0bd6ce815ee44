"""The model that repacks the busiest GPU with a few others."""

from collections import defaultdict

import numpy as np
from ortools.sat.python import cp_model

from optimizer.placement.layer import Layer
from optimizer.placement.models.cpsat import FOUND, run, total, units
from optimizer.placement.swaps import ANYWHERE, IN_NODE, reach
from optimizer.placement.topology import Floats

_REPACKED_GPUS, _REPACKED_SLOTS = 4, 4


def repack(layer: Layer, seconds: float) -> float:
    """Deal some replicas of the busiest GPU and a few others out again among them, keeping every share as it is."""
    topology, slots, rng = layer.topology, layer.slots, layer.rng
    size = layer.sizes(slots)  # [window, slot]
    load = size.reshape(len(size), topology.gpus, -1).sum(axis=2)
    gpus = _neighbourhood(load[rng.integers(len(load))], layer)
    per_gpu = len(slots) // topology.gpus
    loose = np.concatenate([gpu * per_gpu + rng.permutation(per_gpu)[:_REPACKED_SLOTS] for gpu in gpus])
    fixed = np.setdiff1d(np.arange(len(slots)), loose)
    freedom, copies = reach(slots[None], topology)[0], layer.copies()

    model = cp_model.CpModel()
    goes: dict[tuple[int, int], cp_model.IntVar] = {}  # by (slot, GPU)
    for slot in loose:
        home = layer.gpu_of[slot]
        for gpu in gpus:
            near = gpu // topology.gpus_per_node == home // topology.gpus_per_node
            taken = slots[slot] in slots[fixed[layer.gpu_of[fixed] == gpu]]
            if gpu == home or (freedom[slot] >= (IN_NODE if near else ANYWHERE) and not taken):
                goes[slot, gpu] = model.new_bool_var("")
                model.add_hint(goes[slot, gpu], bool(gpu == home))
        model.add_exactly_one(goes[slot, gpu] for gpu in gpus if (slot, gpu) in goes)

    elsewhere = np.delete(load, gpus, axis=1).max(axis=1, initial=0)
    peaks = [
        model.new_int_var(low, high + 1, "")
        for low, high in zip(units(elsewhere), units(load.sum(axis=1)), strict=True)
    ]
    for gpu in gpus:
        arrivals = [slot for slot in loose if (slot, gpu) in goes]
        variables = [goes[slot, gpu] for slot in arrivals]
        model.add(sum(variables) == len(loose) // len(gpus))
        by_expert = defaultdict(list)
        for slot, variable in zip(arrivals, variables, strict=True):
            by_expert[slots[slot]].append(variable)
        for same in by_expert.values():
            model.add_at_most_one(same)
        base = units(size[:, fixed[layer.gpu_of[fixed] == gpu]].sum(axis=1))
        for window, peak in enumerate(peaks):
            model.add(total(variables, units(size[window, arrivals]).tolist()) + int(base[window]) <= peak)
    if layer.limit:
        spent = int(copies[layer.gpu_of[fixed], slots[fixed]].sum())
        costs = [int(copies[gpu, slots[slot]]) for slot, gpu in goes]
        model.add(total(list(goes.values()), costs) <= layer.limit.most - spent)
    model.minimize(sum(peaks))

    solver, status, work = run(model, seconds, cp_model_presolve=False, linearization_level=0)
    if status in FOUND:
        better = slots.copy()
        better[loose] = [
            slots[slot] for gpu in gpus for slot in loose if (slot, gpu) in goes and solver.value(goes[slot, gpu])
        ]
        layer.offer(better)
    return work


def _neighbourhood(load: Floats, layer: Layer) -> list[int]:
    """The busiest GPU and a few others that it may trade with, more often light ones."""
    busiest, per_node = int(load.argmax()), layer.topology.gpus_per_node
    others = np.array([gpu for gpu in np.argsort(load, kind="stable") if gpu != busiest], dtype=np.int64)
    if layer.topology.node_limited:
        others = others[others // per_node == busiest // per_node]
    order = np.argsort((np.arange(len(others)) + 4) * layer.rng.exponential(size=len(others)))
    return [busiest, *others[order[: _REPACKED_GPUS - 1]].tolist()]
