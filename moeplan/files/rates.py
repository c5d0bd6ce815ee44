"""Reads a rate curve: a table with one row for each window of a day, or of any longer time."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Flags, Floats
from costmodel.errors import InputError, InputWarning
from costmodel.limits import MAX_TOKENS
from moeplan.files.tables import Table, read_table

START, COUNT, RATE = "start_s", "requests", "requests_per_s"
LENGTH_COLUMNS = {"input_len": "mean_input_tokens", "output_len": "mean_output_tokens"}  # by their option
UNUSED = ("active_clients",)  # ServeGen's tables have it
MAX_WINDOWS = 20_000
MAX_NUMBER = 1e15


class Rates(NamedTuple):
    """Arrays are [window], by rising start."""

    start_s: Floats
    window_s: float
    requests_per_s: Floats
    lengths: dict[str, Floats]  # by option, for the columns that the table has; NaN in a window without requests


def read_rates(path: Path, content: str | None = None) -> Rates:
    """`content` is the table's text, where it comes from no file."""
    table = read_table(path, UNUSED, numbers=[START, RATE, *LENGTH_COLUMNS.values()], whole=[COUNT], content=content)
    if table.ignored:
        known = ", ".join([START, COUNT, RATE, *LENGTH_COLUMNS.values()])
        warnings.warn(f"{path}: ignored {', '.join(table.ignored)}. Known: {known}.", InputWarning, stacklevel=2)
    if COUNT in table.frame and RATE in table.frame:
        raise InputError(f"{path} has both {COUNT} and {RATE}. Keep one.")
    traffic = RATE if RATE in table.frame else COUNT
    table.check(required=[START, traffic])
    if not 2 <= (rows := len(table.frame)) <= MAX_WINDOWS:
        raise InputError(f"{path} has {rows:,} row{'s' * (rows > 1)}. Give 2 to {MAX_WINDOWS:,} windows of one length.")

    start_s, amount = (_within(table, name, 0, MAX_NUMBER) for name in (START, traffic))
    if not amount.any():
        raise InputError(f"{path}: {traffic} is 0 in every window. Give a curve with traffic.")
    lengths = {
        option: _within(table, name, 1, MAX_TOKENS, used=amount > 0)
        for option, name in LENGTH_COLUMNS.items()
        if name in table.frame and table.frame[name].count()
    }
    order = np.argsort(start_s, kind="stable")
    window_s = _window_s(path, start_s[order], table.lines.gather(order).to_list())
    rate = amount if traffic == RATE else amount / window_s
    return Rates(start_s[order], window_s, rate[order], {option: own[order] for option, own in lengths.items()})


def _within(table: Table, name: str, least: float, most: float, used: Flags | bool = True) -> Floats:
    """A column, with NaN in the rows that are not `used`."""
    values = table.frame[name].to_numpy()
    for row in np.flatnonzero(used & ~((least <= values) & (values <= most)))[:1].tolist():
        fault = "has no value" if np.isnan(values[row]) else f"is {values[row]:g}"
        raise InputError(
            f"{table.path}, line {table.lines[row]}: {name} {fault}. Write a number from {least} to {most:,.0f}."
        )
    return np.where(used, values, np.nan)


def _window_s(path: Path, start_s: Floats, lines: list[int]) -> float:
    """The step between the starts, which must not vary."""
    steps = np.diff(start_s)
    for i in np.flatnonzero(steps < 1)[:1]:
        raise InputError(
            f"{path}, lines {lines[i]} and {lines[i + 1]}: {START} is {start_s[i]:.12g} and {start_s[i + 1]:.12g}. "
            "Give each window one row, with its start in seconds, at least a second after the last."
        )
    usual = float(np.quantile(steps, 0.5, method="lower"))
    for i in np.flatnonzero(~np.isclose(steps, usual, rtol=1e-3))[:1]:
        raise InputError(
            f"{path}, line {lines[i + 1]}: {START} is {start_s[i + 1]:.12g}, {steps[i]:.12g} s after the window "
            f"before it, but others are {usual:.12g} s long. Make them equal, with a row of 0 for an empty one."
        )
    return usual
