"""`schedule`: from a rate curve to a count of instances for each window, and the plan of the peak fleet."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import PrivateAttr

from costmodel.errors import InputError
from costmodel.layout import FIELDS
from costmodel.limits import MAX_GPUS
from costmodel.roles import PREFILL, Phase
from moeplan.api.day import Settings, checked_problem, day_of, demand
from moeplan.api.optimize import plan_for
from moeplan.api.plan import Plan
from moeplan.api.schedule_notes import assumptions
from moeplan.documents import tasks
from moeplan.documents.problem import Problem
from moeplan.documents.problem_file import config_files, merged_options
from moeplan.documents.schedule import ScheduleDocument, ScheduledPool, Window, WindowPool
from moeplan.documents.schedule_options import ATTAIN
from moeplan.documents.units import parse_pins, pin_texts
from moeplan.documents.wording import pool_text
from moeplan.files.output import write_files
from moeplan.files.rates import Rates, read_rates
from moeplan.files.tables import csv_text
from moeplan.report import schedule_report
from moeplan.version import __version__
from optimizer.option import UNITS_PER_TOK_S
from optimizer.progress import Progress
from studies.day import Changes, Timetable, best_timetables

MAX_HEADROOM = 100  # that a Problem takes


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
        own = {"schedule.csv": csv_text(rows), "schedule.html": schedule_report(self, self.plan)}
        write_files(Path(out), "schedule", self.plan._files() | own | {"schedule.json": self.to_json()}, self._inputs)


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

    `progress` is called with the layouts that were replayed, and those that are known to need it.
    """
    settings = Settings.of(peak=peak, start_minutes=start_minutes, change_cost=change_cost)
    merged = merged_options(config, options | {"demand": 1})  # the curve displaces a file's budget
    given = checked_problem(merged | {"demand": options.get("demand")})
    path, content = (Path("the table"), day.write_csv()) if isinstance(day, pl.DataFrame) else (Path(day), None)
    rates = read_rates(path, content)
    traffic, problem = day_of(path, rates, given, settings)

    task = replace(tasks.task(problem, traffic.trace), workload=traffic.workload(traffic.busiest))
    changes, attain = Changes(60 * settings.start_minutes, settings.change_cost), problem.attain or ATTAIN
    timetables = best_timetables(task, tasks.budget(problem), traffic, changes, attain, problem.seed, progress)
    if sum(own.peak_gpus for own in timetables) > MAX_GPUS:
        raise InputError(f"the peak needs more GPUs than the limit of {MAX_GPUS:,}. Give a lower --peak.")

    plan = _peak_plan(problem, timetables)
    windows = _windows(rates, settings, timetables)
    used = {own.option.phase: float(own.gpu_hours.sum()) for own in timetables}
    static = {own.option.phase: own.peak_gpus * traffic.hours for own in timetables}
    result = Schedule(
        moeplan_version=__version__,
        hours=traffic.hours,
        window_s=rates.window_s,
        peak_requests_per_s=max(window.requests_per_s for window in windows),
        gpu_hours=sum(used.values()),
        static_gpu_hours=sum(static.values()),
        saving=round(1 - sum(used.values()) / sum(static.values()), 12),
        cost=_cost(problem, used),
        static_cost=_cost(problem, static),
        least_headroom=min(window.headroom for window in windows if window.headroom is not None),
        attain=attain,
        start_minutes=settings.start_minutes,
        change_cost=settings.change_cost,
        assumptions=assumptions(given, settings, rates, timetables, plan),
        extrapolations=plan.extrapolations,
        pools=[_pool(own) for own in timetables],
        windows=windows,
    )
    result._plan, result._inputs = plan, (path, *config_files(config), *plan._inputs, *filter(None, [given.trace]))
    return result


def _peak_plan(problem: Problem, timetables: Sequence[Timetable]) -> Plan:
    """As `optimize` plans it with every field pinned, so it has all that a plan has: nodes, placements and reasons."""
    day, pins = timetables[0].day, {}
    for own in timetables:
        fields = {name: getattr(own.pool, name) for name, field in FIELDS.items() if own.pool.role in field.roles}
        pins[own.option.phase] = fields | {"instances": own.counts.max()}
    tok_s = min(own.counts.max() * own.option.capacity for own in timetables) / UNITS_PER_TOK_S
    spare = tok_s / day.output_len[day.busiest] / (problem.demand or 1) - 1
    headroom = float(np.clip(np.floor(100 * spare - 1) / 100, 0, MAX_HEADROOM))  # just under what the fleet has
    plan = plan_for(
        problem.replace(pin=pin_texts(parse_pins(pins)), attain=None, headroom=headroom), hits_as_given=True
    )
    return plan.replace(workload=plan.workload.replace(longest=day.workload(day.busiest).longest))


def _windows(rates: Rates, settings: Settings, timetables: Sequence[Timetable]) -> list[Window]:
    day, rate = timetables[0].day, demand(rates, settings)
    capacity = np.min([own.counts * own.capacity for own in timetables], axis=0)
    gpu_hours = np.sum([own.gpu_hours for own in timetables], axis=0)

    def window(i: int) -> Window:
        pools = [
            WindowPool(phase=own.option.phase, instances=own.counts[i], gpus=own.option.gpus) for own in timetables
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


def _pool(timetable: Timetable) -> ScheduledPool:
    return ScheduledPool(
        phase=timetable.option.phase,
        layout=pool_text(timetable.pool),
        gpus=timetable.option.gpus,
        min_replicas=timetable.counts.min(),
        max_replicas=timetable.counts.max(),
        max_load=round(timetable.max_load, 4),
        starts=timetable.starts,
        drain_s=timetable.changes.drain_s,
        gpu_hours=timetable.gpu_hours.sum(),
    )


def _cost(problem: Problem, gpu_hours: Mapping[Phase, float]) -> float | None:
    if problem.price is None:
        return None
    prices = {PREFILL.phase: problem.prefill_price or problem.price}
    return sum(hours * prices.get(phase, problem.price) for phase, hours in gpu_hours.items())
