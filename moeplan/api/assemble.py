"""From the fleets that a search chose to the plan's document."""

from collections.abc import Mapping, Sequence
from typing import Literal

from costmodel.context import max_context
from costmodel.specs import Model
from moeplan.api import intervals, notes
from moeplan.api.plan import Plan
from moeplan.documents.placement import Placement
from moeplan.documents.plan import Gpus, Sizing
from moeplan.documents.problem import Problem
from moeplan.version import __version__
from optimizer.fleet import Fleet
from optimizer.goal import Goal
from optimizer.placer import Effort, Placer, Placing
from optimizer.search import Search
from optimizer.task import Task
from studies.attention_ffn import AttentionFfn
from studies.explain.alternatives import Alternatives
from studies.explain.explanation import explain
from studies.front import front, point, undominated
from studies.outlook import Outlook
from studies.pools import PlannedPool, PoolSummary
from studies.prefix_cache import PrefixCache
from studies.rivals import Rival, Rivals
from studies.shortlist import Label, Outcome, label_of


def assemble(problem: Problem, search: Search, goal: Goal, outcomes: Mapping[Label, Outcome]) -> Plan:
    """Whatever the goal, the plan's front and rivals are for its budget at full load."""
    task = search.task
    label = label_of(goal.preference)
    outcome = outcomes[label]
    fleet = outcome.verdict.fleet
    delivery = outcome.delivery
    compared = intervals.outlooks_of(task, [(listed.verdict.fleet, listed.delivery) for listed in outcomes.values()])
    outlook = compared[list(outcomes).index(label)]
    shortlist = {entry.label: entry for entry in intervals.shortlisted(outcomes, compared, bool(problem.demand))}
    pools = shortlist[label].pools
    goodput = None
    if outcome.goodput:
        goodput = intervals.with_interval(outcome.goodput, outlook, search, goal.lost_nodes, delivery.requests_per_s)
        shortlist["goodput"] = shortlist[label].replace(label="goodput", goodput=goodput)

    full_load = search.at_full_load()
    in_budget = Goal(fleet.budget, goal.preference)
    rivals = Rivals(full_load, in_budget, Rival(fleet, delivery, outcome.surviving_tok_s or delivery.tok_s))
    alternatives = Alternatives(full_load.only(lambda way: way.mode == fleet.mode), in_budget, fleet, delivery.tok_s)
    chosen = point(fleet, delivery, pools, outlook)
    by_mode = rivals.by_mode()
    other_modes = [rival for mode, rival in by_mode.items() if mode != fleet.mode]

    budget = fleet.gpus if problem.demand else fleet.budget.total
    hourly = _cost_per_hour(problem, pools)
    rate = outcome.verdict.rate if task.promise.share else delivery.requests_per_s
    placements = _placements(fleet)
    plan = Plan(
        moeplan_version=__version__,
        problem=problem.replace(storage=None, study=None),
        workload=delivery.workload,
        mode=fleet.mode,
        mode_tok_s={mode: rival.delivery.tok_s if rival else None for mode, rival in by_mode.items()},
        mode_chance=intervals.mode_chance(task, outlook, delivery.tok_s, other_modes),
        gpus=Gpus(budget=budget, used=fleet.gpus, idle=budget - fleet.gpus),
        idle_reason=None if problem.demand else notes.idle_reason(task, fleet),
        **chosen.model_dump(exclude={"pools"}),
        tpot_ms=delivery.tpot_s * 1e3,
        ttft_ms=delivery.ttft_s * 1e3,
        requests_per_s=delivery.requests_per_s,
        max_context=max_context(fleet.deployment, delivery.workload),
        cost_per_hour=hourly,
        cost_per_million_tokens=None if hourly is None else hourly / (delivery.tok_s * 3600) * 1e6,
        optimality_gap=max(rivals.bound_tok_s() / delivery.tok_s - 1, 0.0),
        trials=search.trials.done if search.trials else None,
        node_loss=outcome.node_loss,
        surviving_tok_s=outcome.surviving_tok_s,
        shortlist=list(shortlist.values()),
        sizing=_sizing(outcome, pools, outlook, goal.demand or problem.demand) if problem.demand else None,
        goodput=goodput,
        prefix_cache=PrefixCache.of(fleet.deployment, delivery, rate, task.traffic),
        attention_ffn=AttentionFfn.of(rivals) if problem.attention_ffn else None,
        idle_slo_misses=_idle_slo_misses(task, fleet, rate, problem.seed),
        assumptions=notes.assumptions(task, pools, delivery.workload),
        extrapolations=list(delivery.extrapolations),
        pools=_planned(fleet, pools, list(placements)),
        front=undominated([chosen, *front(full_load, in_budget)]),
        explanation=explain(fleet, pools, delivery.workload, None if outcome.goodput else alternatives),
    )
    plan._placements = placements
    return plan


def _planned(fleet: Fleet, pools: Sequence[PoolSummary], placements: Sequence[str]) -> list[PlannedPool]:
    return [
        PlannedPool(
            **dict(pool),
            placement=name,
            nodes=[location.nodes for location in locations],
            first_gpu=[location.first_gpu for location in locations],
        )
        for pool, name, locations in zip(pools, placements, fleet.locations(), strict=True)
    ]


def _placements(fleet: Fleet) -> dict[str, Placement]:
    """One for each pool, by its file's name."""
    return {
        f"placement-{option.phase}.json": placement_of(option.space.placer, option.placing, option.space.system.model)
        for option in fleet.options
    }


def placement_of(placer: Placer, placing: Placing, model: Model) -> Placement:
    loads: Literal["recorded", "synthetic"] = "recorded" if placer.recorded else "synthetic"
    packing = placer.packing(placing, Effort.FINAL)
    return Placement.from_packing(packing, placing.topology, model.moe_layer_ids, loads, model.layers)


def _sizing(outcome: Outcome, pools: Sequence[PoolSummary], outlook: Outlook, demand: float) -> Sizing:
    """An SLO binds if requests miss it in replay, or else if it keeps a pool from a larger batch."""
    missed = outcome.verdict.most_missed
    limiting = sorted({pool.batch_limited_by for pool in pools} & {"tpot", "ttft"})
    low, high = intervals.gpus_needed(outlook, outcome.verdict.fleet, demand)
    slos = [missed] if missed else limiting
    return Sizing(binding_slos=slos, attainment=outcome.verdict.attainment, gpus_low=low, gpus_high=high)


def _idle_slo_misses(task: Task, fleet: Fleet, rate: float, seed: int) -> float | None:
    """The share of the requests that miss an SLO on an idle fleet, if the plan was replayed."""
    if not (task.traffic.requests_differ or task.promise.share):
        return None
    from optimizer.replay import Simulation

    return float(Simulation(fleet.deployment, task.traffic.at(rate), seed).idle.missed(task.slo).sum())


def _cost_per_hour(problem: Problem, pools: Sequence[PoolSummary]) -> float | None:
    """Hourly cost of the GPUs in use."""
    if problem.price is None:
        return None
    return sum(pool.instances * pool.gpus * problem.price_of(pool.phase) for pool in pools)
