"""The plan.json of a deployment as it runs, so that `replay`, `report` and `tune` take it."""

import math

from moeplan.api.assemble import assemble
from moeplan.api.auditing.workbench import Variant, Workbench
from moeplan.api.plan import Plan
from optimizer.goal import Goal
from optimizer.judges import Verdict
from studies.shortlist import Outcome

AS_IT_RUNS = (
    "This is the deployment that `moeplan audit` read, with its own batch limits. The search did not choose it."
)


def running_plan(bench: Workbench, full: Variant, best: Plan | None) -> Plan:
    """Its problem is free to choose other layouts. If it misses an SLO when it is full, that becomes its own speed."""
    fleet, problem = full.fleet, bench.problem
    libraries = {pool.settings.a2a_library for pool in bench.pools.values()}
    changes = {"prefer": "peak", "survive": 0, "attain": None, "scale_trace": None, "attention_ffn": False}
    problem = problem.replace(**changes, a2a_library=libraries.pop() if len(libraries) == 1 else problem.a2a_library)
    keeps_slos = full.delivery.tpot_s <= problem.tpot_s and full.delivery.ttft_s <= problem.ttft_s
    if full.delivery.tpot_s > problem.tpot_s:
        problem = problem.replace(slo=f"{math.ceil(1e4 * full.delivery.tpot_s) / 10:g}ms")
    if full.delivery.ttft_s > problem.ttft_s:
        problem = problem.replace(ttft=None)
    outcome = Outcome.of(full.search, Verdict(fleet, fleet.rate()), survive=0)
    plan = assemble(problem, full.search, Goal(fleet.budget), {"peak": outcome})
    plan = plan.replace(assumptions=[AS_IT_RUNS, *plan.assumptions])
    if not best:
        return plan
    gap = max(best.tok_s * (1 + best.optimality_gap) / plan.tok_s - 1, 0.0) if keeps_slos else plan.optimality_gap
    return plan.replace(points=best.points, optimality_gap=gap)
