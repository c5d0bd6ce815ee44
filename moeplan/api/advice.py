"""What a plan would gain from changes that the search may not make by itself.

Each is searched anew, in the plan's budget and at full load. Its figure is the plan's own times the ratio of the two.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from costmodel import catalog
from costmodel.calibration.profile import Profile
from costmodel.errors import Infeasible
from costmodel.roles import MODES, Mode, Phase
from costmodel.system import System
from moeplan.api.precision import RISKS, lower_precisions
from moeplan.documents import tasks
from moeplan.documents.problem import Problem
from optimizer.goal import Goal
from optimizer.promise import Promise
from optimizer.search import Search
from optimizer.task import Task
from studies.advice import LEAST_GAIN, Advice
from studies.held_hits import lacks_room
from studies.outlook import Promised, chances_of_first, outlooks
from studies.rivals import Rival, Rivals
from studies.routed_hits import with_routed_hits

LOOSER = 0.9  # of the speed per user
# A node more is advised if it gives so many times its share of the GPUs; a node fewer, if it gives so many times less.
UNUSUAL_NODE = 1.5
CONTENDING = 1 / 3  # a mode is searched again only if it gives this share of the best mode today
SLACK = 0.05  # a fleet may deliver so much less than the search believes


class Change(NamedTuple):
    options: str
    note: str
    search: Search
    goal: Goal
    least_gain: float = LEAST_GAIN
    is_uncertain: bool = False  # the model's error could turn its gain into a loss


def advice(problem: Problem, search: Search, goal: Goal, mode: Mode, tok_s: float) -> list[Advice]:
    """Best first. `goal` is for the plan's budget; `mode` and `tok_s` are the plan's."""
    if search.task.promise.share:  # replay chose the plan, so another mode's lead at full load means nothing
        search = search.only(lambda way: way.mode == mode)
    search = search.at_full_load()
    if not (today := _best(search, goal)):
        return []
    phases = _contending_phases(search, goal, today)
    changes = (
        *_of_system(problem, search, goal, phases),
        *_looser_slo(problem, search, goal, phases),
        *_of_budget(problem, search, goal),
    )
    [todays_outlook] = outlooks([_promised(today, search)])
    found = []
    for change in changes:
        other = _best(change.search, change.goal) if _may_gain(change, today) else None
        if not other:
            continue
        gain = other.surviving_tok_s / today.surviving_tok_s - 1
        if gain < change.least_gain:
            continue
        chance = None
        if change.is_uncertain:
            compared = [*outlooks([_promised(other, search)]), todays_outlook]
            chance = chances_of_first(compared, [other.surviving_tok_s, today.surviving_tok_s])[1]
        found.append(
            Advice(options=change.options, tok_s=tok_s * (1 + gain), gain=gain, chance=chance, note=change.note)
        )
    return sorted(found, key=lambda entry: -entry.tok_s)


def _promised(rival: Rival, search: Search) -> Promised:
    return Promised(rival.fleet.deployment, rival.delivery.workload, search.task.slo)


def _contending_phases(search: Search, goal: Goal, today: Rival) -> set[Phase]:
    """The phases of the modes that a change could make the best. One with no fleet today may get one."""

    def contends(mode: Mode) -> bool:
        fleet = search.only(lambda way: way.mode == mode).propose(goal)
        return not fleet or fleet.rate() >= CONTENDING * today.fleet.rate()

    modes = {way.mode for way in search.arrangements}
    return {role.phase for mode in modes if contends(mode) for role in MODES[mode]}


def _may_gain(change: Change, today: Rival) -> bool:
    """Whether the change's best fleet gains enough even with perfect placements. Checking that is quick."""
    lost_nodes = change.goal.lost_nodes
    needed_rate = (1 + change.least_gain - SLACK) * today.fleet.rate(lost_nodes)
    bound = change.search.propose(change.goal)
    return bound is not None and bound.rate(lost_nodes) >= needed_rate


def _best(search: Search, goal: Goal) -> Rival | None:
    best = Rivals(search, goal, None).best(lambda _: True)
    if best and lacks_room(best.fleet.deployment, best.delivery, best.delivery.requests_per_s, search.task.traffic):
        task = replace(search.task, traffic=search.task.traffic.answered_at(best.delivery.tpot_s))
        best = Rivals(Search.start(task, search.seed).at_full_load(), goal, None).best(lambda _: True)
    return best if best and best.surviving_tok_s else None


