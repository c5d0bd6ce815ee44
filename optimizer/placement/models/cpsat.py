"""Runs CP-SAT. Seconds are counted from a model's size and the solver's deterministic time, so that runs repeat."""

from ortools.sat.python import cp_model

from optimizer.placement.integers import SECONDS_PER_UNIT

FOUND = (cp_model.OPTIMAL, cp_model.FEASIBLE)
SECONDS_PER_VARIABLE = 1e-5
_SECONDS_PER_MODEL = 4e-3

total = cp_model.LinearExpr.weighted_sum


def run(model: cp_model.CpModel, seconds: float, **parameters: float) -> tuple[cp_model.CpSolver, object, float]:
    solver = cp_model.CpSolver()
    building = _SECONDS_PER_MODEL + SECONDS_PER_VARIABLE * len(model.proto.variables)
    limit = max(seconds - building, seconds / 4) / SECONDS_PER_UNIT
    common = {"num_workers": 1, "max_deterministic_time": limit, "catch_sigint_signal": False}
    for name, value in (common | parameters).items():
        setattr(solver.parameters, name, value)
    status = solver.solve(model)
    return solver, status, building + solver.deterministic_time * SECONDS_PER_UNIT
