"""`optimize`: from a Problem to a Plan."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from costmodel.errors import InputError, InputWarning
from costmodel.limits import MAX_GPUS
from costmodel.specs import Trace
from moeplan.api import hits, notes
from moeplan.api.doubts import doubts
from moeplan.api.plan import Plan
from moeplan.documents import tasks
from moeplan.documents.placement import Placement
from moeplan.documents.plan import Goodput, Gpus, Sizing
from moeplan.documents.problem import Problem
from moeplan.files.traces import describe_trace
from moeplan.version import __version__
from optimizer.fleet import Fleet
from optimizer.objective import Objective
from optimizer.placer import Effort
from optimizer.progress import Progress
from optimizer.search import mode_of
from studies.attention_ffn import AttentionFfn
from studies.explain.explanation import explain
from studies.front import front, point, undominated
from studies.idle import idle_times
from studies.planning import Method, Outcome, best_plan
from studies.pools import PlannedPool, Pool, describe, pool_names
from studies.prefix_cache import HitCurve, HitSearch, PrefixCache, at_its_own_hit
from studies.shortlist import (
    NodeLoss,
    label_of,
    objectives,
    shortlist,
    shortlist_by_hits,
    shortlisted,
    with_ties_broken,
)
from studies.sizing import binding_slos, smallest_plan


def optimize(problem: Problem, *, progress: Progress | None = None) -> Plan:
    """The best plan for the problem's objective. `progress` is called with the trials done and their limit."""
    return plan_for(problem, progress)


def plan_for(problem: Problem, progress: Progress | None = None, hits_as_given: bool = False) -> Plan:
    """With `hits_as_given`, a trace has the hits of a cache that never evicts."""
    given, problem = problem, tasks.with_a_cache_that_runs(problem.resolved())
    trace = tasks.trace(problem)
    if (budget := tasks.budget(problem)).total > MAX_GPUS:
        raise InputError(f"{budget.total:,} GPUs are past the limit of {MAX_GPUS:,}. Give a smaller budget.")
    task = tasks.task(problem, trace)
    fingerprint = tasks.fingerprint(problem, task)
    study = problem.study or f"moeplan-{fingerprint[:12]}"
    method = Method(problem.search, problem.trials, problem.storage, study, fingerprint, problem.seed, progress)

    label = label_of(problem.prefer, problem.survive)
    objective, tok_s = objectives(problem.survive)[label], problem.rate and problem.rate * task.workload.output_len
    curve, any_hit_bound = None if hits_as_given else hits.hit_curve(problem, trace, task.workload), 0.0
    by_hits = HitSearch(task, curve, budget, objective, problem.rate) if curve else None
    if by_hits:
        task, _, any_hit_bound = by_hits.best()
    first = replace(method, progress=None) if problem.attain else method
    outcome = with_ties_broken(
        smallest_plan(task, budget, tok_s, objective, first, problem.demand)
        if tok_s
        else best_plan(task, budget, objective, first)
    )
    outcome = replace(outcome, bound_tok_s=max(outcome.bound_tok_s, any_hit_bound))
    answers: dict[str, Any] = {
        "shortlist": shortlist_by_hits(outcome.fleet, label, problem.survive, by_hits)
        if by_hits
        else shortlist(outcome, label, problem.survive, tok_s),
        "mode_tok_s": by_hits.mode_tok_s(outcome.fleet) if by_hits else outcome.mode_tok_s,
        "attention_ffn": AttentionFfn.of(outcome.search, outcome.fleet, by_hits) if problem.attention_ffn else None,
    }
    if problem.attain:
        outcome, attained = _attain(problem, outcome, method, trace, curve)
        answers |= attained | {
            "shortlist": [*answers["shortlist"], shortlisted("goodput", outcome.fleet, problem.survive)]
        }
    plan = _plan(problem, outcome, trace, curve, answers)
    for message in doubts(plan, given):
        warnings.warn(message, InputWarning, stacklevel=3)
    plan._inputs = _input_files(given)
    return plan