def _of_system(problem: Problem, search: Search, goal: Goal, phases: set[Phase]) -> Iterator[Change]:
    def searched(options: str, note: str, **changes: Any) -> Iterator[Change]:
        other = problem.replace(**changes)
        systems = tasks.systems(other, search.task.traffic.workload)
        if any(system.kv_dtype != other.kv_dtype for system in systems.values()):  # it would lower the precision too
            return
        task = _at_full_load(other, systems, search, goal, phases)
        if problem.cache_hit and not task.traffic.workload.cache_hit:  # the plan does without them; another may not
            task = replace(task, traffic=task.traffic.with_hits(problem.cache_hit))
        try:
            changed = with_routed_hits(task, goal, partial(Search.start, seed=search.seed))
        except Infeasible:
            return
        yield Change(options, note, changed.at_full_load(), goal, is_uncertain=True)

    for name, dtype in lower_precisions(problem).items():
        yield from searched(f"--{name.replace('_', '-')} {dtype}", RISKS[name], **{name: dtype})
    vendors = {system.vendor for system in search.task.systems.values()}
    for engine in map(catalog.engine, catalog.names("engines")):
        if engine.launcher and engine.name != problem.engine and (not engine.vendor or vendors == {engine.vendor}):
            profile = _as_measured_on(engine.name, problem)
            note = "The model knows each engine only from others' runs, so measure it before you move."
            changes = {"engine": engine.name, "engine_version": None, "calibration": profile}
            yield from searched(f"--engine {engine.name}", note, **changes)


def _looser_slo(problem: Problem, search: Search, goal: Goal, phases: set[Phase]) -> Iterator[Change]:
    if math.isinf(problem.tpot_s):
        return
    slo = f"{LOOSER / problem.tpot_s:.3g}tps"
    task = _at_full_load(problem.replace(slo=slo), search.task.systems, search, goal, phases)
    prefilling = [sweep for sweep in search.sweeps.values() if not sweep.space.system.role.decodes]
    looser = Search.start(task, search.seed, unchanged=prefilling).at_full_load()
    yield Change(f"--slo {slo}", f"Each user gets {1 - LOOSER:.0%} less speed.", looser, goal)


def _at_full_load(
    problem: Problem, systems: Mapping[Phase, System], search: Search, goal: Goal, phases: set[Phase]
) -> Task:
    """The search's task with these systems and the problem's SLOs, and without instances that exceed the budget."""
    most_gpus = max(supply.gpus for supply in goal.budget.supplies)
    return replace(
        search.task,
        systems={phase: system for phase, system in systems.items() if phase in phases},
        promise=Promise(tasks.promise(problem).slo),
        max_instance_gpus=min(search.task.max_instance_gpus or most_gpus, most_gpus),
    )


def _as_measured_on(engine: str, problem: Problem) -> Profile:
    """An engine that the user has not measured is taken to be as far off as the one that they have.

    Otherwise any slow cluster would be told to change its engine.
    """
    profile = problem.profile()
    if any(row.engine == engine for row in profile.own):
        return profile
    copies = (row.replace(engine=engine) for row in profile.own if row.engine == problem.engine)
    return profile.replace(own=(*profile.own, *copies))


def _of_budget(problem: Problem, search: Search, goal: Goal) -> Iterator[Change]:
    """A whole node more or fewer, where instances make that unusually good.

    Under --attain the counts of instances are not those of full load, so this would be about another fleet.
    """
    if problem.demand or problem.attain:
        return
    main, *others = goal.budget.supplies
    whole = main.gpus // main.node_gpus
    for nodes in (whole + 1, whole - 1):
        if (gpus := nodes * main.node_gpus) <= 0:
            continue
        share = (gpus - main.gpus) / goal.budget.total
        options = f"--nodes {nodes}" if problem.nodes else f"--gpus {gpus}"
        note = f"That is {abs(share):.1%} {'more' if share > 0 else 'fewer'} GPUs."
        least_gain = max(UNUSUAL_NODE * share, LEAST_GAIN) if share > 0 else share / UNUSUAL_NODE**2
        resized = replace(goal, budget=goal.budget.resized(gpus, *(supply.gpus for supply in others)))
        yield Change(options, note, search, resized, least_gain)
