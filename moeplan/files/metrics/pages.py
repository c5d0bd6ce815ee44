"""Parses one scrape."""

import math
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from costmodel.errors import InputError
from moeplan.files.metrics.engines import HOW_TO_ENABLE, dialects_in, known_metric
from moeplan.files.metrics.targets import Series

if TYPE_CHECKING:
    from prometheus_client.samples import Sample

_STARTED = "process_start_time_seconds"
_STARTUP_DURATION = "sglang_startup_time_seconds"  # SGLang's pages hold no time of day, but no two starts take as long


class NoMetrics(InputError):
    """The text is not an engine's page."""


@dataclass
class Page:
    values: dict[Series, float] = field(default_factory=dict)
    counts: dict[object, float] = field(default_factory=dict)  # every counter and bucket, also those that we do not use
    time_s: float | None = None
    started_s: float | None = None
    startup_s: float | None = None  # how long the start took
    may_be_cut: bool = False

    @property
    def process(self) -> float | None:
        """A number that differs between instances, and between the starts of one."""
        return self.started_s or self.startup_s

    def grew_from(self, other: "Page") -> bool:
        return all(self.counts.get(key, -1) >= value for key, value in other.counts.items())


def parse_page(text: str, where: str) -> Page:
    """Lines that are not an engine's are passed over, such as a shell's prompt or other programs' metrics."""
    page = Page(may_be_cut=not text.rstrip(" ").endswith(("\n", "# EOF")))
    dialects = dialects_in(text)
    starts = (*dialects, _STARTED)
    gauges = set(re.findall(r"(?m)^\s*# TYPE (\S+) gauge", text))
    seen = set()
    created = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line.replace(":", "_").startswith(starts):
            continue
        sample = _sample(line, f"{where}, line {number}")
        name = sample.name.replace(":", "_")
        key = (sample.name, frozenset(sample.labels.items()))
        if key in seen:
            raise InputError(f"{where}, line {number}: {sample.name} comes twice. Save each scrape to its own file.")
        seen.add(key)
        if not 0 <= sample.value < math.inf:
            continue
        if name == _STARTED or name.endswith("_created"):
            created.append(sample.value)
        elif name == _STARTUP_DURATION:
            page.startup_s = max(page.startup_s or 0, sample.value)
        elif name.endswith(("_total", "_count", "_bucket")) and sample.name not in gauges:
            page.counts[key] = sample.value
        if metric := known_metric(name, dialects):
            page.values[Series.of(metric, sample.labels)] = sample.value
            if sample.timestamp:  # the parser takes it for milliseconds, but OpenMetrics writes seconds
                time_s = float(sample.timestamp) * (1000 if re.search(r"(?m)^# EOF", text[-10:]) else 1)
                page.time_s = max(page.time_s or 0, time_s)
    if not page.values:
        raise NoMetrics(f"{where} {_what_it_is(text)}")
    page.started_s = min(created, default=None)
    return page


def _sample(line: str, where: str) -> "Sample":
    from prometheus_client.parser import text_string_to_metric_families

    try:
        (family,) = text_string_to_metric_families(line.partition(" # {")[0])  # without an exemplar
        float(family.samples[0].value)
        return family.samples[0]
    except (ValueError, IndexError, OverflowError):
        raise InputError(f"{where} is damaged or cut short. Save the page again: curl -o FILE URL") from None


def _what_it_is(text: str) -> str:
    start = text.lstrip()[:1]
    if start == "<":
        return "is a web page. Give an engine's /metrics; a Prometheus server goes to --prometheus."
    if start in ("[", "{"):
        return (
            "is JSON, not a Prometheus page. TensorRT-LLM serves that at /prometheus/metrics, "
            "with `return_perf_metrics: true` and `enable_iter_perf_stats: true`."
        )
    return f"has no metrics of SGLang, vLLM, TensorRT-LLM or Dynamo's frontend that audit uses. {HOW_TO_ENABLE}"
