"""Tells which scrapes are of one instance at several times, and when they were taken."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from costmodel.errors import InputError
from moeplan.files.metrics.sources import Reading
from moeplan.files.metrics.targets import Scrape, Target, listed, targets_in

MIN_FILE_GAP_S = 5  # files that were modified closer together were copied, not scraped
_UNIX_TIME = r"(?<!\d)([12]\d{9})(?:\d{3})?(?!\d)"
_DATE_TIME = r"(?<!\d)(20\d\d)-?(\d\d)-?(\d\d)[Tt_ -]?(\d\d)[:_.-]?(\d\d)[:_.-]?(\d\d)?(?!\d)"
_ORDER = {"before": 0, "start": 0, "after": 1, "end": 1}
_ORDER_WORD = rf"(?<![A-Za-z\d])(?:({'|'.join(_ORDER)})|t(\d+))(?![A-Za-z\d])"
_INSTANCE_WORDS = "prefill|decode|worker|node|host|pod|instance|replica|server|rank"
_INSTANCE = rf"(?i)(?:{_INSTANCE_WORDS})(?:[-_]?\d{{1,3}}|[-_][a-z])(?![a-z\d])|\d+(?:\.\d+){{3}}(?:[:_-]\d+)?"


def targets_of(readings: Sequence[Reading], notes: list[str]) -> list[Target]:
    histories: list[list[Reading]] = []
    reasons: dict[str, list[str]] = defaultdict(list)
    for reading in sorted(readings, key=_order):
        for history in histories:
            if reason := _why_same(history[-1], reading):
                history.append(reading)
                if isinstance(history[0].origin, Path):
                    reasons[reason] += [history[-2].name, reading.name]
                break
        else:
            histories.append([reading])
    for reason, names in reasons.items():
        notes.append(f"Read as earlier and later scrapes of the same instances, as {reason}: {listed(names)}.")
    firsts = [history[0] for history in histories if isinstance(history[0].origin, Path)]
    similar = [first.name for first in firsts if sum(_kind(first) == _kind(other) for other in firsts) > 1]
    if similar:
        notes.append(
            f"Read as different instances: {listed(similar)}. "
            "For one instance at two times, name the files NAME-before and NAME-after."
        )
    by_file_time = [history for history in histories if _has_only_file_times(history)]
    if by_file_time:
        names = [reading.name for history in by_file_time for reading in history]
        notes.append(
            f"The rate rests on the modification times of {listed(names)}, which a copy changes. "
            "To be sure, put the time in each name: NAME-$(date +%s).prom."
        )
    return [target for history in histories for target in _targets(history, history in by_file_time)]


def _targets(history: list[Reading], by_file_time: bool) -> list[Target]:
    times = [_file_time_s(reading) if by_file_time else _time_s(reading) for reading in history]
    scrapes = [Scrape(times[0], history[0].page.values)]
    for (earlier, later), time_s in zip(pairwise(history), times[1:], strict=True):
        before, after = earlier.page, later.page
        if (before.may_be_cut or after.may_be_cut) and before.counts.keys() != after.counts.keys():
            cut = earlier if before.may_be_cut else later
            raise InputError(f"{cut.name} seems to be cut short. Save the page again: curl -o FILE URL")
        scrapes.append(Scrape(time_s, after.values, before.process != after.process or not after.grew_from(before)))
    is_live = not isinstance(history[0].origin, Path)
    return targets_in(scrapes, history[-1].name, history[0].role, is_live)


def _why_same(earlier: Reading, later: Reading) -> str | None:
    """Why two readings are of one instance, or None if they are of two.

    Taking one instance for two is the smaller mistake: it only loses the rate.
    """
    if not isinstance(earlier.origin, Path):
        return "the URL is the same" if earlier.origin == later.origin else None
    if earlier.role != later.role or _kind(earlier) != _kind(later):
        return None
    before, after = earlier.page, later.page
    is_grown = bool(before.counts) and after.grew_from(before)
    if before.process and before.process == after.process and is_grown:
        return "they show the same start"
    shared = set(Path(earlier.name).parts[:-1]) & set(Path(later.name).parts[:-1])  # folders, which may be dated
    names = ["/".join(part for part in Path(reading.name).parts if part not in shared) for reading in (earlier, later)]
    if all(_without_time(name) != name for name in names):
        return "their names differ only in a time" if _without_time(names[0]) == _without_time(names[1]) else None
    if re.findall(_INSTANCE, earlier.name) != re.findall(_INSTANCE, later.name):
        return None
    if before.process != after.process:
        is_restart = before.time_s and after.started_s and after.started_s > before.time_s
        return "one started after the other was scraped" if is_restart else None
    if is_grown and (before.time_s is None or before.time_s != after.time_s):
        return "no counter falls (to keep them apart, name them instance-1, instance-2)"
    return None


def _kind(reading: Reading) -> tuple[object, ...]:
    """What stays the same in all scrapes of an instance."""
    values = reading.page.values
    labels = ("engine_type", "model_name", "instance", "pod")
    pairs = {pair for series in values for pair in series.labels if pair[0] in labels}
    return reading.role, pairs, {series.dialect for series in values}


def _without_time(name: str) -> str:
    return re.sub(f"{_UNIX_TIME}|{_DATE_TIME}|{_ORDER_WORD}", "*", name)


def _order(reading: Reading) -> tuple[float, list[int], float]:
    words = [_ORDER[word] if word else int(number) for word, number in re.findall(_ORDER_WORD, reading.name)]
    return _time_s(reading) or 0, words, sum(reading.page.counts.values())


def _time_s(reading: Reading) -> float | None:
    """When the scrape was taken: as the page says, or else its file's name or the nearest folder's."""
    if reading.page.time_s:
        return reading.page.time_s
    for part in reversed(Path(reading.name).parts[-2:]):
        if match := re.search(_UNIX_TIME, part):
            return float(match[1])
        if match := re.search(_DATE_TIME, part):
            try:
                return datetime.strptime(" ".join(match.groups("00")), "%Y %m %d %H %M %S").timestamp()
            except ValueError:
                return None
    return None


def _file_time_s(reading: Reading) -> float:
    if isinstance(reading.origin, Path):
        return reading.origin.stat().st_mtime
    return reading.page.time_s or 0


def _has_only_file_times(history: list[Reading]) -> bool:
    times = [_time_s(reading) for reading in history]
    if len(history) == 1 or (None not in times and times[0] != times[-1]):
        return False
    return all(_file_time_s(later) - _file_time_s(earlier) >= MIN_FILE_GAP_S for earlier, later in pairwise(history))
