"""Reads a column of dates with times, as logs write them and as spreadsheets rewrite them."""

import polars as pl

from costmodel.errors import InputError
from moeplan.files.tables import Table

# Every separator within a date is read as a space.
_DATES = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%d %B %Y", "%B %d %Y", "%d %B %y")
_TIMES = ("%H:%M:%S%.f", "%H:%M:%S%.f%#z", "%H:%M", "%I:%M:%S%.f%p", "%I:%M%p")
_PARTS = r"^(?<date>.*?)[T ,]+(?<time>\d{1,2}:.*)$"


def elapsed_seconds(table: Table, column: str) -> pl.Series:
    """Seconds since the earliest cell. A date such as 01/02/2024 is refused only if its two readings differ."""
    cells = table.frame[column]
    parts = cells.str.to_uppercase().str.extract_groups(_PARTS).struct.unnest()
    dates = parts["date"]
    times = parts["time"].str.replace(r" ?(UTC|GMT)$", "Z").str.replace_many([" ", ","], ["", "."])

    def fault(row: int, why: str) -> InputError:
        return InputError(
            f"{table.path}, line {table.lines[row]}: {column} is {cells[row]!r:.60}, which {why}. "
            "Write it as 2023-11-16 18:15:46.68."
        )

    since_midnight_us = pl.Series([None] * len(cells), dtype=pl.Int64)
    for form in _TIMES:
        if since_midnight_us.null_count():
            moments = ("1970-01-01 " + times).str.to_datetime(f"%F {form}", time_unit="us", strict=False)
            since_midnight_us = since_midnight_us.fill_null(moments.dt.epoch("us"))

    readings = [_midnights_us(dates, form) + since_midnight_us for form in _DATES]
    best = min(readings, key=pl.Series.null_count)
    if best.null_count():
        raise fault(best.is_null().arg_true()[0], "is not a date and time like the others")
    for other in readings:
        if not other.null_count() and len(differs := (other - other[0] != best - best[0]).arg_true()):
            raise fault(differs[0], "may have its day or its month first")
    return (best - best.min()) / 1e6


def _midnights_us(dates: pl.Series, form: str) -> pl.Series:
    distinct = dates.unique()
    days = distinct.str.replace_all(r"[-/., ]+", " ").str.to_date(form, strict=False)
    valid = days.dt.year() >= 1900  # %Y also takes two digits
    return dates.replace_strict(distinct.filter(valid), days.filter(valid).dt.epoch("us"), default=None)
