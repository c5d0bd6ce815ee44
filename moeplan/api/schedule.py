"""`schedule`: from a rate curve to a count of instances for each window, and the plan of the peak fleet."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import PrivateAttr

from costmodel.context import max_context
from costmodel.delivery import predict
from costmodel.errors import Infeasible, InputError
from costmodel.limits import MAX_GPUS
from costmodel.roles import Phase
from moeplan.api.arguments import known_keywords
from moeplan.api.day import Settings, checked_problem, day_of, demand
from moeplan.api.optimize import plan_for, with_trials
from moeplan.api.plan import Plan
from moeplan.api.schedule_notes import assumptions
from moeplan.documents import tasks
from moeplan.documents.problem import Problem
from moeplan.documents.problem_file import config_files, merged_options
from moeplan.documents.schedule import ScheduleDocument, ScheduledPool, Window, WindowPool
from moeplan.documents.units import pins_of
from moeplan.documents.wording import pool_text
from moeplan.files.csv_output import csv_text
from moeplan.files.output import write_files
from moeplan.files.rates import Rates, read_rates
from moeplan.report import schedule_report
from moeplan.version import __version__
from optimizer.diagnosis import diagnose, start
from optimizer.fleet import Fleet
from optimizer.goal import Goal
from optimizer.progress import Progress
from optimizer.remedies import Question
from optimizer.search import Search
from studies.day import Changes, Day, DayGoal, Timetable, best_timetables
from studies.held_hits import lacks_room
from studies.pools import PoolSummary, describe
from studies.routed_hits import with_routed_hits

TOO_LARGE = f"the peak needs more GPUs than the limit of {MAX_GPUS:,}. Give a lower --peak."


class Schedule(ScheduleDocument):
    _plan: Plan = PrivateAttr()

    @property
    def plan(self) -> Plan:
        """The peak fleet, with each pool at its largest, in the busiest window."""
        return self._plan

    def save(self, out: str | Path) -> None:
        """Write schedule.json, schedule.csv, schedule.html and the plan's files into a folder, all or none."""
        rows = [
            window.model_dump(exclude={"pools"}) | {f"{pool.phase}_instances": pool.instances for pool in window.pools}
            for window in self.window_rows
        ]
        files = {"schedule.csv": csv_text(rows), "schedule.html": schedule_report(self, self.plan)}
        write_files(Path(out), "schedule", self.plan.files() | files | {"schedule.json": self.to_json()}, self._inputs)


