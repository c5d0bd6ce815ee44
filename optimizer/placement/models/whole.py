"""The exact model, for small layers and for routing groups on nodes."""

from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from ortools.sat.python import cp_model

from costmodel.arrays import Flags, Ints
from optimizer.placement.dispatch import shares
from optimizer.placement.layer import SCALE, TOLERANCE, Layer, holdings, units
from optimizer.placement.models.cpsat import FOUND, run, total


def whole_layer(layer: Layer, seconds: float) -> float:
    """Each expert chooses the set of GPUs that hold it, which fixes its shares under either dispatch rule."""
    topology = layer.topology
    windows, experts = layer.loads.shape
    sets = _gpu_sets(layer)
    share = shares(np.where(sets, 0, 1 + np.arange(topology.gpus)), topology) * sets  # [set, gpu]
    model = cp_model.CpModel()
    chooses = np.array([[model.new_bool_var("") for _ in sets] for _ in range(experts)])  # [expert, set]
    every = chooses.ravel().tolist()
    current = (holdings(layer.slots, topology.gpus, experts).T[:, None] == sets).all(axis=2)
    for variable, value in zip(every, current.ravel().tolist(), strict=True):
        model.add_hint(variable, value)
    for options in chooses:
        model.add_exactly_one(options.tolist())

    peaks = [model.new_int_var(0, int(units(window.sum())) + 1, "") for window in layer.loads]
    for gpu in range(topology.gpus):
        model.add(sum(chooses[:, sets[:, gpu]].flat) == topology.slots_per_gpu(experts))
        for window, peak in zip(layer.loads, peaks, strict=True):
            model.add(total(every, units(np.outer(window, share[:, gpu])).ravel().tolist()) <= peak)
    if topology.node_limited:
        _keep_groups_together(model, chooses, sets.argmax(axis=1) // topology.gpus_per_node, layer)
    if layer.limit:
        model.add(total(every, (layer.copies().T @ sets.T).ravel().tolist()) <= layer.limit.most)
    model.add(sum(peaks) >= int(layer.floor * SCALE * windows))
    model.minimize(sum(peaks))

    solver, status, work = run(model, seconds, relative_gap_limit=TOLERANCE / 4)
    if status in FOUND:
        chosen = np.reshape([solver.value(variable) for variable in every], chooses.shape).argmax(axis=1)
        layer.offer(np.nonzero(sets[chosen].T)[1])
        layer.rule_out(solver.best_objective_bound / SCALE / windows, everywhere=layer.limit is None)
    return work


def _gpu_sets(layer: Layer) -> Flags:
    """Every set of GPUs that may hold one expert: [set, gpu]."""
    topology = layer.topology
    width = topology.gpus_per_node if topology.node_limited else topology.gpus
    sets = [
        gpus
        for first in range(0, topology.gpus, width)
        for size in range(1, min(width, topology.redundant + 1) + 1)
        for gpus in combinations(range(first, first + width), size)
    ]
    return np.array([np.isin(np.arange(topology.gpus), gpus) for gpus in sets])


def _keep_groups_together(
    model: cp_model.CpModel, chooses: NDArray[np.object_], node_of_set: Ints, layer: Layer
) -> None:
    groups = layer.topology.groups or 1
    nodes = layer.topology.nodes
    for node in range(nodes):
        hosts = [model.new_bool_var("") for _ in range(groups)]
        model.add(sum(hosts) == groups // nodes)
        for expert, options in enumerate(chooses):
            model.add(sum(options[node_of_set == node]) == hosts[expert * groups // len(chooses)])
