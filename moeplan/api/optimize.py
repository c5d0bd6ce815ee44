"""`optimize`: from a Problem to a Plan."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from costmodel.errors import InputError
from costmodel.limits import MAX_GPUS
from costmodel.specs import Trace
from moeplan.api import notes
from moeplan.api.plan import Plan
from moeplan.documents import tasks
from moeplan.documents.placement import Placement
from moeplan.documents.plan import Gpus, Sizing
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
from studies.goodput import Goodput
from studies.planning import Method, Outcome, best_plan
from studies.pools import PlannedPool, Pool, describe, pool_names
from studies.replay import Traffic
from studies.shortlist import NodeLoss, Shortlisted, label_of, objectives, shortlist, with_ties_broken
from studies.sizing import binding_slos, smallest_plan


def optimize(problem: Problem, *, progress: Progress | None = None) -> Plan:
    """The best plan for the problem's objective. `progress` is called with the trials done and their limit."""
    given, problem = problem, tasks.with_a_cache_that_runs(problem.resolved())
    trace = read_trace(problem.trace) if problem.trace else None
    if (budget := tasks.budget(problem)).total > MAX_GPUS:
        raise InputError(f"{budget.total:,} GPUs are past the limit of {MAX_GPUS:,}. Give a smaller budget.")
    task = tasks.task(problem, trace)
    fingerprint = tasks.fingerprint(problem, task)
    study = problem.study or f"moeplan-{fingerprint[:12]}"
    method = Method(problem.search, problem.trials, problem.storage, study, fingerprint, problem.seed, progress)

    objective = objectives(problem.survive)[label_of(problem.prefer, problem.survive)]
    if problem.demand:
        outcome, sizing = _size(problem, task, objective, method, trace)
    else:
        outcome, sizing = with_ties_broken(best_plan(task, budget, objective, method)), None
    plan = _plan(problem, task, outcome, sizing, traced=trace is not None)
    plan._inputs = _input_files(given)
    return plan


def _size(
    problem: Problem, task: Task, objective: Objective, method: Method, trace: Trace | None
) -> tuple[Outcome, Sizing]:
    """The SLO that binds is the one that a smaller fleet missed most in replay, or else one that caps a batch."""
    rate, traffic = (problem.demand or 0) * (1 + problem.headroom), Traffic.of(trace, task.workload, problem.seed)
    goodput = Goodput(task, traffic, rate, problem.attain) if problem.attain else None
    tok_s = rate * task.workload.output_len
    outcome = smallest_plan(task, tasks.budget(problem), tok_s, goodput or objective, method, problem.demand)
    outcome = outcome if goodput else with_ties_broken(outcome)  # spare capacity is no tie in a replay
    binding = (goodput and goodput.binding_slos()) or binding_slos(describe([outcome.fleet], [task.slo])[0])
    attainment = goodput.attainment(outcome.fleet, task.slo) if goodput else None
    return outcome, Sizing(binding_slos=binding, attainment=attainment)


def _plan(problem: Problem, task: Task, outcome: Outcome, sizing: Sizing | None, traced: bool) -> Plan:
    fleet, search, budget = outcome.fleet, outcome.search, outcome.fleet.budget
    pools = describe([fleet], [task.slo])[0]
    chosen, placements = point(fleet, pools), _placements(fleet)
    planned = [
        PlannedPool(
            **dict(pool), placement=name, nodes=[at.nodes for at in own], first_gpu=[at.first_gpu for at in own]
        )
        for pool, name, own in zip(pools, placements, fleet.locations.values(), strict=True)
    ]
    hourly = _cost_per_hour(problem, pools)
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
        cost_per_million_tokens=hourly and hourly / (fleet.tok_s * 3600) * 1e6,
        cost_per_hour=hourly,
        optimality_gap=outcome.bound_tok_s / fleet.tok_s - 1,
        trials=outcome.trials,
        mode_tok_s=outcome.mode_tok_s,
        node_loss=NodeLoss.of(fleet),
        surviving_tok_s=fleet.surviving_tok_s if problem.survive else None,
        shortlist=_shortlist(problem, outcome),
        sizing=sizing,
        assumptions=notes.assumptions(task, pools, traced),
        extrapolations=notes.extrapolations(fleet),
        pools=planned,
        front=undominated([chosen, *front(search.under(Objective()), budget)]),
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


def _shortlist(problem: Problem, outcome: Outcome) -> list[Shortlisted]:
    """Only the plan is replayed, so under --attain the others get its GPUs rather than its demand."""
    rate = None if problem.attain else problem.demand and problem.demand * (1 + problem.headroom)
    tok_s = rate and rate * outcome.search.task.workload.output_len
    return shortlist(outcome, label_of(problem.prefer, problem.survive), problem.survive, tok_s)


def _cost_per_hour(problem: Problem, pools: Sequence[Pool]) -> float | None:
    """Of the GPUs in use."""
    if problem.price is None:
        return None
    prices = {"prefill": problem.prefill_price or problem.price}
    return sum(pool.instances * pool.gpus * prices.get(pool.phase, problem.price) for pool in pools)


def _input_files(problem: Problem) -> tuple[Path, ...]:
    named = (problem.model, problem.gpu, problem.prefill_gpu, problem.calibration, problem.trace)
    return (*(Path(name) for name in named if isinstance(name, str | Path)), *problem.loads, *problem.prefill_loads)
