"""From the busiest window to all of them: the judge checks the tightest windows of every kind, and adds headroom."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from costmodel.arrays import Ints
from optimizer.fleet import Fleet
from optimizer.judges import Inquiry
from optimizer.progress import Progress, reporting
from optimizer.search import Search
from studies.day.curve import Day, grouped
from studies.day.goal import DayGoal
from studies.day.timetable import Timetable

MOST_KINDS = 16  # the most groups into which the windows are sorted
RATE_WIDTH = 3  # a kind's range of rates over its range of lengths, in logs


def best_timetables(search: Search, goal: DayGoal, progress: Progress | None = None) -> list[Timetable] | None:
    """One timetable for each pool, without spare instances. If a window rules its layouts out, the search goes on."""
    kinds = _kinds(goal.day)
    while verdict := search.best(goal):
        timetables: list[Timetable] | None = list(map(goal.timetable, verdict.fleet.options))
        for windows in reporting(kinds, len(kinds), progress):
            if timetables:
                timetables = _with_headroom(search, goal, timetables, windows)
        if timetables:
            return timetables
    return None


def _kinds(day: Day) -> list[Ints]:
    """The windows that have requests, grouped by their rates and lengths as finely as MOST_KINDS allows."""
    busy = np.flatnonzero(day.requests_per_s)
    logs = np.log([day.requests_per_s[busy] ** (1 / RATE_WIDTH), day.input_len[busy], day.output_len[busy]]).T
    kind_of = grouped(logs, MOST_KINDS, finest=0.01)
    return [busy[kind_of == kind] for kind in range(kind_of.max() + 1)]


def _with_headroom(
    search: Search, goal: DayGoal, timetables: Sequence[Timetable], windows: Ints
) -> list[Timetable] | None:
    """The timetables with loads that hold in these windows. None if no load does; the search's judge learns that."""
    judge = search.judge.fork()
    day = goal.day
    findings: list[dict[str, Any]] = []
    while True:
        judged = judge.menus([[t.option] for t in timetables], by_family=True, hopeful=True)
        menus = [menu for menu in judged if all(menu)]
        if not menus:
            break
        choices = ([t.with_load(o.load, windows) for t, [o] in zip(timetables, menu, strict=True)] for menu in menus)
        timetables = min(choices, key=lambda choice: sum(timetable.cost for timetable in choice))
        for window in _tightest(timetables, windows):
            rate = float(day.requests_per_s[window])
            options = tuple(t.option._replace(capacity=float(t.capacity[window])) for t in timetables)
            fleet = Fleet(options, tuple(int(t.needed[window]) for t in timetables), goal.budget)
            verdict = judge.verdict(fleet, Inquiry(day.traffic(window), rate, confirm=True))
            findings += verdict.findings
            if not verdict.serves(rate):
                break
        else:
            return list(timetables)
    search.judge.learn(findings)
    return None


def _tightest(timetables: Sequence[Timetable], windows: Ints) -> Iterator[int]:
    """The windows where each pool has its highest load.

    Few instances need more headroom, so each range of counts has its own window.
    """
    found = []
    for timetable in timetables:
        needed = timetable.needed[windows]
        load = timetable.day.requests_per_s[windows] / (needed * timetable.capacity[windows])
        ranges = np.ceil(np.log2(needed))
        found += [int(windows[np.argmax(load * (ranges == count_range))]) for count_range in np.unique(ranges)]
    return iter(dict.fromkeys(found))
