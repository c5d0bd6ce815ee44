"""The load that a deployment was seen under: by its metrics, or in a benchmark."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from costmodel.errors import InputError
from costmodel.roles import PREFILL, ROLES, Phase
from moeplan.api.benchmark_rows import recorded_hit
from moeplan.files.metrics.observed import Observed, PoolLoad
from moeplan.files.results.reader import BenchResult, read_bench_results
from moeplan.launch.reading.running import RunningPool

# A pool never idles if its queue is at least as long as both of these.
SATURATED_QUEUE = 2.0  # waiting requests for each attention rank
LONG_QUEUE = 0.25  # waiting requests for each running one
OVER_THE_LIMIT = 1.5  # times the batch limits; a gauge may count a few requests that are only passing through


class Seen(NamedTuple):
    """What was measured of the whole deployment. A figure is None where no source gives it."""

    input_len: float | None = None
    output_len: float | None = None
    cache_hit: float | None = None
    accept_length: float | None = None
    requests_per_s: float | None = None
    tpot_ms: float | None = None
    ttft_ms: float | None = None
    load: Mapping[Phase, PoolLoad] = {}
    overloaded: Mapping[Phase, float] = {}  # the pools that never idle, with the requests that wait for each
    run: BenchResult | None = None  # None for live traffic

    @property
    def tok_s(self) -> float | None:
        return self.requests_per_s * self.output_len if self.requests_per_s and self.output_len else None


class Shares(NamedTuple):
    """The shares of a pool that its metrics cover."""

    instances: float  # whose requests are counted
    ranks: float  # whose load is shown


def seen_in_metrics(observed: Observed, pools: Sequence[RunningPool]) -> tuple[Seen, list[str]]:
    """The load that the metrics show, and notes on it. Metrics of a part of a pool stand for all of it."""
    shares = {phase: _shares(load, phase, pools) for phase, load in observed.pools.items()}
    notes = [
        f"The metrics cover {min(covered):.0%} of the {phase} pool; the rest is taken to have the same load."
        for phase, covered in shares.items()
        if min(covered) < 1
    ]
    rate = observed.whole_requests_per_s or next(_rates(observed, shares), None)
    queues = {phase: (load.queued or 0) / shares[phase].ranks for phase, load in observed.pools.items()}
    running = {phase: (load.running or 0) / shares[phase].ranks for phase, load in observed.pools.items()}
    overloaded = {
        phase: queued
        for phase, queued in queues.items()
        if queued >= max(SATURATED_QUEUE * _ranks(phase, pools), LONG_QUEUE * running[phase])
    }
    for phase in running:
        _check_running(running[phase], phase, pools)
    figures = observed.model_dump(include=set(Seen._fields))
    return Seen(**figures, requests_per_s=rate, load=observed.pools, overloaded=overloaded), notes


def _check_running(running: float, phase: Phase, pools: Sequence[RunningPool]) -> None:
    phase_pools = [pool for pool in pools if pool.settings.phase == phase]
    most = sum(pool.instances * pool.settings.gpus * (pool.settings.batch_per_gpu or math.inf) for pool in phase_pools)
    if running > OVER_THE_LIMIT * most:
        raise InputError(
            f"the metrics show {running:,.0f} running requests, and the {phase} instances of the launch files take "
            f"at most {most:,.0f}. Give the files of all that the metrics cover, or narrow those with --metrics-label."
        )


def _rates(observed: Observed, shares: Mapping[Phase, Shares]) -> Iterator[float]:
    """Estimates of the request rate, the surest first: from counted requests, then by Little's law."""
    decoding_first = sorted(observed.pools.items(), key=lambda item: not ROLES[item[0]].decodes)
    yield from (load.requests_per_s / shares[phase].instances for phase, load in decoding_first if load.requests_per_s)
    if not (observed.tpot_ms and observed.output_len):
        return
    answer_s = observed.output_len * observed.tpot_ms / 1e3
    for phase, load in decoding_first:
        if ROLES[phase].decodes and load.running:
            yield load.running / shares[phase].ranks / answer_s
    if observed.whole_running:
        yield observed.whole_running / (answer_s + (observed.ttft_ms or 0) / 1e3)


def _shares(load: PoolLoad, phase: Phase, pools: Sequence[RunningPool]) -> Shares:
    instances = sum(pool.instances for pool in pools if pool.settings.phase == phase)
    server_share = min(1.0, (load.servers or load.targets) / instances)
    rank_share = min(1.0, load.ranks / _ranks(phase, pools)) if load.ranks else server_share
    counts_whole_instances = pools[0].engine != "vllm"  # vLLM counts requests by rank
    return Shares(server_share if counts_whole_instances else rank_share, rank_share)


def _ranks(phase: Phase, pools: Sequence[RunningPool]) -> int:
    def instance_ranks(pool: RunningPool) -> int:
        settings = pool.settings
        return max(
            1, settings.gpus // settings.pp // settings.attention_tp // (settings.cp if phase == PREFILL.phase else 1)
        )

    return sum(pool.instances * instance_ranks(pool) for pool in pools if pool.settings.phase == phase)


def seen_in_results(paths: Sequence[Path]) -> list[Seen]:
    """The runs in these result files, by rising concurrency."""
    runs = [run for path in paths for run in read_bench_results(path)]
    if parts := [run for run in runs if run.tag and run.tag.scope != "fleet"]:
        raise InputError(f"{parts[0].source} is of single instances. Give it to `moeplan calibrate`, or to `tune`.")
    return [_seen(run.while_filled()) for run in sorted(runs, key=lambda run: run.concurrency)]


def _seen(run: BenchResult) -> Seen:
    hit = run.tag.hit if run.tag and run.cache_hit is None else recorded_hit(run)
    rate = run.output_tok_s / run.output_len
    return Seen(run.input_len, run.output_len, hit, run.accept_length, rate, run.tpot_ms, run.ttft_ms, run=run)
