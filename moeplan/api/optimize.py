"""`optimize`: from a Problem to a Plan."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from costmodel.errors import InputError
from costmodel.limits import MAX_GPUS
from costmodel.specs import Trace
from moeplan.api import notes
from moeplan.api.plan import Plan
from moeplan.documents import tasks
from moeplan.documents.placement import Placement
from moeplan.documents.plan import Goodput, Gpus, NodeLoss, Sizing
from moeplan.documents.problem import Problem
from moeplan.files.traces import read_trace
from moeplan.version import __version__
from optimizer.fleet import Fleet
from optimizer.objective import Objective
from optimizer.placer import Effort
from optimizer.progress import Progress
from optimizer.search import mode_of
from optimizer.task import Task
from studies.explain.explanation import explain
from studies.front import front, point, undominated
from studies.goodput import Goal, best_goodput
from studies.planning import Method, Outcome, best_plan
from studies.pools import PlannedPool, Pool, describe, pool_names
from studies.replay import Traffic
from studies.sizing import binding_slos, smallest_plan


def optimize(problem: Problem, *, progress: Progress | None = None) -> Plan:
    """The plan with the most output tokens per second. `progress` is called with the trials done and their limit."""
    given, problem = problem, tasks.with_a_cache_that_runs(problem.resolved())
    trace = read_trace(problem.trace) if problem.trace else None
    if (budget := tasks.budget(problem)).total > MAX_GPUS:
        raise InputError(f"{budget.total:,} GPUs are past the limit of {MAX_GPUS:,}. Give a smaller budget.")
    task = tasks.task(problem, trace)
    fingerprint = tasks.fingerprint(problem, task)
    study = problem.study or f"moeplan-{fingerprint[:12]}"
    method = Method(problem.search, problem.trials, problem.storage, study, fingerprint, problem.seed, progress)

    if problem.attain:
        plan = _attaining(problem, task, method, trace, problem.attain)
    else:
        plan = _plan(problem, task, _best(problem, task, method), trace)
    plan._inputs = _input_files(given)
    return plan


def _rate(problem: Problem) -> float | None:
    return problem.demand and problem.demand * (1 + problem.headroom)


def _best(problem: Problem, task: Task, method: Method) -> Outcome:
    if rate := _rate(problem):
        return smallest_plan(task, tasks.budget(problem), rate * task.workload.output_len, Objective(), method)
    return best_plan(task, tasks.budget(problem), Objective(), method)


def _attaining(problem: Problem, task: Task, method: Method, trace: Trace | None, share: float) -> Plan:
    traffic = Traffic.of(trace, task.workload, problem.seed, problem.scale_trace or "rate")
    goal = Goal(task, tasks.budget(problem), traffic, share, _rate(problem))
    peak = _best(problem, task, replace(method, progress=None))
    outcome, (rate, attainment) = best_goodput(goal, peak, method)
    plan = _plan(problem, task, outcome, trace)
    plan = plan.model_copy(update=dict(
        goodput=Goodput(requests_per_s=rate, tok_s=rate * task.workload.output_len, attainment=attainment),
        sizing=plan.sizing and plan.sizing.replace(attainment=attainment),
    ))
    return plan


def _plan(problem: Problem, task: Task, outcome: Outcome, trace: Trace | None) -> Plan:
    fleet, search, budget = outcome.fleet, outcome.search, outcome.fleet.budget
    pools = describe([fleet], [task.slo])[0]
    chosen, placements = point(fleet, pools), _placements(fleet)
    planned = [
        PlannedPool(
            **dict(pool), placement=name, nodes=[at.nodes for at in own], first_gpu=[at.first_gpu for at in own]
        )
        for pool, name, own in zip(pools, placements, fleet.locations.values(), strict=True)
    ]
    lost = fleet.tok_s - fleet.tok_s_without_a_node
    total = fleet.gpus if problem.demand else budget.total
    plan = Plan(
        moeplan_version=__version__,
        problem=problem.replace(storage=None, study=None),
        workload=task.workload,
        mode=mode_of(fleet),
        gpus=Gpus(budget=total, used=fleet.gpus, idle=total - fleet.gpus),
        idle_reason=None if problem.demand else notes.idle_reason(task, fleet),
        **chosen.model_dump(exclude={"pools"}),
        tpot_ms=max(pool.tpot_ms or 0.0 for pool in pools),
        ttft_ms=max(pool.ttft_ms or 0.0 for pool in pools),
        requests_per_s=fleet.tok_s / task.workload.output_len,
        cost_per_million_tokens=_cost(problem, pools, fleet.tok_s),
        optimality_gap=outcome.bound_tok_s / fleet.tok_s - 1,
        trials=outcome.trials,
        mode_tok_s=outcome.mode_tok_s,
        node_loss=NodeLoss(tok_s=lost, share=lost / fleet.tok_s),
        sizing=Sizing(binding_slos=binding_slos(pools), attainment=None) if problem.demand else None,
        assumptions=notes.assumptions(task, pools, trace is not None),
        extrapolations=notes.extrapolations(fleet),
        pools=planned,
        front=undominated([chosen, *front(search, budget)]),
        explanation=explain(search, fleet, pools),
    )
    plan._placements = placements
    return plan


def _placements(fleet: Fleet) -> dict[str, Placement]:
    """One for each pool, by its file's name."""
    placements = {}
    for option, pool_name in zip(fleet.options, pool_names([o.phase for o in fleet.options]), strict=True):
        placer, model, topology = option.space.placer, option.space.system.model, option.placing.topology
        name = f"placement-{pool_name}.json"
        loads: Literal["recorded", "synthetic"] = "recorded" if placer.recorded else "synthetic"
        packing = placer.packing(option.placing, Effort.FINAL)
        placements[name] = Placement.from_packing(packing, topology, model.moe_layer_ids, loads, model.layers)
    return placements


def _cost(problem: Problem, pools: Sequence[Pool], tok_s: float) -> float | None:
    """Per million output tokens, for the GPUs in use, at full load."""
    if problem.price is None:
        return None
    prices = {"prefill": problem.prefill_price or problem.price}
    hourly = sum(pool.instances * pool.gpus * prices.get(pool.phase, problem.price) for pool in pools)
    return hourly / (tok_s * 3600) * 1e6


def _input_files(problem: Problem) -> tuple[Path, ...]:
    named = (problem.model, problem.gpu, problem.prefill_gpu, problem.calibration, problem.trace)
    return (*(Path(name) for name in named if isinstance(name, str | Path)), *problem.loads, *problem.prefill_loads)
