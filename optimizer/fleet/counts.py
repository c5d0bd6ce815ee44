"""How many instances of each kind to run: the most output that every phase sustains, in whole nodes and racks.

CP-SAT counts the plan. A knapsack, far faster, bounds it, and answers the search's many questions by itself
wherever its counts keep every rule.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from optimizer.fleet import racks
from optimizer.fleet.fleet import Fleet, Group
from optimizer.fleet.knapsack import relaxed_counts
from optimizer.sweep import UNITS_PER_TOK_S, Kind
from optimizer.task import Budget

MAX_KINDS = 3  # per phase; a further size gains next to nothing, and is one more thing to operate
SEARCH_WORK, FINAL_WORK = 0.1, 2.0  # deterministic seconds; only budgets of many racks come near them


def fluid_tok_s(phases: Sequence[Sequence[Kind]], budget: Budget) -> float:
    """The bound that fractions of instances would reach."""
    rates = [
        max((k.units / k.gpus / UNITS_PER_TOK_S for k in kinds if k.gpus <= budget.of(k.sweep.phase)), default=0.0)
        for kinds in phases
    ]
    if not all(rates):
        return 0.0
    if budget.prefill_gpus is None:
        return budget.gpus / sum(1 / rate for rate in rates)
    return min(rate * budget.of(kinds[0].sweep.phase) for rate, kinds in zip(rates, phases, strict=True))


def count(phases: Sequence[Sequence[Kind]], budget: Budget, final: bool = False) -> Fleet | None:
    """The best fleet, or None if the budget holds none. Only a `final` one is sure to know its seats."""
    if not fluid_tok_s(phases, budget):
        return None
    phases = [_useful(kinds, budget) for kinds in phases]
    counts = relaxed_counts(phases, budget)
    if not counts:
        return None
    relaxed = Fleet(tuple(Group(k, counts[k]) for kinds in phases for k in kinds if counts[k]), budget, 0.0, {})
    relaxed = replace(relaxed, bound_tok_s=relaxed.tok_s)
    if not final and _keeps_rules(relaxed):
        return relaxed
    work = FINAL_WORK if final else SEARCH_WORK
    if reached := _solve(phases, relaxed, None, work):
        return reached
    fleets = [fleet for limiting in range(len(phases)) if (fleet := _solve(phases, relaxed, limiting, work))]
    if not fleets:
        return None
    return replace(max(fleets, key=lambda fleet: fleet.merit), bound_tok_s=max(f.bound_tok_s for f in fleets))


def _keeps_rules(fleet: Fleet) -> bool:
    for sweep, kinds in Counter(kind.sweep for kind, _ in fleet.groups).items():
        neighbours = [
            g for g in fleet.groups if fleet.budget.apart(g.kind.sweep.phase) == fleet.budget.apart(sweep.phase)
        ]
        sizes = [(kind.gpus, number) for kind, number in neighbours]
        if (
            kinds > MAX_KINDS
            or "instances" in sweep.pins
            or not racks.surely_fit(sweep.system.gpu, fleet.budget.of(sweep.phase), sizes)
        ):
            return False
    return True


def _solve(phases: Sequence[Sequence[Kind]], relaxed: Fleet, limiting: int | None, work: float) -> Fleet | None:
    """The most output with one phase as the limit; with none, the relaxed fleet's. Then the fewest GPUs and kinds.

    Naming the limit spares the model a variable for the output, whose huge domain CP-SAT would climb in unit steps.
    """
    from ortools.sat.python import cp_model

    model, budget, ceiling = cp_model.CpModel(), relaxed.budget, round(relaxed.tok_s * UNITS_PER_TOK_S)
    most = {kind: budget.of(kind.sweep.phase) // kind.gpus for kinds in phases for kind in kinds}
    counts = {kind: model.new_int_var(0, limit, "") for kind, limit in most.items()}
    used = {kind: model.new_bool_var("") for kind in most}
    for kind, limit in most.items():
        model.add(counts[kind] <= limit * used[kind])
        if limiting is None:
            model.add_hint(counts[kind], dict(relaxed.groups).get(kind, 0))
    rates = [sum(kind.units * counts[kind] for kind in kinds) for kinds in phases]
    output = ceiling if limiting is None else rates[limiting]
    for kinds, rate in zip(phases, rates, strict=True):
        if rate is output:
            model.add_linear_constraint(rate, 1, ceiling)
        else:
            model.add(rate >= output)
        if limiting is None:  # the knapsack has proved that fewer GPUs fall short
            fewest = sum(kind.gpus * number for kind, number in relaxed.groups if kind in kinds)
            model.add(sum(kind.gpus * counts[kind] for kind in kinds) >= fewest)
        model.add_linear_constraint(sum(used[kind] for kind in kinds), 1, MAX_KINDS)
        if pinned := kinds[0].sweep.pins.get("instances"):
            allowed = cp_model.Domain.from_values([int(number) for number in pinned])
            model.add_linear_expression_in_domain(sum(counts[kind] for kind in kinds), allowed)

    flows = {}
    for apart in sorted({budget.apart(kind.sweep.phase) for kind in counts}):
        members = [kind for kind in counts if budget.apart(kind.sweep.phase) == apart]
        gpu, gpus = members[0].sweep.system.gpu, budget.of(members[0].sweep.phase)
        model.add(sum(kind.gpus * counts[kind] for kind in members) <= gpus)
        flows[apart] = racks.constrain(model, gpu, gpus, [(kind.gpus, counts[kind]) for kind in members])
    per_gpu = 2 * MAX_KINDS + 1
    per_unit = per_gpu * (budget.total + 1)
    cost = sum(per_gpu * kind.gpus * counts[kind] + used[kind] for kind in counts)
    model.maximize(per_unit * output - cost)

    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.max_deterministic_time = work
    solver.parameters.cp_model_presolve = False  # on models this small it costs more than the search
    solver.parameters.catch_sigint_signal = False
    status = solver.solve(model)
    if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return None
    return Fleet(
        groups=tuple(Group(kind, solver.value(number)) for kind, number in counts.items() if solver.value(number)),
        budget=budget,
        bound_tok_s=(solver.value(output) if status == cp_model.OPTIMAL else ceiling) / UNITS_PER_TOK_S,
        flows={apart: {arc: solver.value(arcs) for arc, arcs in flow.items()} for apart, flow in flows.items()},
    )


def _useful(kinds: Sequence[Kind], budget: Budget) -> list[Kind]:
    """Those that the budget holds, without any that several of one smaller kind would match in the same place."""
    sweep = kinds[0].sweep
    domain, node = sweep.system.gpu.domain_gpus, sweep.system.gpu.gpus_per_node
    fitting = [kind for kind in kinds if kind.gpus <= budget.of(sweep.phase)]

    def replaces(small: Kind, large: Kind) -> bool:
        same_place = large.gpus <= domain or domain == node or domain % small.gpus == 0
        return small.gpus < large.gpus and same_place and large.gpus // small.gpus * small.units >= large.units

    if "instances" in sweep.pins:
        return fitting
    return [kind for kind in fitting if not any(replaces(other, kind) for other in fitting)]
