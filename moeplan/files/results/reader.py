"""Reads the result files of serving benchmarks: vLLM's, SGLang's, AIPerf's, guidellm's and inference-perf's."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from costmodel.errors import InputError, warn
from moeplan.files.keys import fold_keys
from moeplan.files.results import aiperf_table, clients
from moeplan.files.results.records import Record
from moeplan.files.results.settings import Recorded, recorded
from moeplan.files.results.tags import Tag
from moeplan.files.syntax import json_objects
from moeplan.files.text import read_text

EngineFrom = Literal["metadata", "backend", "client"]

_ENGINES = {"sglang": "sglang", "vllm": "vllm", "trt": "trtllm", "tensorrt": "trtllm"}  # by a part of their names
# Keys that only one benchmark writes, though not every release of it writes them all.
_DISTINCTIVE_KEYS = {
    "sglang": {"total_throughput", "total_output_tokens_retokenized", "mean_e2e_latency_ms"},
    "vllm": {"total_token_throughput", "mean_e2el_ms", "tokenizer_id"},
}


@dataclass(frozen=True)
class BenchResult:
    """One run against a whole endpoint. Lengths and times are means over its completed requests."""

    source: str  # file and line
    engine: str | None
    engine_from: EngineFrom  # any client can drive any engine, so "client" is a guess
    input_len: float
    output_len: float
    concurrency: float  # requests in flight, averaged over the run; less than the cap that was asked for
    output_tok_s: float
    tpot_ms: float | None  # None where every output was one token
    ttft_ms: float | None
    accept_length: float | None  # tokens per step; None without MTP
    completed: int
    offered_rate: float | None  # requests per second; None if the clients started together
    tag: Tag | None = None  # set by an exported benchmark
    cache_hit: float | None = None  # as measured
    recorded: Recorded = Recorded()  # noqa: RUF009
    failed: int = 0  # requests, as far as the client says

    @property
    def paced(self) -> bool:
        return self.offered_rate is not None

    def while_filled(self) -> Self:
        """The run without a paced run's drain, which takes one request's time, and in which nothing is sent."""
        sending = max(1 - self.concurrency / self.completed, 0.5) if self.paced else 1
        return replace(self, concurrency=self.concurrency / sending, output_tok_s=self.output_tok_s / sending)

    def as_requests_met_it(self) -> Self:
        """A paced run at the load that its mean request ran under, which is the one that its TPOT belongs to.

        The load rises for one request's time, and falls for another. Over n such times of sending, requests meet
        1 - 1 / 3n of the full load. That load is at most the offered one, however quickly the run drained.
        """
        if not self.offered_rate:
            return self
        filled = self.while_filled()
        share = min(1.0, self.offered_rate * self.output_len / filled.output_tok_s)
        share *= 1 - min(1.0, share * filled.concurrency / self.completed) / 3
        return replace(filled, concurrency=filled.concurrency * share, output_tok_s=filled.output_tok_s * share)


class _Hits(Record):
    """SGLang's `cache_report`, or a line that the exported benchmark adds from the engine's metrics."""

    total_prompt_tokens: NonNegativeFloat
    total_cached_tokens: NonNegativeFloat

    @property
    def share(self) -> float | None:
        """The share of prompt tokens that were cached. It stays below 1, since a prompt's last token is computed."""
        return min(self.total_cached_tokens / self.total_prompt_tokens, 0.9999) if self.total_prompt_tokens else None


class _Run(Record):
    """A run, as vLLM's and SGLang's benchmarks write it."""

    duration: PositiveFloat
    completed: NonNegativeInt
    total_input_tokens: NonNegativeFloat
    total_output_tokens: NonNegativeFloat
    failed: NonNegativeInt = 0
    request_rate: Any = None  # "inf", in one spelling or another, if unpaced
    backend: str = ""
    engine: str = ""  # from --metadata, as the exported benchmark sets it
    client: str | None = None  # the engine whose own benchmark wrote it
    mean_tpot_ms: NonNegativeFloat | None = None
    mean_ttft_ms: NonNegativeFloat | None = None
    # vLLM's
    mean_e2el_ms: NonNegativeFloat | None = None
    spec_decode_acceptance_length: float | None = Field(None, ge=1)
    # SGLang's
    concurrency: NonNegativeFloat | None = None
    mean_e2e_latency_ms: NonNegativeFloat | None = None
    accept_length: NonNegativeFloat | None = None


