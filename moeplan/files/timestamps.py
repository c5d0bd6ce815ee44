"""Reads units of time, and dates with times as logs write them and as spreadsheets rewrite them."""

import re
from array import array
from contextlib import suppress
from datetime import datetime, time

import numpy as np

from costmodel.arrays import Floats
from costmodel.errors import InputError

_UNITS_S = {
    r"s|secs?|seconds?": 1.0,
    r"ms|msecs?|millis|milliseconds?": 1e-3,
    r"[uµμ]s|usecs?|micros|microseconds?": 1e-6,
    r"ns|nsecs?|nanos?|nanoseconds?": 1e-9,
}
# Every separator within a date is read as a space.
_DATES = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y"),
    *("%d %B %Y", "%B %d %Y", "%d %B %y", "%d %b %Y", "%b %d %Y", "%d %b %y"),
)
_TWELVE_HOURS = ("%I:%M:%S%p", "%I:%M:%S.%f%p", "%I:%M%p")
_PARTS = re.compile(r"(.*?)[Tt\s,]+(\d{1,2}:.*)")


def unit_s(word: str) -> float | None:
    """The seconds in a unit such as `ms`, or None for any other word."""
    return next((seconds for names, seconds in _UNITS_S.items() if re.fullmatch(names, word.strip().lower())), None)


def is_date(cell: str) -> bool:
    return ":" in cell


class Moments:
    """A column of dates with times. How its dates are written shows only once all have been seen."""

    def __init__(self, column: str) -> None:
        self.column = column
        self.first_seen: dict[str, tuple[int, str, str]] = {}  # each date's number, place and whole cell
        self.dates = array("i")  # [row]

    def since_midnight_s(self, cell: str, place: str) -> float:
        """Also notes the cell's date, for `midnights_s`."""
        if not (parts := _PARTS.fullmatch(cell)) or (moment := _time(parts[2])) is None:
            raise self._fault(place, cell, "is not a date and time like the others")
        self.dates.append(self.first_seen.setdefault(parts[1], (len(self.first_seen), place, cell))[0])
        offset_s = offset.total_seconds() if (offset := moment.utcoffset()) else 0
        return moment.hour * 3600 + moment.minute * 60 + moment.second + moment.microsecond / 1e6 - offset_s

    def midnights_s(self) -> Floats:
        """Since the first row's: [row]. A date such as 01/02/2024 is refused only if its two readings differ."""
        _, places, cells = zip(*self.first_seen.values(), strict=True)
        readings = [np.array([_day(date, form) for date in self.first_seen]) for form in _DATES]
        best = min(readings, key=lambda days: np.isnan(days).sum())
        for date in np.flatnonzero(np.isnan(best))[:1]:
            raise self._fault(places[date], cells[date], "is not a date and time like the others")
        for other in (days for days in readings if not np.isnan(days).any()):
            for date in np.flatnonzero(other - other[0] != best - best[0])[:1]:
                raise self._fault(places[date], cells[date], "may have its day or its month first")
        return ((best - best[0]) * 86400)[np.asarray(self.dates)]

    def _fault(self, place: str, cell: str, why: str) -> InputError:
        return InputError(f"{place}: {self.column} is {cell!r:.60}, which {why}. Write it as 2023-11-16 18:15:46.68.")


def _time(text: str) -> time | None:
    try:
        return time.fromisoformat(text)
    except ValueError:
        tidy = re.sub(r"(UTC|GMT)$", "Z", "".join(text.upper().split())).replace(",", ".")
    with suppress(ValueError):
        return time.fromisoformat(re.sub(r"^(?=\d:)", "0", tidy))
    for form in _TWELVE_HOURS:
        with suppress(ValueError):
            return datetime.strptime(re.sub(r"(?<=\.\d{6})\d+", "", tidy), form).time()
    return None


def _day(date: str, form: str) -> float:
    try:
        return datetime.strptime(re.sub(r"[-/.,\s]+", " ", date).strip(), form).toordinal()
    except ValueError:
        return np.nan
