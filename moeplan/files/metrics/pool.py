"""Adds up the targets of one phase, or the frontends."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from moeplan.files.metrics.engines import Figure
from moeplan.files.metrics.observed import PoolLoad
from moeplan.files.metrics.targets import Series, Target, Values, total

MIN_LIVE_REQUESTS = 50  # between a URL's two scrapes; fewer say less than the means since the start
_MAY_BE_ZERO = ("cache_hit", "preempted")  # their counters may appear only with the first event


class Pool:
    def __init__(self, targets: Sequence[Target], may_use_totals: bool) -> None:
        """With `may_use_totals`, the means are since the start where the differences hold too few requests."""
        self.targets = targets
        self.dialect = targets[0].dialect
        self.counted = _without_repeats(targets)
        gained = sum(total(target.gain.counts, self.dialect.requests) for target in targets)
        needed = MIN_LIVE_REQUESTS if all(target.live for target in targets) else 1
        self.since_start = may_use_totals and gained < needed
        self.counts: dict[Series, float] = defaultdict(float)
        for target in targets:
            values = target.scrapes[-1].values if self.since_start else target.gain.counts
            for series, value in values.items():
                if series in self.counted[target]:
                    self.counts[series] += value
        self.requests = total(self.counts, self.dialect.requests)
        self.servers = [target for target in targets if target.counts_requests]
        self.timed = [target for target in self.servers if target.gain.timed_s > 0]

    def figure(self, name: Figure) -> float | None:
        found = None
        for ratio in self.dialect.ratios.get(name, []):
            numerator = total(self.counts, ratio.numerator)
            denominator = total(self.counts, ratio.denominator)
            if numerator > 0 and denominator > 0:
                return numerator / denominator
            if denominator > 0 and name in _MAY_BE_ZERO:
                found = 0.0
        return found

    def accept_length(self) -> float | None:
        """The tokens per step, from the counters or else the gauge, which is 0 without drafts and on an idle rank."""
        gauges = [value for value in self._values(self.dialect.accept_length) if value >= 1]
        return self.figure("accept_length") or (fmean(gauges) if gauges else None)

    def requests_per_s(self) -> float | None:
        """The pool's rate. A server that gives no rate is taken to have the mean rate of the others."""
        if not self.timed:
            return None
        rate = sum(target.presence * target.gain.timed_requests / target.gain.timed_s for target in self.timed)
        return rate * _present(self.servers) / _present(self.timed)

    def in_progress(self, terms: str) -> float | None:
        """The requests that gauges count: the sum over ranks, as the mean over the scrapes."""
        means = []
        for target in self.targets:
            if sums := [sum(values.values()) for values in self._gauges(target, terms)]:
                ranks = max(1, self._ranks(target)) if self.dialect.load_of_one_rank else 1
                means.append(target.presence * ranks * fmean(sums))
        return sum(means) if means else None

    def load(self) -> PoolLoad:
        used = self._values(self.dialect.cache_used)
        return PoolLoad(
            targets=max(1, round(_present(self.targets))),
            servers=round(_present(self.servers)),
            ranks=round(sum(target.presence * self._ranks(target) for target in self.targets)) or None,
            running=self.in_progress(self.dialect.running),
            queued=self.in_progress(self.dialect.queued),
            cache_used=min(1, fmean(used)) if used else None,
            preempted_share=self.figure("preempted"),
            requests_per_s=self.requests_per_s(),
            imbalance=self.figure("imbalance"),
        )

    def _ranks(self, target: Target) -> int:
        """The number of attention ranks on the target's page, or 0 if the page does not say."""
        gauges = [series for series in self.counted[target] if series.name in self.dialect.gauges]
        ranks = {series.label(self.dialect.rank_label) for series in gauges}
        return len(ranks - {""}) or int(any(series.label("tp_rank") for series in gauges))

    def _gauges(self, target: Target, terms: str) -> list[Values]:
        wanted = [series for series in self.counted[target] if series.is_in(terms)]
        found = [
            {series: scrape.values[series] for series in wanted if series in scrape.values} for scrape in target.scrapes
        ]
        return [values for values in found if values]

    def _values(self, terms: str) -> list[float]:
        return [value for target in self.targets for gauges in self._gauges(target, terms) for value in gauges.values()]


def _present(targets: Sequence[Target]) -> float:
    return sum(target.presence for target in targets)


def _without_repeats(targets: Sequence[Target]) -> dict[Target, set[Series]]:
    """The GPUs of an attention rank repeat its counts, on every pipeline stage and so on other nodes: keep the first.

    A gauge's parts by priority repeat its total.
    """
    in_pool = _first_gpus(targets)
    kept = {}
    for target in targets:
        first = _first_gpus([target]) if target.counts_requests else in_pool
        kept[target] = {
            series
            for series in target.series
            if _gpu(series) == first[series.name, series.label("dp_rank")]
            and not (series.name in target.dialect.gauges and series.label("priority"))
        }
    return kept


def _first_gpus(targets: Sequence[Target]) -> dict[tuple[str, str], list[str]]:
    every = sorted((series for target in targets for series in target.series), key=_gpu, reverse=True)
    return {(series.name, series.label("dp_rank")): _gpu(series) for series in every}


def _gpu(series: Series) -> list[str]:
    return [series.label(label).zfill(6) for label in ("pp_rank", "tp_rank", "moe_ep_rank")]
