"""The goodput search from end to end."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from costmodel.errors import Infeasible
from optimizer.fleet import Fleet
from optimizer.objective import Objective
from optimizer.placer import Effort
from optimizer.search import Search
from optimizer.storage import open_study
from optimizer.task import Budget
from studies.goodput.counts import Curves, fleet_of
from studies.goodput.finals import Confirmed, confirm, finalists
from studies.goodput.goal import Counts, Goal
from studies.goodput.pools import Pools, capped, start_of, starting_fleets
from studies.goodput.remedies import why_none
from studies.goodput.trials import Trials
from studies.planning import Method, Outcome

# The shares of the trials at which the first climb ends, and the sampling. The rest are for a second climb.
CLIMBED_SHARE, SAMPLED_SHARE = 0.4, 0.8
ROOM_FOR_A_DEMAND = 4  # times the GPUs that serve it at full load


def best_goodput(goal: Goal, at_full_load: Budget, method: Method) -> tuple[Outcome, Confirmed]:
    """`at_full_load` is the goal's budget, or the one that serves its demand without `--attain`."""
    search = Search.start(goal.task, Objective(goal.survive))
    starts = starts_for(goal, search, at_full_load)
    with trials_from(goal, search, starts, method) as trials:
        trials.try_starts((start_of(option) for fleet in starts for option in fleet.options), method.trials)
        trials.climb(method.trials, CLIMBED_SHARE)
        trials.sample(method.trials, SAMPLED_SHARE)
        done = trials.climb(method.trials)
    if not (found := winner(goal, search, trials.curves)):
        raise Infeasible(why_none(goal, starts))
    fleet, confirmed = found
    peak = Search.start(goal.task, Objective()).best_fleet(fleet.budget) or fleet
    return Outcome(fleet, search, max(peak.bound_tok_s, fleet.tok_s), done, exhaustive=False), confirmed


def starts_for(goal: Goal, search: Search, budget: Budget) -> list[Fleet]:
    """A small demand may need larger instances for its tail than its throughput would pay for."""
    larger = budget.resized(*(max(ROOM_FOR_A_DEMAND * s.gpus, 4 * s.gpu.gpus_per_node) for s in budget.supplies))
    return starting_fleets(search, budget) + (starting_fleets(search, larger) if goal.demand else [])


@contextmanager
def trials_from(goal: Goal, search: Search, starts: Sequence[Fleet], method: Method) -> Iterator[Trials]:
    """With a study for each phase that some starting fleet uses."""
    from optuna.samplers import TPESampler

    pools, studies = {}, {}
    with ExitStack() as stack:
        for phase in dict.fromkeys(option.phase for fleet in starts for option in fleet.options):
            pools[phase] = Pools.beside(search, phase, starts)
            name, sampler = f"{method.study}-{phase}", TPESampler(seed=method.seed)
            opened = open_study(method.storage, name, method.fingerprint, method.seed, sampler)
            studies[phase] = stack.enter_context(opened)
        yield Trials(goal, pools, studies, method.progress)


def winner(goal: Goal, search: Search, curves: Curves) -> tuple[Fleet, Confirmed] | None:
    seeds = itertools.count(goal.traffic.seed + 1)
    for finalist in finalists(goal, curves):
        counts = _finally_placed(search, finalist.counts)
        if counts and (confirmed := confirm(goal, counts, finalist.rate, seeds)):
            return fleet_of(goal, counts), confirmed
    return None


def _finally_placed(search: Search, counts: Counts) -> Counts | None:
    search.place(list(counts), Effort.FINAL)
    placed = {capped(search.rescored(option), option.batch): count for option, count in counts.items()}
    return placed if all(option.batch for option in placed) else None
