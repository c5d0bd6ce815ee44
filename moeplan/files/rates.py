"""Reads a rate curve: a table with one row for each window of a day, or of any longer time."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from costmodel.arrays import Flags, Floats, Ints
from costmodel.errors import InputError, InputWarning
from costmodel.limits import MAX_TOKENS
from moeplan.files import times
from moeplan.files.tables import Table, read_table
from moeplan.files.text import read_text

START = "start_s"
COUNT = "requests"
RATE = "requests_per_s"
OTHER_STARTS = "start_ms", "start_min", "start_hours", "start_days", "start", "time", "timestamp", "date"
LENGTH_COLUMNS = {"input_len": "mean_input_tokens", "output_len": "mean_output_tokens"}  # by their option
UNUSED = ("active_clients",)  # ServeGen's tables have it
MAX_WINDOWS = 100_000
MAX_NUMBER = 1e15


class Rates(NamedTuple):
    """A rate curve. Its arrays are [window], in the order of the windows' starts."""

    start_s: Floats
    window_s: float
    requests_per_s: Floats
    lengths: dict[str, Floats]  # by option, for the columns that the table has; NaN in a window without requests


def read_rates(path: Path, content: str | None = None) -> Rates:
    """`content` is the table's text, where it comes from no file."""
    amounts = [COUNT, RATE, *LENGTH_COLUMNS.values()]
    table = read_table(content or read_text(path), path, [START, *OTHER_STARTS, *amounts, *UNUSED])
    if {"date", "time"} <= set(table.frame.columns) and times.is_dated(table.frame["time"]):
        table = replace(table, frame=table.frame.with_columns(time=pl.col("date") + " " + pl.col("time")).drop("date"))
    start, *unused = [name for name in (START, *OTHER_STARTS) if name in table.frame] or [START]
    if ignored := [*table.ignored, *unused]:
        known = ", ".join([START, *amounts])
        warnings.warn(f"{path}: ignored {', '.join(ignored)}. Known: {known}.", InputWarning, stacklevel=2)
    if COUNT in table.frame and RATE in table.frame:
        raise InputError(f"{path} has both {COUNT} and {RATE}. Keep one.")
    traffic = RATE if RATE in table.frame else COUNT
    is_dated = start in table.frame and times.is_dated(table.frame[start])
    table = table.parsed(numbers=amounts if is_dated else [start, *amounts], whole=[COUNT])
    table.check(required=[start, traffic])
    rows = len(table.frame)
    if not 2 <= rows <= MAX_WINDOWS:
        plural = "s" if rows > 1 else ""
        raise InputError(f"{path} has {rows:,} row{plural}. Give 2 to {MAX_WINDOWS:,} windows of one length.")

    start_s = times.read_moments(table, start) if is_dated else _in_seconds(table, start)
    amount = _within(table, traffic, 0, MAX_NUMBER)
    if not amount.any():
        raise InputError(f"{path}: {traffic} is 0 in every window. Give a curve with traffic.")
    lengths = {
        option: _within(table, name, 1, MAX_TOKENS, used=amount > 0)
        for option, name in LENGTH_COLUMNS.items()
        if name in table.frame and table.frame[name].count()
    }
    order = np.argsort(start_s, kind="stable")
    window_s = _window_s(path, start_s[order], table.lines.to_numpy()[order])
    rate = amount if traffic == RATE else amount / window_s
    return Rates(start_s[order], window_s, rate[order], {option: means[order] for option, means in lengths.items()})


def _within(table: Table, name: str, least: float, most: float, used: Flags | bool = True) -> Floats:
    """A column, with NaN in the rows that are not `used`."""
    values = table.frame[name].to_numpy()
    table.refuse(name, used & ~((least <= values) & (values <= most)), f"Write a number from {least} to {most:,.0f}.")
    return np.where(used, values, np.nan)


def _in_seconds(table: Table, column: str) -> Floats:
    """A column of starts, in seconds. A spreadsheet's days count from the first one's midnight, as dates do."""
    numbers = _within(table, column, 0, 1e19)
    ask = f"Name the column by its unit: {', '.join([START, *OTHER_STARTS[:4]])}."
    unit_s = times.shown_unit_s(numbers, column, table.path, ask)
    if unit_s in (None, 1) and times.may_be_spreadsheet_days(numbers):
        step = np.median(np.diff(np.sort(numbers)))
        if step == 1:
            raise InputError(
                f"{table.path}: {column} goes up by 1 from {numbers.min():g}, which may be seconds or a spreadsheet's "
                "days. For days, name the column start_days; for seconds, count them from 0."
            )
        if step < 1:  # no window is shorter than a second
            unit_s = times.DAY_S
    if unit_s is None:
        raise InputError(f"{table.path}: {column} is in a unit that it does not say. {ask}")
    if unit_s == times.DAY_S:
        return np.round((numbers - np.floor(numbers.min())) * unit_s)
    return np.round(numbers * unit_s, 6)


def _window_s(path: Path, start_s: Floats, lines: Ints) -> float:
    """The step between the starts, which must not vary."""
    steps = np.diff(start_s)
    if steps.min() < 1:
        row = np.argmax(steps < 1)
        raise InputError(
            f"{path}, lines {lines[row]} and {lines[row + 1]}: the windows start {steps[row]:.6g} s apart. "
            "Give each window one row, at least a second after the last."
        )
    usual = float(np.quantile(steps, 0.5, method="lower"))
    uneven = ~np.isclose(steps, usual, rtol=1e-3)
    if uneven.any():
        row = np.argmax(uneven)
        raise InputError(
            f"{path}, line {lines[row + 1]}: the window starts {steps[row]:.12g} s after the one before it, but others "
            f"are {usual:.12g} s long. Make them equal, with a row of 0 for an empty one."
        )
    return usual
