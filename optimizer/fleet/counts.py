"""How many instances of each option to run: the most output that every phase sustains, in whole nodes and racks.

CP-SAT counts the plan. A knapsack, far faster, bounds it, and answers the search's many intermediate questions by
itself wherever its counts break no rule.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from optimizer.fleet import racks
from optimizer.fleet.fleet import Fleet
from optimizer.fleet.knapsack import relaxed_counts
from optimizer.option import UNITS_PER_TOK_S, Menu, Option
from optimizer.task import Budget

MAX_POOLS = 3  # per phase; a further size gains next to nothing, and is one more thing to operate
SEARCH_WORK, FINAL_WORK = 0.1, 2.0  # deterministic seconds; only budgets of many racks come near them


def fluid_tok_s(menu: Menu, budget: Budget) -> float:
    """The bound that fractions of instances would reach."""
    if not all(fitting := [_fitting(options, budget) for options in menu]):
        return 0.0
    rates = {own[0].phase: max(o.capacity / o.gpus / UNITS_PER_TOK_S for o in own) for own in fitting}
    if not all(rates.values()):
        return 0.0
    needs = [sum(1 / rates[phase] for phase in supply.phases if phase in rates) for supply in budget.supplies]
    return min(supply.gpus / need for supply, need in zip(budget.supplies, needs, strict=True) if need)


def best_counts(menu: Menu, budget: Budget, final: bool = False) -> Fleet | None:
    """The best fleet, or None if the budget holds none. Only a `final` one is sure to know its nodes."""
    if not fluid_tok_s(menu, budget):
        return None
    menu = [_useful(_fitting(options, budget)) for options in menu]
    if not (counts := relaxed_counts(menu, budget)):
        return None
    relaxed = Fleet(counts, budget, 0.0)
    relaxed = replace(relaxed, bound_tok_s=relaxed.tok_s)
    if not final and _breaks_no_rule(relaxed):
        return relaxed
    work = FINAL_WORK if final else SEARCH_WORK
    if reached := _solve(menu, relaxed, None, work):
        return reached
    fleets = [fleet for limiting in range(len(menu)) if (fleet := _solve(menu, relaxed, limiting, work))]
    if not fleets:
        return None
    return replace(max(fleets, key=lambda fleet: fleet.merit), bound_tok_s=max(f.bound_tok_s for f in fleets))


def _breaks_no_rule(fleet: Fleet) -> bool:
    pools = Counter(option.space for option in fleet.counts)
    return all(number <= MAX_POOLS and "instances" not in space.pins for space, number in pools.items()) and all(
        racks.surely_fit(supply.gpu, supply.gpus, [(option.gpus, n) for option, n in fleet.on(supply).items()])
        for supply in fleet.budget.supplies
    )


def _solve(menu: Menu, relaxed: Fleet, limiting: int | None, work: float) -> Fleet | None:
    """The most output with one phase as the limit; with none, the relaxed fleet's. Then the fewest GPUs and pools.

    Naming the limit spares the model a variable for the output, whose huge domain CP-SAT would climb in unit steps.
    """
    from ortools.sat.python import cp_model

    model, budget, ceiling = cp_model.CpModel(), relaxed.budget, round(relaxed.tok_s * UNITS_PER_TOK_S)
    most = {option: budget.of(option.phase).gpus // option.gpus for options in menu for option in options}
    counts = {option: model.new_int_var(0, limit, "") for option, limit in most.items()}
    used = {option: model.new_bool_var("") for option in most}
    for option, limit in most.items():
        model.add(counts[option] <= limit * used[option])
        if limiting is None:
            model.add_hint(counts[option], relaxed.counts.get(option, 0))
    rates = [sum(option.capacity * counts[option] for option in options) for options in menu]
    output = ceiling if limiting is None else rates[limiting]
    for options, rate in zip(menu, rates, strict=True):
        if rate is output:
            model.add_linear_constraint(rate, 1, ceiling)
        else:
            model.add(rate >= output)
        if limiting is None:  # the knapsack has proved that fewer GPUs fall short
            fewest = sum(option.gpus * relaxed.counts.get(option, 0) for option in options)
            model.add(sum(option.gpus * counts[option] for option in options) >= fewest)
        model.add_linear_constraint(sum(used[option] for option in options), 1, MAX_POOLS)
        if pinned := options[0].space.pins.get("instances"):
            allowed = cp_model.Domain.from_values([int(number) for number in pinned])
            model.add_linear_expression_in_domain(sum(counts[option] for option in options), allowed)
    flows = []
    for supply in budget.supplies:
        sizes = [(option.gpus, count) for option, count in counts.items() if option.phase in supply.phases]
        model.add(sum(gpus * count for gpus, count in sizes) <= supply.gpus)
        flows.append(racks.constrain(model, supply.gpu, supply.gpus, sizes))
    per_gpu = 2 * MAX_POOLS + 1
    per_unit = per_gpu * (budget.total + 1)
    cost = sum(per_gpu * option.gpus * counts[option] + used[option] for option in counts)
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
        counts={option: solver.value(number) for option, number in counts.items() if solver.value(number)},
        budget=budget,
        bound_tok_s=(solver.value(output) if status == cp_model.OPTIMAL else ceiling) / UNITS_PER_TOK_S,
        flows=[{arc: solver.value(arcs) for arc, arcs in flow.items()} for flow in flows],
    )


def _fitting(options: Sequence[Option], budget: Budget) -> list[Option]:
    gpus = budget.of(options[0].phase).gpus if options else 0
    return [option for option in options if option.gpus <= gpus]


def _useful(options: Sequence[Option]) -> Sequence[Option]:
    """Without any that several instances of a smaller one would match on the same nodes."""
    space = options[0].space
    domain, node = space.system.gpu.domain_gpus, space.system.gpu.gpus_per_node

    def replaces(small: Option, large: Option) -> bool:
        fit = large.gpus <= domain or domain == node or domain % small.gpus == 0
        return small.gpus < large.gpus and fit and large.gpus // small.gpus * small.capacity >= large.capacity

    if "instances" in space.pins:
        return options
    return [option for option in options if not any(replaces(other, option) for other in options)]
