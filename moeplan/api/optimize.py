"""`optimize`: from a Problem to a Plan."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from costmodel.errors import Infeasible, warn
from moeplan.api.advice import advice
from moeplan.api.arguments import known_keywords
from moeplan.api.assemble import assemble
from moeplan.api.doubts import doubts
from moeplan.api.plan import Plan
from moeplan.documents import tasks
from moeplan.documents.problem import Problem
from optimizer.diagnosis import diagnose, start
from optimizer.goal import Goal
from optimizer.progress import Progress
from optimizer.search import Search
from optimizer.storage import open_study
from optimizer.trials import Trials
from studies.held_hits import MOST_SEARCHES, tpot_with_a_free_chunk, tpot_without_room, within_ttft
from studies.routed_hits import with_routed_hits
from studies.shortlist import Label, Outcome, label_of, shortlist

Narrow = Callable[[Search], Search]


class Swept(NamedTuple):
    """A problem whose layouts are scored, but for which no fleet is chosen yet."""

    given: Problem
    problem: Problem  # with its defaults
    goal: Goal
    search: Search


@known_keywords()
def optimize(problem: Problem, *, progress: Progress | None = None) -> Plan:
    """The best plan for the problem. `progress` is called with the trials done and their limit."""
    return finished(swept(problem), progress, advises=True)


def plan_for(given: Problem, progress: Progress | None = None, goal: Goal | None = None) -> Plan:
    """Without advice. `goal` replaces the problem's own."""
    return finished(swept(given, goal), progress)


def swept(given: Problem, goal: Goal | None = None) -> Swept:
    # 1. Read the problem's files and presets.
    problem = tasks.with_a_cache_that_runs(given.resolved())
    goal = goal or tasks.goal(problem)
    task = tasks.task(problem, tasks.trace(problem))
    tasks.check_library(task)

    # 2. Sweep every layout.
    search = with_routed_hits(task, goal, partial(start, goal=goal, seed=problem.seed, given_demand=problem.demand))
    return Swept(given, problem, goal, search)


def finished(
    begun: Swept, progress: Progress | None = None, narrow: Narrow = lambda search: search, advises: bool = False
) -> Plan:
    """`narrow` may keep the plan to some of the layouts. Its front and its rivals may still have any."""
    given, problem, goal, _ = begun

    # 3. Propose, place and judge fleets, until each preference has its best.
    search, outcomes = _shortlist_with_held_hits(begun, progress, narrow)
    if label_of(goal.preference) not in outcomes:
        raise Infeasible(diagnose(search, goal, problem.demand))

    # 4. Put the chosen one in a plan, beside its rivals, its front and the advice.
    plan = assemble(problem, search, goal, outcomes)
    if advises:
        fleet = outcomes[label_of(goal.preference)].verdict.fleet
        plan = plan.replace(advice=advice(problem, search, Goal(fleet.budget, goal.preference), fleet.mode, plan.tok_s))
    plan._inputs = given.input_files

    # 5. Warn of what looks wrong in the problem.
    for message in doubts(plan):
        warn(message)
    return plan


def _shortlist_with_held_hits(
    begun: Swept, progress: Progress | None, narrow: Narrow
) -> tuple[Search, dict[Label, Outcome]]:
    """If a fleet counts on more cache hits than it has room for, searches again with the hits that each can hold."""
    given, problem, goal, search = begun
    profile_file = given.calibration if isinstance(given.calibration, str) else None
    for attempt in range(1, MOST_SEARCHES + 1):
        with with_trials(search, problem, progress, profile_file) as search:
            outcomes = shortlist(narrow(search), goal)
        if outcomes:
            tpot_s = tpot_without_room(outcomes.values(), search.task, goal.lost_nodes)
        else:
            tpot_s = tpot_with_a_free_chunk(search, goal)
        if tpot_s is None or attempt == MOST_SEARCHES:
            break
        task = replace(search.task, traffic=search.task.traffic.answered_at(tpot_s))
        search = start(task, goal, problem.seed, problem.demand)
    return search, {label: within_ttft(outcome, search.task, goal.lost_nodes) for label, outcome in outcomes.items()}


@contextmanager
def with_trials(
    search: Search, problem: Problem, progress: Progress | None, profile_file: str | None = None
) -> Iterator[Search]:
    """The search with its trials, unless it is exhaustive. A stored study stays open meanwhile."""
    if problem.search == "exhaustive":
        yield search
    elif not problem.storage:
        yield replace(search, trials=Trials(problem.trials, progress))
    else:
        fingerprints = tasks.fingerprints(problem, search.task, profile_file)
        with open_study(problem.storage, problem.study or f"moeplan-{fingerprints[0][:12]}", fingerprints) as study:
            yield replace(search, trials=Trials(problem.trials, progress, study))
