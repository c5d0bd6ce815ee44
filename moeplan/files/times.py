"""Reads a column of times: numbers with a unit, Unix times, dates, times of day, or a spreadsheet's days."""

import re

import numpy as np
import polars as pl

from costmodel.arrays import Floats
from costmodel.errors import InputError
from moeplan.files.tables import Table

HOUR_S = 3600
DAY_S = 86_400
_UNITS_S = {
    r"days?": DAY_S,
    r"h|hrs?|hours?": HOUR_S,
    r"mins?|minutes?": 60,
    r"s|secs?|seconds?": 1,
    r"ms|msecs?|millis|milliseconds?": 1e-3,
    r"[uµμ]s|usecs?|micros|microseconds?": 1e-6,
    r"ns|nsecs?|nanos?|nanoseconds?": 1e-9,
}
# The years 2014 to 2039: in seconds since 1970, and in days since 1900.
UNIX_S = (1.4e9, 2.2e9)
_SPREADSHEET_DAYS = (41_640, 51_000)

_NO_NUMBER = r"\d:\d|\d[-/]\w+[-/]\d|\d\.\w+\.\d{1,2}\b|\d\.\d\d?\.\d{4}|(?i)[a-z]{3}"
_MOMENT = r"^(?<date>[^:]*?)(?:(?:^|[T\s,]+)(?<time>\d\d?:[\d:.,]+)\s*(?<half>[AP]M)?\s*(?<zone>\S*))?$"
_TIMES = "%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f%p", "%I:%M%p"
# Every separator within a date is read as a space.
_DATES = "%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d", "%d %B %Y", "%B %d %Y", "%d %B %y"
_WRITE = "Write it as 2023-11-16 18:15:46.68."


def unit_s(word: str) -> float | None:
    """The seconds in a unit such as `ms`, or None for any other word."""
    return next((seconds for names, seconds in _UNITS_S.items() if re.fullmatch(names, word.strip().lower())), None)


def named_unit_s(column: str) -> float | None:
    """The unit in a name such as `arrival_ms`, `arrivalMs` or `Time (s)`."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column))
    if "of" in words:  # as in `time_of_day`
        return None
    return next((seconds for seconds in map(unit_s, reversed(words)) if seconds), None)


def shown_unit_s(numbers: Floats, column: str, where: object, ask: str) -> float | None:
    """The unit that the numbers show by being Unix times, or else that their column's name gives."""
    first, last = np.nanmin(numbers), np.nanmax(numbers)
    unix = next((unit for unit in (1, 1e-3, 1e-6, 1e-9) if UNIX_S[0] < first * unit <= last * unit < UNIX_S[1]), None)
    named = named_unit_s(column)
    if unix and named and named < unix:  # in a coarser unit, they would be thousands of years
        raise InputError(f"{where}: {column} starts at {first:.15g}, as Unix times in another unit do. {ask}")
    return unix or named


def may_be_spreadsheet_days(numbers: Floats) -> bool:
    return bool(_SPREADSHEET_DAYS[0] < np.nanmin(numbers) <= np.nanmax(numbers) < _SPREADSHEET_DAYS[1])


def is_dated(cells: pl.Series) -> bool:
    """Whether a column holds dates or times of day, rather than numbers."""
    top = cells.drop_nulls().head(5)
    return 2 * (top.str.contains(_NO_NUMBER) & top.str.contains(r"\d\D+\d")).sum() > len(top)


def read_moments(table: Table, column: str) -> Floats:
    """Dates or times of day, as seconds since the midnight that starts the first day. NaN for a blank."""
    cells = table.frame[column]
    table.refuse(
        column,
        cells.str.contains(r"^\d\d?:\d\d[.,]\d+$"),
        "That is only minutes and seconds, as a spreadsheet shows a time. Give the hours too: save it again with the "
        "column formatted as yyyy-mm-dd hh:mm:ss.000, or use the original file.",
    )
    clock = _parts(cells)
    unread = clock.select(pl.any_horizontal(pl.all().is_null())).to_series()
    table.refuse(column, unread & cells.is_not_null(), f"That is no date or time of day. {_WRITE}")
    time_s = np.where(unread, np.nan, clock["time_s"] - clock["offset_s"] + clock["offset_s"][0])
    if (clock["date"] != "").any():
        return _days(table, column, clock["date"]) * DAY_S + time_s
    known = ~np.isnan(time_s)
    time_s[known] += _midnights_passed(time_s[known], table, column) * DAY_S
    return time_s


def _parts(cells: pl.Series) -> pl.DataFrame:
    """Each cell's `date` as text, its `time_s` since midnight and its `offset_s` from UTC; null where unreadable."""
    parts = pl.first().str.normalize("NFKC").str.to_uppercase().str.extract_groups(_MOMENT).struct.unnest()
    time = pl.col("time").fill_null("00:00").str.replace(",", ".", literal=True) + pl.col("half").fill_null("")
    zone = pl.col("zone").fill_null("").str.extract_groups(r"^(?:Z|UTC|GMT)?(?:([+-])(\d\d?):?(\d\d)?)?()$").struct
    hours, minutes = (zone[group].cast(pl.Int32).fill_null(0) for group in (1, 2))
    offset_s = (hours * HOUR_S + minutes * 60) * pl.when(zone[0] == "-").then(-1).otherwise(1)
    query = cells.to_frame().lazy().select(parts)
    return query.select(
        date=pl.col("date").cast(pl.Categorical),
        time_s=pl.coalesce(time.str.to_time(form, strict=False) for form in _TIMES).cast(pl.Int64) / 1e9,
        offset_s=pl.when(zone[3].is_not_null()).then(offset_s),  # the empty group shows that it matched
    ).collect(engine="streaming")


def _days(table: Table, column: str, dates: pl.Series) -> Floats:
    """The days since the earliest date. One such as 01/02/2024 is refused only if its two readings give other gaps."""
    distinct = dates.drop_nulls().unique(maintain_order=True).cast(pl.String)
    spaced = distinct.str.replace_all(r"[-/.,\s]+", " ").str.strip_chars()
    readings = [spaced.str.to_date(form, strict=False).cast(pl.Float64).to_numpy() for form in _DATES]
    readings = [np.where(days > 0, days, np.nan) for days in readings]  # a year of two digits is not of our era
    readings = [days for days in readings if np.ptp(days) < 360] or readings  # no recording lasts a year
    best = min(readings, key=lambda days: np.isnan(days).sum())

    def refuse(wrong: Floats, why: str) -> None:
        table.refuse(column, dates.is_in(distinct.filter(wrong).to_list()), f"{why} {_WRITE}")

    refuse(np.isnan(best), "That is not a date, or not written like the others.")
    for other in readings:
        if not np.isnan(other).any():
            refuse(other - other[0] != best - best[0], "That may have its day or its month first.")
    return dates.replace_strict(distinct, best - best.min(), default=None).to_numpy()


def _midnights_passed(time_s: Floats, table: Table, column: str) -> Floats:
    """The midnights passed by each time of day. Rows that are in order, give or take an hour, show a new day."""
    steps = np.diff(time_s, prepend=time_s[0])
    days = np.cumsum((steps < -12 * HOUR_S).astype(float) - (steps >= 22 * HOUR_S))
    for ordered in (time_s + days * DAY_S, -time_s - days * DAY_S):
        if (np.maximum.accumulate(ordered) - ordered).max() < HOUR_S:
            return days - days.min()
    if np.diff(np.sort(time_s)).max() > 12 * HOUR_S:
        raise InputError(f"{table.path}: {column} may or may not pass midnight. Sort the rows, or add their dates.")
    return np.zeros(len(time_s))
