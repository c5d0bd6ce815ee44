"""The goodput search from end to end."""

import itertools
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from costmodel.errors import Infeasible
from optimizer.fleet import Fleet
from optimizer.fleet.packed import packed, smallest_budget_for
from optimizer.objective import Objective
from optimizer.placer import Effort
from optimizer.search import Search
from optimizer.storage import open_study
from studies.goodput.finals import Confirmed, confirm, finalists
from studies.goodput.goal import Counts, Goal
from studies.goodput.pools import Pools, capped, starting_fleets
from studies.goodput.remedies import why_none
from studies.goodput.trials import Trials
from studies.planning import Method, Outcome

STARTUP_TRIALS = 4  # with fewer, the sampler draws at random
ROOM_FOR_A_DEMAND = 4  # starting fleets get this many times the GPUs that serve it at full load


class Attained(NamedTuple):
    outcome: Outcome
    confirmed: Confirmed


def best_goodput(goal: Goal, peak: Outcome, method: Method) -> Attained:
    """`peak` is the plan for the same budget or demand without `--attain`."""
    from optuna.samplers import TPESampler

    search, budget = Search.start(goal.task, Objective()), peak.fleet.budget
    if goal.demand:
        budget = budget.resized(*(ROOM_FOR_A_DEMAND * supply.gpus for supply in budget.supplies))
    starts = starting_fleets(search, peak.fleet.budget) + (starting_fleets(search, budget) if goal.demand else [])
    options = [option for fleet in starts for option in fleet.options]
    rooms = {o.phase: sum(p.gpus * n for p, n in fleet.counts.items() if p.phase == o.phase) for fleet in reversed(starts) for o in fleet.options}
    pools = {}
    for phase in dict.fromkeys(option.phase for option in options):
        sweep = search.sweeps[phase]
        pools[phase] = Pools(search, phase, sweep.rows[(sweep.batch > 0) & (sweep.space.gpus <= budget.of(phase).gpus)])

    with ExitStack() as stack:
        studies = {
            phase: stack.enter_context(
                open_study(
                    method.storage, f"{method.study}-{phase}", method.fingerprint, method.seed,
                    TPESampler(n_startup_trials=STARTUP_TRIALS, seed=method.seed),
                )
            )
            for phase in pools
        }
        trials = Trials(goal, pools, studies, rooms)
        done = trials.run(options, method.trials, method.progress)

    seeds = itertools.count(method.seed + 1)
    for finalist in finalists(goal, trials.curves):
        counts = _finally_placed(search, finalist.counts)
        if counts and (confirmed := confirm(goal, counts, finalist.rate, seeds)):
            fleet = packed(counts, smallest_budget_for(counts, goal.budget) if goal.demand else goal.budget)
            return Attained(Outcome(fleet, search, _bound_tok_s(search, fleet), done, exhaustive=False), confirmed)
    raise Infeasible(why_none(goal, starts))


def _finally_placed(search: Search, counts: Counts) -> Counts | None:
    search.place(list(counts), Effort.FINAL)
    placed = {capped(search.rescored(option), option.batch): count for option, count in counts.items()}
    return placed if all(option.batch for option in placed) else None


def _bound_tok_s(search: Search, fleet: Fleet) -> float:
    best = search.best_fleet(fleet.budget)
    return max(best.bound_tok_s if best else 0.0, fleet.tok_s)
