"""Reads the engines' series from a Prometheus server."""

import json
import math
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from costmodel.errors import InputError
from moeplan.files.metrics.choice import Selector
from moeplan.files.metrics.engines import HOW_TO_ENABLE, dialects_in, known_metric
from moeplan.files.metrics.targets import Scrape, Series, Target, targets_in
from moeplan.files.metrics.web import Address, NotFound

RAW_WINDOW_S = 3600  # up to this, every sample is read
SAMPLES = 360  # of each series, in a longer window
_UNITS_S = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = r"(\d{1,9}(?:\.\d+)?) ?(min|[smhdw])"


def parse_window_s(text: str) -> int:
    text = text.strip().lower()
    seconds = sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(_DURATION, text))
    if not re.fullmatch(f"(?:{_DURATION})+", text) or not 1 <= seconds <= 366 * _UNITS_S["d"]:
        raise InputError(
            f"--window {text!r} is not a time between a second and a year. Write it as 90s, 15m, 1h or 7d."
        )
    return round(seconds)


def read_prometheus(url: str, window: str, selector: Selector) -> list[Target]:
    """Reads the samples themselves, since increase() extrapolates, and misses the first counts of a new series."""
    address = Address.parse(url, "--prometheus")
    window_s = parse_window_s(window)
    try:
        scrapes = _scrapes(address, window_s, selector)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(
            f"{address.host} does not answer as Prometheus does. Give the URL under which it serves /api/v1/query. "
            "An engine's own page goes to --metrics."
        ) from None
    targets = [_without_partial_scrape(target) for target in targets_in(scrapes)]
    if not targets:
        fix = "Check --metrics-label and --window." if selector else f"Check what it scrapes. {HOW_TO_ENABLE}"
        raise InputError(f"{address.host} has no engine metrics from the last {window}. {fix}")
    return targets


def _scrapes(address: Address, window_s: int, selector: Selector) -> list[Scrape]:
    clock = _ask(address, "query", query="vector(time())")  # the server's clock may differ from ours
    now_s = float(clock["result"][0]["value"][1])
    names = _ask(address, "label/__name__/values", start=str(now_s - window_s), end=str(now_s))
    dialects = dialects_in("\n".join(names))
    matchers = "".join(f",{name}=~{json.dumps(pattern, ensure_ascii=False)}" for name, pattern in selector.items())
    values: dict[float, dict[Series, float]] = defaultdict(dict)
    for name in names:
        if metric := known_metric(name, dialects):
            query = _samples_query(f"{{__name__={json.dumps(name)}{matchers}}}", window_s)
            for found in _ask(address, "query", query=query, time=str(now_s))["result"]:
                series = Series.of(metric, found["metric"])
                for time_s, text in found["values"]:
                    value = float(text)
                    if 0 <= value < math.inf:
                        values[float(time_s)][series] = value
    return [Scrape(time_s, values[time_s]) for time_s in sorted(values)]


def _samples_query(series: str, window_s: int) -> str:
    if window_s <= RAW_WINDOW_S:
        return f"{series}[{window_s}s]"
    step_s = window_s // SAMPLES
    return f"last_over_time({series}[{step_s}s])[{window_s}s:{step_s}s]"  # a bare series lasts 5 minutes past its end


def _ask(address: Address, route: str, **parameters: str) -> Any:
    root = re.sub(r"(/api/v1(/\w*)?|/graph|/query)?/*$", "", address.parts.path, count=1)
    try:
        return json.loads(address.get(f"{root}/api/v1/{route}", **parameters))["data"]
    except NotFound:
        raise LookupError from None


def _without_partial_scrape(target: Target) -> Target:
    """A scrape that was stored between two of our queries is in only some of the answers."""
    if len(target.scrapes) > 2 and target.scrapes[-1].values.keys() < target.scrapes[-2].values.keys():
        return replace(target, scrapes=target.scrapes[:-1])
    return target
