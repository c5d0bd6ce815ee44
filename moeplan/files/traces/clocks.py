"""Finds the unit of a trace's times, from what the file shows."""

import re
import warnings
from pathlib import Path

import numpy as np

from costmodel.arrays import Floats
from costmodel.errors import InputError, InputWarning
from moeplan.files.timestamps import unit_s
from moeplan.files.traces.schemas import MOONCAKE, Schema

_ASK = "Give --trace-clock s, ms, us or ns."
_UNIX_TIMES_S = 1.4e9, 2.2e9  # 2014 to 2039
# Mooncake's keys are often borrowed for times in seconds. Read as milliseconds, those show as a flood of requests.
_FLOOD_PER_S = {"whole": 1000, "fractional": 100}
_LEAST_REQUESTS, _BRIEF_S = 10, 10


def time_unit_s(times: Floats, column: str, schema: Schema, path: Path) -> float:
    """By the column's name, or as Unix time, or else by the schema."""
    first, last = np.nanmin(times), np.nanmax(times)
    earliest, latest = _UNIX_TIMES_S
    unix = (unit for unit in (1, 1e-3, 1e-6, 1e-9) if earliest < first * unit and last * unit < latest)
    if unit := _named_unit_s(column) or next(unix, None):
        return unit
    if first == last:
        return 1.0
    if schema.clock_s is None:
        raise InputError(
            f"{path}: {column} runs from {first:.12g} to {last:.12g}, in a unit that it does not say. {_ASK}"
        )
    if schema.name == MOONCAKE.name:
        _check_milliseconds(times, float(last - first) * schema.clock_s, path)
    return schema.clock_s


def delay_unit_s(column: str, given_s: float | None, schema: Schema, path: Path) -> float:
    if unit := _named_unit_s(column) or given_s or schema.clock_s:
        return unit
    raise InputError(f"{path}: {column} is in a unit that it does not say. {_ASK}")


def _named_unit_s(column: str) -> float | None:
    """As in `arrival_ms`, `arrivalMs` or `Time (s)`."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column))
    return next(filter(None, map(unit_s, reversed(words))), None)


def _check_milliseconds(times: Floats, span_s: float, path: Path) -> None:
    count = np.count_nonzero(~np.isnan(times))
    rate = (count - 1) / span_s
    if count < _LEAST_REQUESTS or rate <= _FLOOD_PER_S["fractional" if (times % 1 > 0).any() else "whole"]:
        return
    doubt = (
        f"{path} has {rate:,.0f} requests/s if its times are milliseconds, or {rate / 1e3:,.3g} if they are seconds."
    )
    if span_s < _BRIEF_S:
        raise InputError(f"{doubt} Give --trace-clock ms or --trace-clock s.")
    warnings.warn(f"{doubt} Milliseconds are assumed; if not, give --trace-clock s.", InputWarning, stacklevel=2)