def _attain(
    problem: Problem, peak: Outcome, method: Method, trace: Trace | None, curve: HitCurve | None
) -> tuple[Outcome, dict[str, Any]]:
    """The fleet with the best goodput, and the fields that its plan has for that."""
    from studies.goodput import Goal, best_goodput
    from studies.replay import Traffic

    task = replace(peak.search.task, prefix_tokens=0.0, retention=0.0)  # the replays keep real caches instead
    traffic = Traffic.of(trace, task.workload, problem.seed, problem.scale_trace or "rate")
    reuse = hits.reuse(problem, trace, task.workload, problem.seed)
    goal = Goal(task, tasks.budget(problem), traffic, problem.attain or 1.0, problem.rate, problem.survive, reuse)
    outcome, (rate, attainment, most_missed) = best_goodput(goal, peak.fleet.budget, method)
    if curve:
        outcome = at_its_own_hit(outcome, curve, rate)
    goodput = Goodput(requests_per_s=rate, tok_s=rate * task.workload.output_len, attainment=attainment)
    sizing = Sizing(binding_slos=most_missed, attainment=attainment) if problem.demand else None
    return outcome, {"goodput": goodput, "sizing": sizing}


def _plan(
    problem: Problem, outcome: Outcome, trace: Trace | None, curve: HitCurve | None, answers: dict[str, Any]
) -> Plan:
    """`answers` are the fields that do not follow from the outcome's fleet."""
    fleet, search, task, budget = outcome.fleet, outcome.search, outcome.search.task, outcome.fleet.budget
    pools = [
        pool.replace(batch_limited_by="attain") if option.batch < search.rescored(option).batch else pool
        for option, pool in zip(fleet.options, describe([fleet], [task.slo])[0], strict=True)
    ]
    chosen, placements = point(fleet, pools), _placements(fleet)
    sizing = Sizing(binding_slos=binding_slos(pools), attainment=None) if problem.demand else None
    planned = [
        PlannedPool(
            **dict(pool), placement=name, nodes=[at.nodes for at in own], first_gpu=[at.first_gpu for at in own]
        )
        for pool, name, own in zip(pools, placements, fleet.locations.values(), strict=True)
    ]
    hourly, rate = _cost_per_hour(problem, pools), fleet.tok_s / task.workload.output_len
    total = fleet.gpus if problem.demand else budget.total
    requests, *assumptions = notes.assumptions(task, pools, trace is not None)
    for note in [] if problem.attain else notes.slow_receiver(task, pools):
        assumptions.insert(0, note)
        if problem.ttft:
            warnings.warn(note, InputWarning, stacklevel=4)
    plan = Plan(
        moeplan_version=__version__,
        problem=problem.replace(storage=None, study=None),
        workload=task.workload,
        mode=mode_of(fleet),
        gpus=Gpus(budget=total, used=fleet.gpus, idle=total - fleet.gpus),
        idle_reason=None
        if problem.demand
        else notes.idle_reason(task, fleet, "goodput" if problem.attain else "throughput"),
        **chosen.model_dump(exclude={"pools"}),
        tpot_ms=max(pool.tpot_ms or 0.0 for pool in pools),
        ttft_ms=max(pool.ttft_ms or 0.0 for pool in pools),
        requests_per_s=rate,
        cost_per_million_tokens=hourly and hourly / (fleet.tok_s * 3600) * 1e6,
        cost_per_hour=hourly,
        optimality_gap=outcome.bound_tok_s / fleet.tok_s - 1,
        trials=outcome.trials,
        node_loss=NodeLoss.of(fleet),
        surviving_tok_s=fleet.surviving_tok_s if problem.survive else None,
        prefix_cache=PrefixCache.of(task, pools, answers["goodput"].requests_per_s if problem.attain else rate, curve),
        idle_slo_misses=idle_times(pools, task.systems, trace).missed(task.slo) if trace else None,
        **{"sizing": sizing} | answers,
        assumptions=[requests, *describe_trace(trace), *notes.routing(fleet), *assumptions],
        extrapolations=notes.extrapolations(fleet),
        pools=planned,
        front=undominated([chosen, *front(search.under(Objective()), budget)]),
        explanation=explain(search, fleet, pools, alternatives=not problem.attain),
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


def _cost_per_hour(problem: Problem, pools: Sequence[Pool]) -> float | None:
    """Of the GPUs in use."""
    if problem.price is None:
        return None
    prices = {"prefill": problem.prefill_price or problem.price}
    return sum(pool.instances * pool.gpus * prices.get(pool.phase, problem.price) for pool in pools)


def _input_files(problem: Problem) -> tuple[Path, ...]:
    named = (problem.model, problem.gpu, problem.prefill_gpu, problem.calibration, problem.trace)
    return (*(Path(name) for name in named if isinstance(name, str | Path)), *problem.loads, *problem.prefill_loads)
