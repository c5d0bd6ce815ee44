"""Makes Prometheus's targets add up over a window, in which they may come, go, or be scraped twice."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

from costmodel.errors import InputError
from moeplan.files.metrics.targets import ENDPOINT_LABELS, Target, listed

MOMENTS = 500  # in the window, at which we check which targets are up
MAX_GAP = 3.5  # scrape intervals without an answer, past which a target was down


def over_window(targets: Sequence[Target], notes: list[str]) -> list[Target]:
    targets = [target for target in targets if len(target.scrapes) > 1]
    if not targets:
        raise InputError("Prometheus has fewer than two scrapes of each engine in the window. Use a longer --window.")
    targets = _without_copies(targets, notes)
    for label in ("namespace", "cluster"):
        values = sorted({target.labels.get(label, "") for target in targets} - {""})
        if len(values) > 1:
            notes.append(f"Added up over {label}s {listed(values)}. For one, give --metrics-label {label}=NAME.")
    roles = dict.fromkeys(target.role for target in targets)
    weighted = []
    for role in roles:
        weighted += _with_presence([target for target in targets if target.role == role])
    if partly := [target.name for target in weighted if target.presence < 0.95]:
        notes.append(f"Up for only a part of the window, and counted for that part: {listed(partly)}.")
    return weighted


def _without_copies(targets: Sequence[Target], notes: list[str]) -> list[Target]:
    """Keeps one target for each endpoint, since two jobs, or two replicas of Prometheus, may scrape the same one."""
    kept: dict[object, list[Target]] = {}
    copies = []
    for target in sorted(targets, key=lambda target: -(target.span_s or 0)):
        endpoint = (target.role, target.dialect, target.model, target.labels.get("instance"))
        if "instance" in target.labels and any(_is_copy(target, other) for other in kept.get(endpoint, [])):
            copies.append(target.name)
        else:
            kept.setdefault(endpoint, []).append(target)
    if copies:
        notes.append(f"Scraped more than once, and counted once: {listed(copies)}.")
    return [target for group in kept.values() for target in group]


def _is_copy(one: Target, other: Target) -> bool:
    if any(one.labels[name] != other.labels[name] for name in one.labels.keys() & other.labels & {*ENDPOINT_LABELS}):
        return False
    return _times(one)[0] < _times(other)[-1] and _times(other)[0] < _times(one)[-1]


def _times(target: Target) -> list[float]:
    return [scrape.time_s or 0 for scrape in target.scrapes]


def _with_presence(pool: list[Target]) -> list[Target]:
    """The targets, each with the share of the window in which it was up. Time in which none was up is left out.

    A pod that took another's place then does not count as a second one.
    """
    scrape_times = [_times(target) for target in pool]
    intervals_s = [median(later - earlier for earlier, later in pairwise(times)) for times in scrape_times]
    margin_s = median(intervals_s) / 2  # targets are scraped in turn
    start_s = min(times[0] for times in scrape_times) + margin_s
    end_s = max(times[-1] for times in scrape_times) - margin_s
    moments = [start_s + (end_s - start_s) * (index + 0.5) / MOMENTS for index in range(MOMENTS)]
    up = [  # [target, moment]
        [_is_up(times, interval_s, moment) for moment in moments]
        for times, interval_s in zip(scrape_times, intervals_s, strict=True)
    ]
    any_up = max(1, sum(map(any, zip(*up, strict=True))))
    return [replace(target, presence=max(1, sum(is_up)) / any_up) for target, is_up in zip(pool, up, strict=True)]


def _is_up(times: list[float], interval_s: float, moment: float) -> bool:
    index = bisect(times, moment)
    nearest = times[max(0, index - 1) : index + 1]
    if len(nearest) == 2 and nearest[1] - nearest[0] <= MAX_GAP * interval_s:
        return True
    return any(abs(time_s - moment) <= interval_s / 2 for time_s in nearest)
