"""A fleet whose counts were chosen elsewhere, packed into nodes and racks."""

from collections.abc import Mapping
from dataclasses import replace

from optimizer.fleet import racks
from optimizer.fleet.fleet import Fleet
from optimizer.option import Option
from optimizer.task import Budget, Supply


def packed(counts: Mapping[Option, int], budget: Budget) -> Fleet:
    """The counts must surely fit."""
    from ortools.sat.python import cp_model

    model, solver = cp_model.CpModel(), cp_model.CpSolver()
    flows = [
        racks.constrain(model, supply.gpu, supply.gpus, [(g, model.new_constant(n)) for g, n in _sizes(counts, supply)])
        for supply in budget.supplies
    ]
    solver.parameters.num_workers, solver.parameters.catch_sigint_signal = 1, False
    solver.solve(model)
    fleet = Fleet(counts, budget, 0.0, [{arc: solver.value(arcs) for arc, arcs in flow.items()} for flow in flows])
    return replace(fleet, bound_tok_s=fleet.tok_s)


def fits(counts: Mapping[Option, int], supply: Supply) -> bool:
    sizes = _sizes(counts, supply)
    return sum(gpus * n for gpus, n in sizes) <= supply.gpus and racks.surely_fit(supply.gpu, supply.gpus, sizes)


def smallest_budget_for(counts: Mapping[Option, int], like: Budget) -> Budget:
    def least(supply: Supply) -> int:
        gpus = sum(size * count for size, count in _sizes(counts, supply))
        while not fits(counts, supply._replace(gpus=gpus)):
            gpus += supply.gpu.gpus_per_node
        return gpus

    return like.resized(*map(least, like.supplies))


def _sizes(counts: Mapping[Option, int], supply: Supply) -> list[tuple[int, int]]:
    return [(option.gpus, count) for option, count in counts.items() if option.phase in supply.phases]
