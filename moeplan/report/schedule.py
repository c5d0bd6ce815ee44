"""The report of a schedule: GPUs and traffic through the day."""

from collections.abc import Sequence
from typing import Any

from moeplan.documents.plan import PlanDocument
from moeplan.documents.schedule import ScheduleDocument, Window, clock
from moeplan.documents.wording import headline
from moeplan.report.colours import GREEN, INK, PURPLE, colours, translucent
from moeplan.report.figures import Figure, Trace, axis, figure, label, trace
from moeplan.report.fronts import settings
from moeplan.report.page import render

MOST_WINDOWS_WITH_DETAILS = 5000  # past this, hovering shows only the figure, to keep the page small
HOUR_TICKS = {6: 1, 36: 3, 96: 12, 24 * 21: 24}  # hours between ticks, by the most hours that the chart shows


def schedule_report(schedule: ScheduleDocument, plan: PlanDocument) -> str:
    charts = {"gpus": _gpus(schedule, plan), "traffic": _traffic(schedule), "lengths": _lengths(schedule)}
    layouts = {pool.phase: settings(pool) for pool in plan.pools}
    return render("schedule.html", schedule=schedule, title=headline(plan), layouts=layouts, **charts)


def _gpus(schedule: ScheduleDocument, plan: PlanDocument) -> Figure:
    traces = []
    stacked = [0] * len(schedule.window_rows)
    for i, (pool, colour) in enumerate(zip(schedule.pool_rows, colours(len(schedule.pool_rows)), strict=True)):
        stacked = [
            below + w.pools[i].instances * pool.gpus for below, w in zip(stacked, schedule.window_rows, strict=True)
        ]
        fill = {"fill": "tonexty", "fillcolor": translucent(colour, 0.35)}
        traces.append(_steps(schedule, stacked, f"{pool.phase.capitalize()}, {pool.layout}", colour) | fill)
    static = _steps(schedule, [plan.gpus.used] * len(stacked), "Static fleet", INK, dash="dash")
    return _figure(schedule, [*traces, static], "GPUs that serve", 380)


def _traffic(schedule: ScheduleDocument) -> Figure:
    demand = _steps(schedule, [w.requests_per_s for w in schedule.window_rows], "Demand", INK)
    capacity = _steps(
        schedule, [w.capacity_requests_per_s for w in schedule.window_rows], "Capacity at full load", GREEN
    )
    return _figure(
        schedule, [demand, capacity | {"fill": "tonexty", "fillcolor": translucent(GREEN, 0.2)}], "Requests/s", 320
    )


def _lengths(schedule: ScheduleDocument) -> Figure | None:
    """The chart of the mean lengths, or None if they never change."""
    prompts = [w.input_len for w in schedule.window_rows]
    answers = [w.output_len for w in schedule.window_rows]
    if len(set(zip(prompts, answers, strict=True))) == 1:
        return None
    return _figure(
        schedule,
        [_steps(schedule, prompts, "Prompt", PURPLE), _steps(schedule, answers, "Answer", INK)],
        "Mean tokens",
        240,
    )


def _steps(schedule: ScheduleDocument, values: Sequence[float], name: str, colour: str, **line: Any) -> Trace:
    """Each value holds until the end of its window."""
    windows = schedule.window_rows
    midnight_s = windows[0].start_s // 86_400 * 86_400
    hours = [
        (start_s - midnight_s) / 3600
        for start_s in (*(w.start_s for w in windows), windows[-1].start_s + schedule.window_s)
    ]
    look = {"name": label(name), "mode": "lines", "line": {"shape": "hv", "color": colour, "width": 1.5} | line}
    if len(windows) > MOST_WINDOWS_WITH_DETAILS:
        return trace(hours, [*values, values[-1]], **look) | {"hoverinfo": "x+y+name"}
    return trace(hours, [*values, values[-1]], map(_hover, [*windows, windows[-1]]), **look)


def _hover(w: Window) -> str:
    return label(
        f"{clock(w.start_s)}: {w.requests_per_s:,.1f} of {w.capacity_requests_per_s:,.1f} requests/s",
        f"{w.input_len:,.0f} tokens in, {w.output_len:,.0f} out",
        ", ".join(f"{pool.instances:,} {pool.phase}" for pool in w.pools) + f": {w.gpus:,} GPUs",
    )


def _figure(schedule: ScheduleDocument, traces: list[Trace], y_title: str, height: int) -> Figure:
    tick = next((step for most, step in HOUR_TICKS.items() if schedule.hours <= most), None)
    y = axis(y_title, rangemode="tozero", tickformat=",~r")
    return figure(traces, axis("Hour", dtick=tick), y, height, margin={"l": 70, "r": 16, "t": 30, "b": 10})
