"""An endpoint's scrapes, and what its counters gained between them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from costmodel.roles import Phase
from moeplan.files.metrics.engines import Dialect

# Labels that tell endpoints apart, in Prometheus or on a page that gathers several; and those of who scraped them.
ENDPOINT_LABELS = (
    *("pod", "pod_name", "kubernetes_pod_name", "exported_pod", "instance", "exported_instance", "worker_addr"),
    *("worker", "worker_id", "dynamo_component", "namespace", "cluster"),
)
SCRAPER_LABELS = ("job", "service", "prometheus", "prometheus_replica")


class Series(NamedTuple):
    dialect: Dialect
    name: str
    labels: frozenset[tuple[str, str]]

    @classmethod
    def of(cls, metric: tuple[Dialect, str], labels: Mapping[str, str]) -> "Series":
        """As in Prometheus, an empty label is no label."""
        return cls(*metric, frozenset((name, value) for name, value in labels.items() if value and name != "__name__"))

    def label(self, name: str) -> str:
        return next((value for label, value in self.labels if label == name), "")

    def is_in(self, terms: str) -> bool:
        for term in terms.split(" + "):
            name, _, left_out = term.partition(" ")
            if name == self.name and tuple(left_out.split("!=")) not in self.labels:
                return True
        return False


Values = Mapping[Series, float]


class Scrape(NamedTuple):
    time_s: float | None
    values: Values
    restarted: bool = False  # since the scrape before; a counter that falls tells so too


@dataclass
class Gain:
    counts: defaultdict[Series, float] = field(default_factory=lambda: defaultdict(float))
    restarts: int = 0
    timed_requests: float = 0.0  # between scrapes with times and no restart: what came just before one is lost
    timed_s: float = 0.0


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    dialect: Dialect
    model: str
    labels: Mapping[str, str]  # those that have one value on all series that bear them
    scrapes: list[Scrape]
    role: Phase | None = None
    live: bool = False  # its scrapes are only seconds apart
    presence: float = 1.0  # the share of the window in which it was up

    @cached_property
    def series(self) -> set[Series]:
        return set().union(*(scrape.values for scrape in self.scrapes))

    @cached_property
    def counts_requests(self) -> bool:
        """Whether the target counts requests. The further nodes of an SGLang instance do not."""
        return any(series.is_in(self.dialect.requests) for series in self.series)

    @property
    def span_s(self) -> float | None:
        first, last = self.scrapes[0].time_s, self.scrapes[-1].time_s
        return None if first is None or last is None or last <= first else last - first

    @cached_property
    def gain(self) -> Gain:
        gain = Gain()
        counters = {series for series in self.series if series.name in self.dialect.counters}
        requests = {series for series in counters if series.is_in(self.dialect.requests)}
        last = dict(self.scrapes[0].values)
        for before, scrape in zip(self.scrapes, self.scrapes[1:], strict=False):
            now = {series: value for series, value in scrape.values.items() if series in counters}
            restarted = scrape.restarted or any(value < last.get(series, 0) for series, value in now.items())
            if restarted:
                gain.restarts += 1
                last = {}
            elif before.values.keys().isdisjoint(scrape.values):  # relabelled, so new series did not start at 0
                last = now | last
            gained = {series: value - last.get(series, 0) for series, value in now.items()}
            for series, value in gained.items():
                gain.counts[series] += value
            if not restarted and before.time_s is not None and scrape.time_s is not None:
                gain.timed_requests += sum(gained.get(series, 0) for series in requests)
                gain.timed_s += scrape.time_s - before.time_s
            last |= now
        return gain


def total(values: Values, terms: str) -> float:
    return sum(value for series, value in values.items() if series.is_in(terms))


def targets_in(scrapes: list[Scrape], name: str = "", role: Phase | None = None, live: bool = False) -> list[Target]:
    """A target for each endpoint, engine and model. Each keeps the scrapes in which it has a part."""
    groups: dict[tuple[object, ...], list[Series]] = defaultdict(list)
    for series in set().union(*(scrape.values for scrape in scrapes)):
        labels = dict(series.labels)
        names = (series.dialect.model_label, *ENDPOINT_LABELS, *SCRAPER_LABELS)
        groups[(series.dialect.prefix, *(labels.get(label, "") for label in names))].append(series)
    members = [part for _, group in sorted(groups.items()) for part in _by_engine_type(group)]
    place = {series: index for index, group in enumerate(members) for series in group}
    parts: list[list[Scrape]] = [[] for _ in members]
    for scrape in scrapes:
        values: dict[int, dict[Series, float]] = defaultdict(dict)
        for series, value in scrape.values.items():
            values[place[series]][series] = value
        for index, part in values.items():
            parts[index].append(scrape._replace(values=part))
    targets = []
    for group, group_scrapes in zip(members, parts, strict=True):
        labels = _constant_labels(group)
        dialect = group[0].dialect
        endpoint = next((labels[label] for label in ENDPOINT_LABELS if label in labels), "")
        shown = " in ".join(part for part in (endpoint, name) if part) or "a target without labels"
        target = Target(shown, dialect, labels.get(dialect.model_label, ""), labels, group_scrapes)
        targets.append(replace(target, role=role, live=live))
    return targets


def _by_engine_type(group: list[Series]) -> list[list[Series]]:
    """Splits a group by its `engine_type`. Older SGLang has that label on only some of an endpoint's series."""
    kinds = sorted({series.label("engine_type") for series in group})
    if sum(map(bool, kinds)) < 2:
        return [group]
    return [[series for series in group if series.label("engine_type") == kind] for kind in kinds]


def _constant_labels(group: Iterable[Series]) -> dict[str, str]:
    pairs = set().union(*(series.labels for series in group))
    values = Counter(name for name, _ in pairs)
    return {name: value for name, value in pairs if values[name] == 1}


def listed(names: Iterable[str], most: int = 4) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more
