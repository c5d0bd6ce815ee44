"""The CP-SAT models. One model of every replica on every GPU is hopeless at real sizes, so each takes a small part.

Each works on one layer for at most `seconds`, and returns the seconds that it took. Those are counted from the
model's size and CP-SAT's deterministic time, never from a clock, so that runs repeat.
"""

from collections import defaultdict
from itertools import combinations, groupby

import numpy as np
from ortools.sat.python import cp_model

from optimizer.placement.deal import deal
from optimizer.placement.dispatch import shares
from optimizer.placement.layer import TOLERANCE, Layer, holdings
from optimizer.placement.swaps import ANYWHERE, IN_NODE, reach
from optimizer.placement.topology import Floats, Ints

_SCALE = 1e6  # integer units per mean GPU; rounding down keeps the bounds true
_SECONDS_PER_UNIT = 3.0  # of CP-SAT's deterministic time, on a current core
_SECONDS_PER_MODEL, _SECONDS_PER_VARIABLE = 4e-3, 1e-5
_MOST_COUNT_CHOICES = 12_000
_REPACKED_GPUS, _REPACKED_SLOTS = 4, 4
_FOUND = (cp_model.OPTIMAL, cp_model.FEASIBLE)

_total = cp_model.LinearExpr.weighted_sum


def _run(model: cp_model.CpModel, seconds: float, **parameters: float) -> tuple[cp_model.CpSolver, object, float]:
    solver = cp_model.CpSolver()
    building = _SECONDS_PER_MODEL + _SECONDS_PER_VARIABLE * len(model.proto.variables)
    limit = max(seconds - building, seconds / 4) / _SECONDS_PER_UNIT
    common = {"num_workers": 1, "max_deterministic_time": limit, "catch_sigint_signal": False}
    for name, value in (common | parameters).items():
        setattr(solver.parameters, name, value)
    status = solver.solve(model)
    return solver, status, building + solver.deterministic_time * _SECONDS_PER_UNIT


def _units(loads: Floats) -> Ints:
    return np.floor(loads * _SCALE).astype(np.int64)


