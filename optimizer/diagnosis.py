"""Why a task has no plan."""

import math

from constraints import Slo, excesses, reasons
from costmodel.errors import Infeasible
from optimizer.budget import Budget
from optimizer.goal import Goal
from optimizer.judges import ReplayJudge
from optimizer.reach import latencies, quickest
from optimizer.remedies import DEMAND, SURVIVE, Question, changes, remedies
from optimizer.search import Search
from optimizer.tail_remedies import idle_remedies
from optimizer.task import Task


def start(task: Task, goal: Goal, seed: int = 0, given_demand: float | None = None) -> Search:
    """`Search.start`, with remedies where a phase has no layout at all."""
    try:
        return Search.start(task, seed)
    except Infeasible as fault:
        raise Infeasible(f"{fault}{remedies(_question(task, goal, given_demand))}") from None


def diagnose(search: Search, goal: Goal, given_demand: float | None = None) -> str:
    """Why the search found no plan, and what would have one. `given_demand` is the --demand behind the goal's."""
    question = _question(search.task, goal, given_demand)
    if question.fleet and isinstance(search.judge, ReplayJudge):
        return _failed_replays(search.judge, question)
    return _cause(search.at_full_load(), question) + remedies(question)


def _question(task: Task, goal: Goal, given_demand: float | None) -> Question:
    return Question(task, goal.budget, goal.preference.lost_nodes, goal.demand, given_demand)


def _failed_replays(judge: ReplayJudge, question: Question) -> str:
    """The diagnosis where some fleet has the capacity and serves the mean request, but none held in replay."""
    from optimizer.replay import Simulation

    promise = judge.promise
    asked = "no fleet serves the demand"
    if promise.share and not promise.of_idle:
        asked = f"no fleet keeps {100 * promise.share:g}% of the requests within the SLOs"
    if promise.share and question.fleet:
        idle = Simulation(question.fleet.deployment, question.task.traffic, judge.seed).idle
        if why := idle_remedies(promise, [idle, *judge.idle_runs]):
            return f"{asked}: {why}"
    if question.given_demand and (fewer := changes(question, [DEMAND])):
        if any("instances" in pins for pins in question.task.pins.values()):
            asked += " with the pinned instances"
        return f"{asked}. {fewer[0]}"
    return f"{asked}, though an idle one would. Loosen the SLOs, or give a lower --attain."


def _cause(search: Search, question: Question) -> str:
    slo = question.task.slo
    budget = question.room
    survive = question.survive
    where = f"on {budget.total:,} GPUs" if question.demand is None else "on any budget"
    if question.demand and question.without([DEMAND]).has_plan:
        return f"no fleet of up to {budget.supplies[0].gpus:,} GPUs meets the demand within these limits."
    if survive and question.without([SURVIVE] if question.demand is None else [SURVIVE, DEMAND]).has_plan:
        lost = f"{survive:,} nodes" if survive > 1 else "a node"
        return f"no plan {where} survives the loss of {lost}: every phase must keep an instance on other nodes."
    least_ttft_s = quickest(search, budget, "ttft_s", Slo())
    if math.isinf(least_ttft_s):
        return _nearest_miss(search, budget, where)
    speed = f"reaches {1 / slo.tpot_s:g} tok/s per user"
    first_token = f"gives the first token within {slo.ttft_s:g} s"
    missed = {first_token: least_ttft_s > slo.ttft_s, speed: quickest(search, budget, "tpot_s", Slo()) > slo.tpot_s}
    if any(missed.values()):
        return f"no plan {where} {', and none '.join(words for words, is_missed in missed.items() if is_missed)}."
    if math.isinf(quickest(search, budget, "tpot_s", slo)):
        return f"no plan {where} both {speed} and {first_token}."
    if search.task.traffic.hit_curve:
        fix = "Raise --host-cache-gib."
        if not search.task.traffic.requests_differ:
            fix += " If all prompts share one prefix, give --conversations 1."
        return f"the SLOs can be met only with more cache hits than the fleet has room for. {fix}"
    return f"the instances do not fit the racks of {budget.total:,} GPUs."


def _nearest_miss(search: Search, budget: Budget, where: str) -> str:
    """Says which instance comes nearest to fitting, among those that the budget could hold."""
    misses = []
    parts = [part for arrangement in search.arrangements for part in arrangement.parts]
    for part in parts:
        phase = part.space.phase
        layouts = latencies(part, survive=0)
        within = layouts.gpus <= budget.of(phase).gpus
        if within.any() and not layouts.fits[within].any():
            c = part.sweep.candidates(part.rows[within])
            checks = part.space.batcher.score(c, 1, Slo()).checks
            excess = excesses(checks, len(c)).max(axis=0)
            i = int(excess.argmin())
            nearest = f"the nearest {phase} instance, on {c.column('gpus')[i]:g} GPUs"
            misses.append((excess[i], f"{nearest}, fails on {reasons(checks, len(c), i)}."))
    if misses:
        return f"nothing fits {where}: {min(misses)[1]}"
    pinned = " and matches the pins" if any(search.task.pins.values()) else ""
    return f"{budget.total:,} GPUs cannot hold, for every phase, an instance that fits in memory{pinned}."
