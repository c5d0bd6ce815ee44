"""`pick`: a whole plan of one fleet that a plan only lists."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from costmodel.errors import Infeasible, InputError, unknown
from costmodel.roles import MODES
from moeplan.api.arguments import known_keywords
from moeplan.api.optimize import plan_for
from moeplan.api.plan import Plan, as_plan
from moeplan.documents.units import NO_SLO, pins_of
from moeplan.documents.wording import plans_label, speed_text
from studies.front import undominated
from studies.pools import FrontPoint, PoolSummary

PLAN_AGAIN = "Plan again with `moeplan optimize --config PLAN`, and pick from the new plan."
PICKED = "This fleet was picked from another plan. Its problem pins it, and the optimality gap is within those pins."
PREFERENCES: dict[str, dict[str, Any]] = {  # the options behind each label of a shortlist
    "peak": {"prefer": "peak", "survive": 0},
    "survive": {"prefer": "peak"},
    "dependable": {"prefer": "dependable"},
    "goodput": {},
}
Fleet = tuple[Sequence[PoolSummary], dict[str, Any]]  # its pools, and the options that differ from the plan's


@known_keywords()
def pick(plan: Plan | str | Path, choice: str | int) -> Plan:
    """`choice` is a label of the plan's shortlist, or the number of a point of its front.

    The new plan's problem pins that fleet. It keeps the front, so another point can be picked from it.
    """
    plan = as_plan(plan)
    text = str(choice).strip().lower()
    pools, changes = _front_point(plan, int(text)) if text.isdecimal() else _shortlisted(plan, text)
    if len(pools) not in map(len, MODES.values()) or len({pool.phase for pool in pools}) < len(pools):
        raise InputError(f"that fleet mixes sizes of instance, and no router would load them by size. {PLAN_AGAIN}")
    problem = plan.problem.replace(pin=_pins(plan, pools), attention_ffn=False, **changes)
    try:
        picked = plan_for(problem)
    except Infeasible:
        changed = "the plan was edited, or made by another release"
        raise Infeasible(f"that fleet no longer fits or reaches its speed: {changed}. {PLAN_AGAIN}") from None
    if not plan.max_context:  # its other fleets' figures no longer hold
        return picked.replace(assumptions=[PICKED, *picked.assumptions])
    same_question = not text.isdecimal() and problem.survive == plan.problem.survive
    return _with_shortlist_and_front(_with_limits_of(pools, picked), plan, pools, same_question)


def _pins(plan: Plan, pools: Sequence[PoolSummary]) -> tuple[str, ...]:
    """A plan without `max_context` counted less of the engine's memory, so its batches are chosen again."""
    free = () if plan.max_context else tuple(f"{pool.phase}.{pool.role.batch_field}=" for pool in pools)
    return tuple(pin for pin in pins_of(pools) if not pin.startswith(free))


def _with_limits_of(pools: Sequence[PoolSummary], picked: Plan) -> Plan:
    """Its batches are pinned now, but the pools know what limited them."""
    limits = [pool.batch_limited_by for pool in pools]
    planned = [pool.replace(batch_limited_by=limit) for pool, limit in zip(picked.pools, limits, strict=True)]
    sizing = picked.sizing
    if sizing and not sizing.binding_slos:
        sizing = sizing.replace(binding_slos=sorted({"tpot", "ttft"} & set(limits)))
    return picked.replace(pools=planned, sizing=sizing, assumptions=[PICKED, *picked.assumptions])


def _with_shortlist_and_front(picked: Plan, plan: Plan, pools: Sequence[PoolSummary], same_question: bool) -> Plan:
    """With the first plan's shortlist and front, as far as they answer the new plan's question."""
    if same_question:
        lines = {line.label: line for line in plan.shortlist}
        if picked.goodput:
            lines["goodput"] = next(line for line in plan.shortlist if line.pools == pools).replace(label="goodput")
    else:
        lines = {line.label: line for line in picked.shortlist if line.label in (plans_label(picked), "goodput")}
    picked = picked.replace(shortlist=list(lines.values()))
    if picked.problem.demand and picked.gpus.budget != plan.gpus.budget:
        return picked
    picked_point = FrontPoint(**picked.model_dump(include=FrontPoint.model_fields.keys() - {"pools"}), pools=pools)
    return picked.replace(points=undominated([picked_point, *(point for point in plan.points if point.pools != pools)]))


def _shortlisted(plan: Plan, label: str) -> Fleet:
    entries = {entry.label: entry for entry in plan.shortlist}
    if label not in entries:
        cause = unknown("choice", label, entries) if entries else "the plan has no shortlist."
        raise InputError(f"{cause} You can also give a point of the front, from 0 to {len(plan.points) - 1}.")
    return entries[label].pools, PREFERENCES[label]


def _front_point(plan: Plan, number: int) -> Fleet:
    """A point is for full load in the plan's budget, and its own speed becomes the SLO."""
    if number >= len(plan.points):
        raise InputError(
            f"the front has no point {number}. Give one from 0 to {len(plan.points) - 1}, as in front.csv."
        )
    point = plan.points[number]
    changes: dict[str, Any] = dict.fromkeys(("demand", "headroom", "attain", "scale_trace"))
    speed = speed_text(point.tok_s_per_user)
    changes["slo"] = f"{speed}tps" if float(speed) else NO_SLO
    if plan.prefix_cache and plan.prefix_cache.source != "given" and point.pools[-1].role.prefills:
        changes["survive"] = 0  # a lost node takes its hits along, and the further prefill then slows every answer
    if plan.problem.demand:
        changes |= _budget_of(plan)
    return point.pools, changes


def _budget_of(plan: Plan) -> dict[str, int]:
    """Of a plan that was sized for a demand: up to the last GPU that it uses, of each kind."""

    def span(phases: set[str]) -> int:
        pools = [pool for pool in plan.pools if pool.phase in phases]
        node = plan.problem.gpu_spec(pools[0].phase).gpus_per_node
        first_node = min(nodes[0] for pool in pools for nodes in pool.nodes)
        return max(
            (max(nodes) - first_node) * node + first_gpu + min(pool.gpus, node)
            for pool in pools
            for nodes, first_gpu in zip(pool.nodes, pool.first_gpu, strict=True)
        )

    if plan.problem.prefill_gpu:
        return {"gpus": span({"decode"}), "prefill_gpus": span({"prefill"})}
    return {"gpus": span({pool.phase for pool in plan.pools})}