@known_keywords(Problem.model_fields)
def schedule(
    day: str | Path | pl.DataFrame,
    *,
    config: Problem | str | Path | None = None,
    peak: float | None = None,
    start_minutes: float | None = None,
    change_cost: float | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Schedule:
    """Follow a rate curve with the fewest GPU-hours. The arguments are the options of `moeplan schedule`.

    `progress` is called with the search's trials and their limit, and then with the kinds of window that were checked.
    """
    settings = Settings.of(peak=peak, start_minutes=start_minutes, change_cost=change_cost)
    merged = merged_options(config, options | {"demand": 1})  # the curve displaces a file's budget
    given = checked_problem(merged | {"demand": options.get("demand")})
    path = Path("the table") if isinstance(day, pl.DataFrame) else Path(day)
    content = day.write_csv() if isinstance(day, pl.DataFrame) else None
    rates = read_rates(path, content)
    curve, problem = day_of(path, rates, given, settings)

    timetables, peak_fleet = _timetables(problem, curve, settings, progress)
    curve = timetables[0].day  # without the hits that its router would not find
    if tpot_s := _pace_without_room(curve, timetables[0], peak_fleet):
        curve = replace(curve, tpot_s=tpot_s)
        timetables, peak_fleet = _timetables(problem, curve, settings, progress)
    plan = _peak_plan(problem, curve, peak_fleet)
    windows = _windows(rates, settings, timetables)
    used = {timetable.option.phase: float(timetable.gpu_hours.sum()) for timetable in timetables}
    static = {timetable.option.phase: timetable.peak_gpus * curve.hours for timetable in timetables}
    result = Schedule(
        moeplan_version=__version__,
        hours=curve.hours,
        window_s=rates.window_s,
        peak_requests_per_s=max(window.requests_per_s for window in windows),
        gpu_hours=sum(used.values()),
        static_gpu_hours=sum(static.values()),
        saving=round(1 - sum(used.values()) / sum(static.values()), 12),
        cost=_cost(problem, used),
        static_cost=_cost(problem, static),
        least_headroom=min(window.headroom for window in windows if window.headroom is not None),
        attain=tasks.promise(problem).share,
        start_minutes=settings.start_minutes,
        change_cost=settings.change_cost,
        assumptions=assumptions(given, settings, rates, timetables, plan),
        extrapolations=plan.extrapolations,
        pools=list(map(_pool, timetables, plan.pools)),
        windows=windows,
    )
    result._plan = plan
    result._inputs = (path, *config_files(config), *plan._inputs)
    if given.trace:
        result._inputs += (given.trace,)
    return result


def _timetables(
    problem: Problem, day: Day, settings: Settings, progress: Progress | None
) -> tuple[list[Timetable], Fleet]:
    """A timetable for each pool, with its spare instances; and the fleet that has each pool at its largest."""
    systems = tasks.systems(problem, day.workload(day.busiest))
    task = replace(tasks.task(problem, day.trace), systems=systems, traffic=day.traffic(day.busiest))
    tasks.check_library(task)
    busiest = tasks.goal(problem)
    search = with_routed_hits(task, busiest, partial(start, goal=busiest, seed=problem.seed))
    if not (day.trace or search.task.traffic.workload.cache_hit):
        day = replace(day, cache_hit=0.0)
    changes = Changes(60 * settings.start_minutes, settings.change_cost)
    goal = DayGoal(busiest.budget, busiest.preference, busiest.demand, day=day, changes=changes)
    with with_trials(search, problem, progress) as search:
        timetables = best_timetables(search, goal, progress)
    if not timetables:
        raise Infeasible(_why_none(search, goal))
    peak = goal.peak_fleet(timetables)
    if not peak or peak.gpus > MAX_GPUS:
        raise InputError(TOO_LARGE)
    return goal.with_spares(timetables, peak), peak


def _pace_without_room(day: Day, prefilling: Timetable, fleet: Fleet) -> float | None:
    """The fleet's TPOT, if the instances that prefill lack the room for their hits at their highest load."""
    traffic = day.traffic(day.busiest)
    rate = float(prefilling.load.max()) * prefilling.option.capacity * fleet.counts[0]
    delivery = predict(fleet.deployment, traffic.at(rate))
    return delivery.tpot_s if lacks_room(fleet.deployment, delivery, rate, traffic) else None


def _why_none(search: Search, goal: DayGoal) -> str:
    task = search.task
    day = goal.day
    for window in day.extremes:
        question = Question(replace(task, traffic=day.traffic(window)), goal.budget, goal.preference.lost_nodes, 0.0)
        if not question.has_plan:
            lengths = f"{day.input_len[window]:,.0f} tokens in and {day.output_len[window]:,.0f} out"
            any_rate = Goal(goal.budget, goal.preference, 0.0)
            return f"for requests of {lengths}, {diagnose(start(question.task, any_rate), any_rate)}"
    if not Question(task, goal.budget, goal.preference.lost_nodes, goal.demand).has_plan:
        raise InputError(TOO_LARGE)
    return f"at the day's lengths, {diagnose(search, Goal(goal.budget, goal.preference, goal.demand))}"


def _peak_plan(problem: Problem, day: Day, fleet: Fleet) -> Plan:
    """The peak fleet's plan, from `optimize` with every field pinned, so that it has nodes, placements and reasons."""
    [pools] = describe([fleet], [predict(fleet.deployment, day.traffic(day.busiest))])
    pinned = problem.replace(pin=pins_of(pools), attain=None, headroom=0.0, attention_ffn=False)
    plan = plan_for(pinned, goal=Goal(fleet.budget, tasks.goal(problem).preference))
    workload = plan.workload.replace(longest=day.workload(day.busiest).longest)
    return plan.replace(workload=workload, max_context=max_context(fleet.deployment, workload))


def _windows(rates: Rates, settings: Settings, timetables: Sequence[Timetable]) -> list[Window]:
    day = timetables[0].day
    rate = demand(rates, settings)
    capacity = np.min([timetable.counts * timetable.capacity for timetable in timetables], axis=0)
    gpu_hours = np.sum([timetable.gpu_hours for timetable in timetables], axis=0)

    def window(i: int) -> Window:
        pools = [
            WindowPool(phase=timetable.option.phase, instances=timetable.counts[i], gpus=timetable.option.gpus)
            for timetable in timetables
        ]
        return Window(
            start_s=rates.start_s[i],
            requests_per_s=rate[i],
            capacity_requests_per_s=capacity[i],
            headroom=capacity[i] / rate[i] - 1 if rate[i] else None,
            input_len=day.input_len[i],
            output_len=day.output_len[i],
            gpus=sum(pool.instances * pool.gpus for pool in pools),
            gpu_hours=gpu_hours[i],
            pools=pools,
        )

    return [window(i) for i in range(len(rate))]


def _pool(timetable: Timetable, pool: PoolSummary) -> ScheduledPool:
    return ScheduledPool(
        phase=timetable.option.phase,
        layout=pool_text(pool),
        gpus=timetable.option.gpus,
        min_replicas=timetable.counts.min(),
        max_replicas=timetable.counts.max(),
        max_load=round(timetable.load.max(), 4),
        starts=timetable.starts,
        drain_s=timetable.drain_s,
        gpu_hours=timetable.gpu_hours.sum(),
    )


def _cost(problem: Problem, gpu_hours: Mapping[Phase, float]) -> float | None:
    if problem.price is None:
        return None
    return sum(hours * problem.price_of(phase) for phase, hours in gpu_hours.items())