def whole_layer(layer: Layer, seconds: float) -> float:
    """Exact, for small layers: each expert chooses the set of GPUs that hold it."""
    topology, (windows, experts) = layer.topology, layer.loads.shape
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

    peaks = [model.new_int_var(0, int(_units(window.sum())) + 1, "") for window in layer.loads]
    for gpu in range(topology.gpus):
        model.add(sum(chooses[:, sets[:, gpu]].flat) == topology.slots_per_gpu(experts))
        for window, peak in zip(layer.loads, peaks, strict=True):
            model.add(_total(every, _units(np.outer(window, share[:, gpu])).ravel().tolist()) <= peak)
    if topology.node_limited:
        _keep_groups_together(model, chooses, sets.argmax(axis=1) // topology.gpus_per_node, layer)
    if layer.limit:
        model.add(_total(every, (layer.copies().T @ sets.T).ravel().tolist()) <= layer.limit.most)
    model.add(sum(peaks) >= int(layer.floor * _SCALE * windows))
    model.minimize(sum(peaks))

    solver, status, work = _run(model, seconds, relative_gap_limit=TOLERANCE / 4)
    if status in _FOUND:
        chosen = np.reshape([solver.value(variable) for variable in every], chooses.shape).argmax(axis=1)
        layer.offer(np.nonzero(sets[chosen].T)[1])
        layer.rule_out(solver.best_objective_bound / _SCALE / windows, everywhere=layer.limit is None)
    return work


def _gpu_sets(layer: Layer) -> Ints:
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


def _keep_groups_together(model: cp_model.CpModel, chooses: Ints, node_of_set: Ints, layer: Layer) -> None:
    groups, nodes = layer.topology.groups or 1, layer.topology.nodes
    for node in range(nodes):
        hosts = [model.new_bool_var("") for _ in range(groups)]
        model.add(sum(hosts) == groups // nodes)
        for expert, options in enumerate(chooses):
            model.add(sum(options[node_of_set == node]) == hosts[expert * groups // len(chooses)])


def replica_counts(layer: Layer, seconds: float) -> float:
    """Two slots per GPU and one window: find counts whose pairs all stay under a target, or prove that none do.

    A replica above half the target needs a partner that fits beside it. By Hall's theorem all find one if, for every
    size, at least as many light replicas are that small as heavy ones have so little room.
    """
    load, topology = layer.loads[0], layer.topology
    target = max((layer.floor + layer.peak) / 2, layer.peak * (1 - 0.004))
    least = np.maximum(np.ceil(load / target - 1e-9), 1).astype(np.int64)
    spare = len(layer.slots) - int(least.sum())
    most = np.minimum(least + spare, topology.gpus)
    complete = (most - least + 1).sum() <= min(_MOST_COUNT_CHOICES, seconds / _SECONDS_PER_VARIABLE)
    if not complete:
        now = np.bincount(layer.slots)
        least = np.maximum(least, now - 1)
        most = np.minimum(most, least + 3)

    model = cp_model.CpModel()
    choices = []  # (expert, count, variable)
    for expert in range(layer.experts):
        options = [(expert, count, model.new_bool_var("")) for count in range(least[expert], most[expert] + 1)]
        model.add_exactly_one(variable for _, _, variable in options)
        choices += options
    model.add(_total([variable for _, _, variable in choices], [count for _, count, _ in choices]) == len(layer.slots))

    sizes = [float(load[expert]) / count for expert, count, _ in choices]
    events = sorted((min(size, target - size + 1e-12), size > target / 2, at) for at, size in enumerate(sizes))
    variables, weights = [], []  # of the light replicas that no heavy one has claimed so far
    for heavy, run in groupby(events, key=lambda event: event[1]):
        for _, _, at in run:
            variables.append(choices[at][2])
            weights.append(-choices[at][1] if heavy else choices[at][1])
        if heavy:
            unclaimed = model.new_int_var(0, len(layer.slots), "")
            model.add(unclaimed == _total(variables, weights))
            variables, weights = [unclaimed], [1]

    plain = {"cp_model_presolve": False, "cp_model_probing_level": 0, "symmetry_level": 0}
    solver, status, work = _run(model, seconds, add_lp_constraints_lazily=False, **plain)
    if status in _FOUND:
        counts = np.array([count for _, count, variable in choices if solver.value(variable)])
        layer.offer(deal(load[None], counts[None], topology)[0])
    elif status == cp_model.INFEASIBLE and complete:  # uneven shares could still do better
        layer.rule_out(target, everywhere=topology.shares_evenly)
    return work


def repack(layer: Layer, seconds: float) -> float:
    """Deal some replicas of the busiest GPU and a few others out again among them, keeping every share as it is."""
    topology, slots, rng = layer.topology, layer.slots, layer.rng
    size = layer.loads[:, slots] * shares(slots[None], topology)  # [window, slot]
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
        for low, high in zip(_units(elsewhere), _units(load.sum(axis=1)), strict=True)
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
        base = _units(size[:, fixed[layer.gpu_of[fixed] == gpu]].sum(axis=1))
        for window, peak in enumerate(peaks):
            model.add(_total(variables, _units(size[window, arrivals]).tolist()) + int(base[window]) <= peak)
    if layer.limit:
        spent = int(copies[layer.gpu_of[fixed], slots[fixed]].sum())
        costs = [int(copies[gpu, slots[slot]]) for slot, gpu in goes]
        model.add(_total(list(goes.values()), costs) <= layer.limit.most - spent)
    model.minimize(sum(peaks))

    solver, status, work = _run(model, seconds, cp_model_presolve=False, linearization_level=0)
    if status in _FOUND:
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
