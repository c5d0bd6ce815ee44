"""Why a task has no plan."""

import math

from constraints import Slo, excesses, reasons
from costmodel.errors import Infeasible
from optimizer.objective import Objective
from optimizer.reach import latencies, quickest
from optimizer.remedies import DEMAND, SURVIVE, Demand, Question, remedies
from optimizer.search import Search
from optimizer.task import Budget, Task


def start(task: Task, objective: Objective, budget: Budget, demand: Demand | None = None) -> Search:
    """`Search.start`, with remedies where a phase has no layout at all."""
    try:
        return Search.start(task, objective)
    except Infeasible as fault:
        raise Infeasible(f"{fault}{remedies(Question(task, budget, objective.survive, demand))}") from None


def diagnose(search: Search, budget: Budget, demand: Demand | None = None) -> str:
    """Why the budget has no plan, or no budget has one for the demand, and what would have one."""
    question = Question(search.task, budget, search.objective.survive, demand)
    return _cause(search.under(Objective()), question) + remedies(question)


def _cause(search: Search, question: Question) -> str:
    slo, budget, survive = question.task.slo, question.room, question.survive
    where = "on any budget" if question.demand else f"on {budget.total:,} GPUs"
    if question.demand and question.without([DEMAND]).has_plan:
        return f"no fleet of up to {budget.supplies[0].gpus:,} GPUs meets the demand within these limits."
    if survive and question.without([SURVIVE, *[DEMAND] * bool(question.demand)]).has_plan:
        lost = f"{survive:,} nodes" if survive > 1 else "a node"
        return f"no plan {where} survives the loss of {lost}: every phase must keep an instance on other nodes."
    least_ttft_s = quickest(search, budget, "ttft_s", Slo())
    if math.isinf(least_ttft_s):
        return _nearest_miss(search, budget, where)
    speed, first_token = f"reaches {1 / slo.tpot_s:g} tok/s per user", f"gives the first token within {slo.ttft_s:g} s"
    missed = {first_token: least_ttft_s > slo.ttft_s, speed: quickest(search, budget, "tpot_s", Slo()) > slo.tpot_s}
    if any(missed.values()):
        return f"no plan {where} {', and none '.join(words for words, is_missed in missed.items() if is_missed)}."
    if math.isinf(quickest(search, budget, "tpot_s", slo)):
        return f"no plan {where} both {speed} and {first_token}."
    return f"the instances do not fit the racks of {budget.total:,} GPUs."


def _nearest_miss(search: Search, budget: Budget, where: str) -> str:
    """Among the instances that the budget could hold."""
    misses = []
    for part in (part for arrangement in search.arrangements for part in arrangement.parts):
        phase, own = part.space.phase, latencies(part, survive=0)
        within = own.gpus <= budget.of(phase).gpus
        if within.any() and not own.fits[within].any():
            c = part.sweep.candidates(part.rows[within])
            _, checks = part.space.batcher.score(c, 1, Slo())
            excess = excesses(checks, len(c)).max(axis=0)
            i = int(excess.argmin())
            nearest = f"the nearest {phase} instance, on {c.column('gpus')[i]:g} GPUs"
            misses.append((excess[i], f"{nearest}, fails on {reasons(checks, len(c), i)}."))
    if misses:
        return f"nothing fits {where}: {min(misses)[1]}"
    pinned = " and matches the pins" * any(search.task.pins.values())
    return f"{budget.total:,} GPUs cannot hold, for every phase, an instance that fits in memory{pinned}."
