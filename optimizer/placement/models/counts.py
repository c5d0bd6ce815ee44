"""Models of the replica counts alone, which decide a placement with one or two slots per GPU."""

from collections import defaultdict
from itertools import groupby, pairwise

import numpy as np
from ortools.sat.python import cp_model

from optimizer.placement.first_packing import first_packing
from optimizer.placement.layer import SCALE, TOLERANCE, Layer, units
from optimizer.placement.models.cpsat import FOUND, SECONDS_PER_VARIABLE, run, total
from optimizer.placement.replicas import claims
from optimizer.placement.windows import cautious

_MOST_COUNT_CHOICES = 12_000


def heaviest_replicas(layer: Layer, seconds: float) -> float:
    """For several windows, finds the counts whose heaviest replica, summed over the windows, is lightest.

    That bounds any placement, and with one slot per GPU it is the best one. A window's peak comes down its list of
    loads per replica one step at a time, and each step needs one more replica of the expert concerned.
    """
    topology = layer.topology
    redundant = layer.topology.redundant
    rank, divisor = claims(layer.experts, redundant + 1, topology.gpus)
    model = cp_model.CpModel()
    exceeds: dict[tuple[int, int], cp_model.IntVar] = defaultdict(lambda: model.new_bool_var(""))  # (expert, count)
    steps = []
    falls = []
    top = 0
    for window in layer.loads:
        expert = np.argsort(-window, kind="stable")[rank]
        ladder = np.argsort(-window[expert] / divisor, kind="stable")[: redundant + 1]
        heights = units(window[expert[ladder]] / divisor[ladder]).tolist()
        taken = [model.new_bool_var("") for _ in ladder[:-1]]
        for step, claim in zip(taken, ladder, strict=False):
            model.add_implication(step, exceeds[int(expert[claim]), int(divisor[claim])])
        for earlier, later in pairwise(taken):
            model.add_implication(later, earlier)
        steps += taken
        falls += [high - low for high, low in pairwise(heights)]
        top += heights[0]
    model.add(sum(exceeds.values()) <= redundant)
    model.add(sum(variable for (_, count), variable in exceeds.items() if count == topology.gpus) == 0)
    model.minimize(top - total(steps, falls))

    solver, status, work = run(model, seconds, linearization_level=2, relative_gap_limit=TOLERANCE / 4)
    if status in FOUND:
        load = cautious(layer.loads[:, None])
        counts = np.ones(layer.experts, dtype=np.int64)
        for (which, _), variable in exceeds.items():
            counts[which] += solver.value(variable)
        for _ in range(len(layer.slots) - counts.sum()):  # slots that no window's peak needs
            counts[np.where(counts < topology.gpus, load[0] / counts, -1).argmax()] += 1
        layer.offer(first_packing(load, counts[None], topology)[0])
        layer.rule_out(solver.best_objective_bound / SCALE / len(layer.loads), everywhere=True)
    return work


def paired_counts(layer: Layer, seconds: float) -> float:
    """Two slots per GPU and one window: find counts whose pairs all stay under a target, or prove that none do.

    A replica above half the target needs a partner that fits beside it. By Hall's theorem all find one if, for every
    size, at least as many light replicas are that small as heavy ones have so little room.
    """
    load = layer.loads[0]
    topology = layer.topology
    target = max((layer.floor + layer.peak) / 2, layer.peak * (1 - 0.004))
    least = np.maximum(np.ceil(load / target - 1e-9), 1).astype(np.int64)
    spare = len(layer.slots) - int(least.sum())
    most = np.minimum(least + spare, topology.gpus)
    complete = (most - least + 1).sum() <= min(_MOST_COUNT_CHOICES, seconds / SECONDS_PER_VARIABLE)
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
    model.add(total([variable for _, _, variable in choices], [count for _, count, _ in choices]) == len(layer.slots))

    sizes = [float(load[expert]) / count for expert, count, _ in choices]
    events = sorted((min(size, target - size + 1e-12), size > target / 2, at) for at, size in enumerate(sizes))
    variables, weights = [], []  # terms that count the light replicas that no heavy one has claimed so far
    for heavy, stretch in groupby(events, key=lambda event: event[1]):
        for _, _, at in stretch:
            variables.append(choices[at][2])
            weights.append(-choices[at][1] if heavy else choices[at][1])
        if heavy:
            unclaimed = model.new_int_var(0, len(layer.slots), "")
            model.add(unclaimed == total(variables, weights))
            variables, weights = [unclaimed], [1]

    plain = {"cp_model_presolve": False, "cp_model_probing_level": 0, "symmetry_level": 0}
    solver, status, work = run(model, seconds, add_lp_constraints_lazily=False, **plain)
    if status in FOUND:
        counts = np.array([count for _, count, variable in choices if solver.value(variable)])
        layer.offer(first_packing(load[None], counts[None], topology)[0])
    elif status == cp_model.INFEASIBLE and complete:  # uneven shares could still do better
        layer.rule_out(target, everywhere=topology.shares_evenly)
    return work
