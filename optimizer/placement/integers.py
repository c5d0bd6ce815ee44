"""An integer program that CP-SAT solves.

It goes through OR-Tools' linear solver, because `cp_model` imports pandas, which would add a sixth to a plan's time.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

Key = TypeVar("Key")
Integer = Any  # a variable or a linear expression; OR-Tools gives its arithmetic no types
SECONDS_PER_UNIT = 3.0  # what one unit of CP-SAT's deterministic time takes on a current core
_PARAMETERS = (
    "cp_model_presolve: false mip_presolve_level: 0 "  # on models this small it costs more than the search
    "mip_max_bound: 1e15 mip_max_activity_exponent: 62 "  # so that large integers stay exact
    "catch_sigint_signal: false"
)


class IntegerProgram:
    def __init__(self) -> None:
        from ortools.linear_solver import pywraplp

        self._solver: Any = pywraplp.Solver.CreateSolver("CP_SAT")
        self.proved = False  # whether the solution is known to be the best

    def integer(self, most: int) -> Integer:
        """A variable from 0 to `most`."""
        return self._solver.IntVar(0, most, "")

    def add(self, constraint: Any) -> None:
        self._solver.Add(constraint)

    def hint(self, variables: Iterable[Integer], values: Iterable[int]) -> None:
        self._solver.SetHint([*variables], [*values])

    def maximize(self, objective: Integer, work: float, parameters: str = "") -> bool:
        """Whether a solution was found in `work` deterministic seconds. `parameters` are CP-SAT's, as text."""
        solver = self._solver
        solver.Maximize(objective)
        solver.SetNumThreads(1)
        solver.SetSolverSpecificParametersAsString(f"max_deterministic_time: {work} {_PARAMETERS} {parameters}")
        status = solver.Solve()
        self.proved = status == solver.OPTIMAL
        return status in (solver.OPTIMAL, solver.FEASIBLE)


def values(solved: Mapping[Key, Integer]) -> dict[Key, int]:
    """The solved values that are not zero, by key."""
    numbers = {key: round(variable.solution_value()) for key, variable in solved.items()}
    return {key: number for key, number in numbers.items() if number}
