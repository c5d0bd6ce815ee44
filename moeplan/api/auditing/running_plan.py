"""The plan.json of a deployment as it runs, so that `replay`, `report` and `tune` take it."""

from costmodel.errors import warn
from moeplan.api.assemble import assemble
from moeplan.api.auditing.workbench import Variant, Workbench
from moeplan.api.plan import Plan
from moeplan.documents.units import NO_SLO
from optimizer.goal import Goal
from optimizer.judges import Verdict
from studies.shortlist import Outcome

AS_IT_RUNS = (
    "This is the deployment that `moeplan audit` read, within its own batch limits. The search did not choose it."
)


def running_plan(bench: Workbench, full: Variant, best: Plan | None) -> Plan:
    """The running layouts, at the largest batches that keep the SLOs. The plan's problem may choose other layouts.

    If no batch keeps them, it is at full load, and its problem has no SLOs.
    """
    variant = bench.today or full
    problem = bench.problem
    libraries = {pool.settings.a2a_library for pool in bench.pools.values()}
    changes = {"prefer": "peak", "survive": 0, "attain": None, "scale_trace": None, "attention_ffn": False}
    changes |= {
        "mode": "auto",
        "pin": (),
        "a2a_library": libraries.pop() if len(libraries) == 1 else problem.a2a_library,
    }
    if not bench.today:
        warn("the deployment keeps the SLOs at no load, so its plan.json has none. Give --slo to what you run on it.")
        changes |= {"slo": NO_SLO, "ttft": None}
    fleet = variant.fleet
    outcome = Outcome.of(variant.search, Verdict(fleet, fleet.rate()), survive=0)
    plan = assemble(problem.replace(**changes), variant.search, Goal(fleet.budget), {"peak": outcome})
    plan = plan.replace(assumptions=[AS_IT_RUNS, *plan.assumptions])
    limit = bench.context_limit
    if limit and plan.max_context and plan.workload.longest <= limit < plan.max_context:
        plan = plan.replace(max_context=limit)
    if not (best and bench.today):
        return plan
    return plan.replace(
        points=best.points, optimality_gap=max(best.tok_s * (1 + best.optimality_gap) / plan.tok_s - 1, 0)
    )
