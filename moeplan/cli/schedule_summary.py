"""What `moeplan schedule` shows to people."""

import math
from collections.abc import Sequence
from pathlib import Path

from moeplan.api.schedule import Schedule
from moeplan.cli.common import labelled, listed, paragraphs, table, wrapped
from moeplan.cli.summary import assumed, cautions
from moeplan.documents import remarks
from moeplan.documents.schedule import clock
from moeplan.documents.wording import figure_text, headline, plural

SHOWN_PERIODS = 8


def summary(schedule: Schedule, out: Path, verbose: bool) -> str:
    plan = schedule.plan
    peak = f"{schedule.peak_requests_per_s:,.6g} requests/s"
    windows = f"{schedule.hours:,.4g} h in {plural(len(schedule.window_rows), 'window')}, peaking at {peak}"
    saving = (
        f"{schedule.gpu_hours:,.0f} GPU-hours, {schedule.saving:.0%} fewer than the {schedule.static_gpu_hours:,.0f} "
        "of a static fleet"
    )
    if schedule.cost:
        saving += f"; the cost is {schedule.cost:,.0f} instead of {schedule.static_cost:,.0f}"
    topics: dict[str, list[str | None]] = {
        "Traffic": [windows],
        "Assumed": [
            assumed(plan),
            f"Those are the busiest window's lengths. An instance takes {schedule.start_minutes:g} minutes to start.",
        ],
        "Predicted": [saving],
        "Headroom": [f"The tightest window has {schedule.least_headroom:,.0%} more capacity than demand."],
        "At peak": [remarks.failure(plan)],
        "Caution": [remarks.extrapolation(plan), *cautions(plan)],
    }
    wrote = f"Wrote schedule.json, schedule.csv, schedule.html and the peak fleet's plan to {out}."
    return paragraphs(
        wrapped(remarks.slow_end_warning(plan) or ""),
        wrapped(headline(plan)),
        labelled(topics),
        _pools(schedule),
        _periods(schedule),
        listed("Assumptions", schedule.assumptions) if verbose else "",
        wrote if verbose else f"{wrote}\nFor all the assumptions, see schedule.html, or add --verbose.",
    )


def _pools(schedule: Schedule) -> str:
    rows: list[list[object]] = [
        ["Pool", "Layout", "GPUs each", "Min replicas", "Max replicas", "Max load", "Starts", "GPU-hours"]
    ]
    for pool in schedule.pool_rows:
        sizes = [pool.gpus, pool.min_replicas, pool.max_replicas]
        rows.append([pool.phase, pool.layout, *sizes, f"{pool.max_load:.0%}", pool.starts, f"{pool.gpu_hours:,.0f}"])
    return table(rows, left=2)


def _periods(schedule: Schedule) -> str:
    """The range of each figure in a few stretches of the day."""
    rows = [["From", "Requests/s", *(f"{pool.phase.capitalize()} replicas" for pool in schedule.pool_rows), "GPUs"]]
    size = math.ceil(len(schedule.window_rows) / SHOWN_PERIODS)
    for start in range(0, len(schedule.window_rows), size):
        period = schedule.window_rows[start : start + size]
        figures = [[w.requests_per_s, *(pool.instances for pool in w.pools), w.gpus] for w in period]
        rows.append([clock(period[0].start_s), *map(_range_text, zip(*figures, strict=True))])
    return table(rows)


def _range_text(values: Sequence[float]) -> str:
    low, high = figure_text(min(values)), figure_text(max(values))
    return low if low == high else f"{low} to {high}"