def read_bench_results(path: Path) -> list[BenchResult]:
    """Every run in the file that completed a request."""
    results = []
    by_tag = defaultdict(list)
    counted_hits = {}
    for place, raw in _runs(path):
        text = str(raw.get("tag") or raw.get("label"))
        tag = Tag.parse(text)
        if tag and tag.scope == "warm-up":
            continue
        if tag and "total_cached_tokens" in raw:
            counted_hits[text] = _Hits.parse(raw, place).share
        elif result := _result(raw, place):
            if tag:
                # No hits at all is what the client reports of a router that does not pass them on.
                by_tag[text].append(replace(result, tag=tag, cache_hit=result.cache_hit or None))
            else:
                results.append(result)
    for text, parts in by_tag.items():
        if parts[0].tag and len(parts) == parts[0].tag.clients:
            whole = _together(parts)
            results.append(replace(whole, cache_hit=counted_hits.get(text, whole.cache_hit)))
        else:
            warn(f"{parts[0].source}: dropped a run that lacks some of its clients' results, or has some twice.")
    if not results:
        raise InputError(f"{path} has no run that completed a request. Run the benchmark again.")
    return results


def _result(raw: dict[str, Any], place: str) -> BenchResult | None:
    run = _Run.parse(raw, place)
    if not (run.completed and run.total_input_tokens and run.total_output_tokens):
        warn(f"{place}: dropped a run that completed no request.")
        return None
    if run.failed:
        warn(f"{place}: {run.failed:,} requests failed and are not counted.")
    stated = _engine_in(run.engine) or run.engine.strip()
    backend = _engine_in(run.backend)
    engine_from: EngineFrom = "client"
    if stated:
        engine_from = "metadata"
    elif backend:
        engine_from = "backend"
    report = raw.get("cache_report")
    return BenchResult(
        source=place,
        engine=stated or backend or run.client,
        engine_from=engine_from,
        input_len=run.total_input_tokens / run.completed,
        output_len=run.total_output_tokens / run.completed,
        concurrency=run.concurrency or run.completed / run.duration * _latency_s(run, place),  # Little's law
        output_tok_s=run.total_output_tokens / run.duration,
        tpot_ms=run.mean_tpot_ms or None,
        ttft_ms=run.mean_ttft_ms or None,
        accept_length=run.accept_length or run.spec_decode_acceptance_length,
        completed=run.completed,
        offered_rate=_rate(run.request_rate),
        cache_hit=_Hits.parse(report, place).share if isinstance(report, dict) else None,
        recorded=recorded(raw, place),
        failed=run.failed,
    )


def _together(parts: Sequence[BenchResult]) -> BenchResult:
    """The run that several clients made side by side."""
    completed = sum(part.completed for part in parts)

    def mean(name: str) -> Any:
        if any(getattr(part, name) is None for part in parts):
            return None
        return sum(getattr(part, name) * part.completed for part in parts) / completed

    averaged = ("input_len", "output_len", "tpot_ms", "ttft_ms", "accept_length", "cache_hit")
    return replace(
        parts[0],
        completed=completed,
        failed=sum(part.failed for part in parts),
        offered_rate=sum(part.offered_rate or 0 for part in parts) or None,
        concurrency=sum(part.concurrency for part in parts),
        output_tok_s=sum(part.output_tok_s for part in parts),
        **{name: mean(name) for name in averaged},
    )


def holds_results(content: str) -> bool:
    """Whether a file's text is a benchmark's, rather than a table of points or fleets."""
    return content.lstrip().startswith(("{", "[")) or aiperf_table.is_table(content)


def _runs(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each run with its place. Those of other clients are put in vLLM's keys."""
    content = read_text(path)
    if aiperf_table.is_table(content):
        warn(f"{path} does not say whether requests were paced, so they are taken not to be. AIPerf's JSON says.")
        yield from clients.runs_of(aiperf_table.read_metrics(content, path), str(path))
        return
    for where, raw in json_objects(content, path):
        place = str(where)
        fields = fold_keys(raw, place, _Run.model_fields)
        if runs := list(clients.runs_of(raw, place)):
            yield from runs
        elif fields.keys() & {"duration", "completed", "total_output_tokens", "total_cached_tokens"}:
            writers = [engine for engine, keys in _DISTINCTIVE_KEYS.items() if keys & fields.keys()]
            yield place, fields | {"client": writers[0] if len(writers) == 1 else None}
        else:
            raise InputError(
                f"{place} is not the summary of a benchmark. Give the file of vLLM's --save-result or SGLang's "
                "--output-file, AIPerf's profile_export_aiperf.json, guidellm's benchmarks.json, or "
                "inference-perf's stage_N_lifecycle_metrics.json."
            )


def _engine_in(name: str) -> str | None:
    return next((engine for part, engine in _ENGINES.items() if part in name.lower()), None)


def _rate(value: object) -> float | None:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", str(value).strip())
    return float(match[0]) if match else None


def _latency_s(run: _Run, place: str) -> float:
    if recorded_ms := run.mean_e2el_ms or run.mean_e2e_latency_ms:
        return recorded_ms / 1e3
    if run.mean_ttft_ms is None or run.mean_tpot_ms is None:
        raise InputError(
            f"{place}: mean_ttft_ms or mean_tpot_ms is missing. Run again with --percentile-metrics ttft,tpot,e2el."
        )
    return (run.mean_ttft_ms + run.mean_tpot_ms * (run.total_output_tokens / run.completed - 1)) / 1e3
