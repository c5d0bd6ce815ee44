"""How many instances of each option to run: the most output that every phase sustains, in whole nodes and racks.

CP-SAT counts the plan. A knapsack, far faster, bounds it, and answers the search's many intermediate questions by
itself wherever its counts break no rule.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from optimizer.fleet import racks, sharing
from optimizer.fleet.fleet import Fleet
from optimizer.fleet.knapsack import relaxed_counts
from optimizer.fleet.sharing import Group
from optimizer.integers import Integer, IntegerProgram, value, values
from optimizer.option import UNITS_PER_TOK_S, Menu, Option, least_count
from optimizer.task import Budget, Supply

MAX_POOLS = 3  # per phase; a further size gains next to nothing, and is one more thing to operate
SEARCH_WORK, FINAL_WORK = 0.1, 2.0  # deterministic seconds; only budgets of many racks come near them


def max_pools(survive: int) -> int:
    """What is promised after a failure must hold under the exported router, which loads unequal instances alike."""
    return 1 if survive else MAX_POOLS


def fluid_tok_s(menu: Menu, budget: Budget, survive: int = 0) -> float:
    """The bound that fractions of instances would reach, spread evenly over the nodes of which `survive` are lost."""
    if not all(fitting := [_fitting(options, budget) for options in menu]):
        return 0.0
    rates = {own[0].phase: max(o.capacity / o.gpus / UNITS_PER_TOK_S for o in own) for own in fitting}
    if not all(rates.values()):
        return 0.0
    needs = [sum(1 / rates[phase] for phase in supply.phases if phase in rates) for supply in budget.supplies]
    pairs = zip(budget.supplies, needs, strict=True)
    return min(supply.gpus * max(1 - survive / supply.nodes, 0) / need for supply, need in pairs if need)


def best_counts(menu: Menu, budget: Budget, final: bool = False, survive: int = 0) -> Fleet | None:
    """The best fleet, or None if the budget holds none. Only a `final` one is sure to know its nodes.

    Its output is what is left when the `survive` nodes that hurt most are lost.
    """
    if not fluid_tok_s(menu, budget, survive):
        return None
    menu = [_useful(_fitting(options, budget)) for options in menu]
    counts, output = relaxed_counts(menu, budget, survive)
    if not counts:
        return None
    relaxed = Fleet(counts, budget, output / UNITS_PER_TOK_S, survive=survive)
    if not final and breaks_no_rule(relaxed) and relaxed.surviving_tok_s == relaxed.bound_tok_s:
        return relaxed
    work = FINAL_WORK if final else SEARCH_WORK
    if reached := _solve(menu, relaxed, None, work):
        return reached
    fleets = [fleet for limiting in range(len(menu)) if (fleet := _solve(menu, relaxed, limiting, work))]
    if not fleets:
        return None
    return replace(max(fleets, key=lambda fleet: fleet.merit), bound_tok_s=max(f.bound_tok_s for f in fleets))


def breaks_no_rule(fleet: Fleet) -> bool:
    """Of those beside the budget: the prefix cache, the number of pools, pinned instances and racks."""
    if any(count < least_count(option, fleet.survive) for option, count in fleet.counts.items()):
        return False
    for space in {option.space for option in fleet.counts}:
        counts = [count for option, count in fleet.counts.items() if option.space is space]
        if len(counts) > max_pools(fleet.survive) or sum(counts) not in space.pins.get("instances", [sum(counts)]):
            return False
    return all(
        racks.surely_fit(supply.gpu, supply.gpus, [(option.gpus, n) for option, n in fleet.on(supply).items()])
        for supply in fleet.budget.supplies
    )


def in_racks(fleet: Fleet) -> Fleet:
    """A fleet that fits its racks, with their packing solved, so that it knows its nodes."""
    model = IntegerProgram()
    flows = [_constrain_supply(model, supply, fleet.counts) for supply in fleet.budget.supplies]
    model.maximize(0, work=float("inf"))
    return replace(fleet, flows=[values(flow) for flow in flows])


def _solve(menu: Menu, relaxed: Fleet, limiting: int | None, work: float) -> Fleet | None:
    """The most output with one phase as the limit; with none, the relaxed fleet's. Then the fewest GPUs and pools.

    Naming the limit spares the model a variable for the output, whose huge domain CP-SAT would climb in unit steps.
    """
    model, budget, ceiling = IntegerProgram(), relaxed.budget, round(relaxed.bound_tok_s * UNITS_PER_TOK_S)
    most = {option: budget.of(option.phase).gpus // option.gpus for options in menu for option in options}
    counts = {option: model.integer(limit) for option, limit in most.items()}
    used = {option: model.integer(1) for option in most}
    for option, limit in most.items():
        model.add(counts[option] <= limit * used[option])
        if option.fewest > 1:
            model.add(counts[option] >= least_count(option, relaxed.survive) * used[option])
    if limiting is None:
        model.hint(counts.values(), (relaxed.counts.get(option, 0) for option in counts))
    rates = [sum(option.capacity * counts[option] for option in options) for options in menu]
    shared: dict[Group, Integer] = {}
    if relaxed.survive:
        for supply in budget.supplies:
            shared |= sharing.constrain(model, supply, {o: n for o, n in counts.items() if o.phase in supply.phases})
        rates = [
            rate - relaxed.survive * _worst_node(model, options, counts, shared, budget.of(options[0].phase))
            for options, rate in zip(menu, rates, strict=True)
        ]
    output = ceiling if limiting is None else rates[limiting]
    for options, rate in zip(menu, rates, strict=True):
        if rate is output:
            model.add_range(1, rate, ceiling)
        else:
            model.add(rate >= output)
        if limiting is None:  # the knapsack has proved that fewer GPUs fall short
            fewest = sum(option.gpus * relaxed.counts.get(option, 0) for option in options)
            model.add(sum(option.gpus * counts[option] for option in options) >= fewest)
        model.add_range(1, sum(used[option] for option in options), max_pools(relaxed.survive))
        if pinned := options[0].space.pins.get("instances"):
            total = sum(number * chosen for number, chosen in model.one_of(map(int, pinned)).items())
            model.add(sum(counts[option] for option in options) == total)
    flows = [_constrain_supply(model, supply, counts) for supply in budget.supplies]
    per_gpu = 2 * MAX_POOLS + 1
    per_unit = per_gpu * (budget.total + 1)
    cost = sum(per_gpu * option.gpus * counts[option] + used[option] for option in counts)
    if not model.maximize(-cost if limiting is None else per_unit * output - cost, work):
        return None
    return Fleet(
        counts=values(counts),
        budget=budget,
        bound_tok_s=(value(output) if model.proved else ceiling) / UNITS_PER_TOK_S,
        flows=[values(flow) for flow in flows],
        survive=relaxed.survive,
        shared=values(shared) or None,
    )


def _constrain_supply(
    model: IntegerProgram, supply: Supply, counts: Mapping[Option, Integer]
) -> dict[racks.Arc, Integer]:
    sizes = [(option.gpus, count) for option, count in counts.items() if option.phase in supply.phases]
    model.add(sum(gpus * count for gpus, count in sizes) <= supply.gpus)
    return racks.constrain(model, supply.gpu, supply.gpus, sizes)


def _worst_node(
    model: IntegerProgram,
    options: Sequence[Option],
    counts: Mapping[Option, Integer],
    shared: Mapping[Group, Integer],
    supply: Supply,
) -> Integer:
    """The most capacity that one node takes from a phase. A best fleet has enough such nodes for every loss."""
    groups = {(option,): counts[option] for option in options if option.gpus >= supply.gpu.gpus_per_node} | {**shared}
    by_capacity: dict[int, list[Integer]] = {}
    for group, number in groups.items():
        if capacity := sharing.capacity_of(group, options[0].phase):
            by_capacity.setdefault(capacity, []).append(number)
    worst = model.integer(max(by_capacity))
    is_worst = model.one_of(by_capacity)
    model.add(worst == sum(capacity * chosen for capacity, chosen in is_worst.items()))
    for capacity, numbers in by_capacity.items():
        model.add(sum(numbers) <= supply.nodes * sum(chosen for own, chosen in is_worst.items() if own >= capacity))
    model.add(supply.nodes * worst >= sum(option.capacity * counts[option] for option in options))  # at least the mean
    return worst


def _fitting(options: Sequence[Option], budget: Budget) -> list[Option]:
    gpus = budget.of(options[0].phase).gpus if options else 0
    return [option for option in options if option.gpus * option.fewest <= gpus]


def _useful(options: Sequence[Option]) -> Sequence[Option]:
    """Without any that several instances of a smaller one would match on the same nodes."""
    space = options[0].space
    domain, node = space.system.gpu.domain_gpus, space.system.gpu.gpus_per_node

    def replaces(small: Option, large: Option) -> bool:
        several = large.gpus // small.gpus
        if small.gpus >= large.gpus or several * small.capacity < large.capacity:
            return False
        fit = large.gpus <= domain or domain == node or domain % small.gpus == 0
        return fit and small.fewest <= several * large.fewest

    if "instances" in space.pins:
        return options
    return [option for option in options if not any(replaces(other, option) for other in options)]
