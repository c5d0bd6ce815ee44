"""Reads the result files of serving benchmarks: vLLM's, SGLang's and AIPerf's."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from costmodel.errors import InputError, InputWarning
from costmodel.specs import Spec
from moeplan.files.cells import as_numbers
from moeplan.files.rows import read_rows
from moeplan.files.text import fold, fold_keys, read_json_lines, read_text, split_lines
from moeplan.files.timestamps import unit_s

_ENGINES = {"sglang": "sglang", "vllm": "vllm", "trt": "trtllm", "tensorrt": "trtllm"}  # by a part of their names
_AIPERF_TABLE = re.compile(r"^\W*metric\W+avg\b", re.IGNORECASE | re.MULTILINE)
# Keys that only one benchmark writes, though not every release of it writes them all.
_OWN_KEYS = {
    "sglang": {"total_throughput", "total_output_tokens_retokenized", "mean_e2e_latency_ms"},
    "vllm": {"total_token_throughput", "mean_e2el_ms", "tokenizer_id"},
}


@dataclass(frozen=True)
class BenchResult:
    """One run against a whole endpoint. Lengths and times are means over its completed requests."""

    source: str  # file and line
    engine: str | None
    engine_from: Literal["metadata", "backend", "client"]  # any client can drive any engine, so the last is a guess
    input_len: float
    output_len: float
    concurrency: float  # requests in flight, averaged over the run; less than the cap that was asked for
    output_tok_s: float
    tpot_ms: float | None  # None where every output was one token
    ttft_ms: float | None
    accept_length: float | None  # tokens per step; None without MTP
    completed: int
    paced: bool  # requests were sent at a rate, so the clients did not start together

    def while_filled(self) -> Self:
        """Without a paced run's drain, which takes one request's time, and in which nothing is sent."""
        sending = max(1 - self.concurrency / self.completed, 0.5) if self.paced else 1
        return replace(self, concurrency=self.concurrency / sending, output_tok_s=self.output_tok_s / sending)


class _Record(Spec):
    """An object that another program wrote, with the keys that moeplan needs."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, raw: object) -> dict[str, Any]:
        fields = fold_keys(raw, "a metric", cls.model_fields)
        return {key: value for key, value in fields.items() if value not in (None, "")}


class _Run(_Record):
    """As vLLM and SGLang write it."""

    duration: PositiveFloat
    completed: NonNegativeInt
    total_input_tokens: NonNegativeFloat
    total_output_tokens: NonNegativeFloat
    failed: NonNegativeInt = 0
    request_rate: Any = None  # "inf", in one spelling or another, if unpaced
    backend: str = ""
    engine: str = ""  # from --metadata, as the exported benchmark sets it
    mean_tpot_ms: NonNegativeFloat | None = None
    mean_ttft_ms: NonNegativeFloat | None = None
    # vLLM's
    mean_e2el_ms: NonNegativeFloat | None = None
    spec_decode_acceptance_length: float | None = Field(None, ge=1)
    # SGLang's
    concurrency: NonNegativeFloat | None = None
    mean_e2e_latency_ms: NonNegativeFloat | None = None
    accept_length: NonNegativeFloat | None = None


class _Metric(_Record):
    avg: NonNegativeFloat
    unit: str = ""


class _AiperfRun(_Record):
    """As AIPerf writes it, and GenAI-Perf before it. Only a streamed run has the times of tokens."""

    request_count: _Metric
    input_sequence_length: _Metric
    output_sequence_length: _Metric
    output_token_throughput: _Metric
    request_latency: _Metric
    time_to_first_token: _Metric | None = None
    inter_token_latency: _Metric | None = None  # a request's mean, which the others call TPOT
    error_request_count: _Metric | None = None
    spec_decode_token_weighted_acceptance_length: _Metric | None = None
    input_config: dict[str, Any] = Field(default_factory=dict)
    was_cancelled: bool = False
    is_complete: bool = True

    def as_run(self, place: str) -> _Run:
        def ms(metric: _Metric | None) -> float | None:
            if metric is None:
                return None
            if not (seconds := unit_s(metric.unit)):
                raise InputError(f"{place}: a latency has the unit {metric.unit!r:.40}. Write ns, us, ms or sec.")
            return metric.avg * (seconds * 1e3)

        if self.was_cancelled or not self.is_complete:
            _warn(f"{place}: the run was cut short, so its figures may not be those of a filled server.")
        requests, accepted = self.request_count.avg, self.spec_decode_token_weighted_acceptance_length
        output_tokens, tok_s = requests * self.output_sequence_length.avg, self.output_token_throughput.avg
        fields = {
            "duration": output_tokens / tok_s if output_tokens and tok_s else 1,
            "completed": round(requests) if tok_s else 0,
            "total_input_tokens": requests * self.input_sequence_length.avg,
            "total_output_tokens": output_tokens,
            "failed": self.error_request_count and round(self.error_request_count.avg),
            "request_rate": self._rate(),
            "mean_tpot_ms": ms(self.inter_token_latency),
            "mean_ttft_ms": ms(self.time_to_first_token),
            "mean_e2el_ms": ms(self.request_latency),
            "accept_length": accepted and accepted.avg,
        }
        return _Run.parse(fields, place)

    def _rate(self) -> Any:
        match self.input_config:
            case {"loadgen": {"request_rate": rate}} | {"phases": [*_, {"rate": rate}]}:  # a warm-up comes first
                return rate
        return None


def read_bench_results(path: Path) -> list[BenchResult]:
    """Every run in the file that completed a request."""
    results = []
    for place, raw in _objects(path):
        run, client = _run_and_client(fold_keys(raw, place, [*_Run.model_fields, *_AiperfRun.model_fields]), place)
        if not (run.completed and run.total_input_tokens and run.total_output_tokens):
            _warn(f"{place}: dropped a run that completed no request.")
            continue
        if run.failed:
            _warn(f"{place}: {run.failed:,} requests failed and are not counted.")
        stated, backend = _engine_in(run.engine) or run.engine.strip(), _engine_in(run.backend)
        results.append(
            BenchResult(
                source=place,
                engine=stated or backend or client,
                engine_from="metadata" if stated else "backend" if backend else "client",
                input_len=run.total_input_tokens / run.completed,
                output_len=run.total_output_tokens / run.completed,
                concurrency=run.concurrency or run.completed / run.duration * _latency_s(run, place),  # Little's law
                output_tok_s=run.total_output_tokens / run.duration,
                tpot_ms=run.mean_tpot_ms or None,
                ttft_ms=run.mean_ttft_ms or None,
                accept_length=run.accept_length or run.spec_decode_acceptance_length,
                completed=run.completed,
                paced=_is_rate(run.request_rate),
            )
        )
    if not results:
        raise InputError(f"{path} has no run that completed a request. Run the benchmark again.")
    return results


def holds_results(content: str) -> bool:
    """Whether a file's text is a benchmark's, rather than a table of points or fleets."""
    return content.lstrip().startswith(("{", "[")) or bool(_AIPERF_TABLE.search(content))


def _objects(path: Path) -> Iterable[tuple[str, dict[str, Any]]]:
    content = read_text(path)
    if not _AIPERF_TABLE.search(content):
        return read_json_lines(path, split_lines(content))
    _warn(f"{path} does not say whether requests were paced, so they are taken not to be. AIPerf's JSON says.")
    return [(str(path), _aiperf_metrics(split_lines(content), path))]


def _aiperf_metrics(lines: list[str], path: Path) -> dict[str, Any]:
    """As its JSON has them. Each section has a header, and a name ends in its unit: `Request Latency (ms)`."""
    delimiter, rows = read_rows(lines, path, {"metric", "avg", "value"})
    known, column, found = {fold(name): name for name in _AiperfRun.model_fields}, 1, {}
    for line, cells in rows:
        label, _, unit = cells[0].partition("(")
        if fold(label) == "metric":
            column = next((at for at, cell in enumerate(cells) if fold(cell) in ("avg", "value")), 1)
        elif (name := known.get(fold(label))) and column < len(cells):
            found[name] = line, cells[column], unit.rstrip(")")
    means = {name: [cell] for name, (_, cell, _) in found.items()}
    numbers = as_numbers(means, (), delimiter, lambda name, _: f"{path}, line {found[name][0]}: {name}")
    return {name: {"avg": float(numbers[name][0]), "unit": unit} for name, (_, _, unit) in found.items()}


def _run_and_client(fields: dict[str, Any], place: str) -> tuple[_Run, str | None]:
    """The run, and the engine whose own benchmark wrote it."""
    if any(isinstance(fields.get(name), dict) for name in ("request_count", "request_latency", "error_request_count")):
        return _AiperfRun.parse(fields, place).as_run(place), None
    if not fields.keys() & {"duration", "completed", "total_output_tokens"}:
        raise InputError(
            f"{place} is not the summary of a benchmark. Give the file of vLLM's --save-result or SGLang's "
            "--output-file, or AIPerf's profile_export_aiperf.json."
        )
    clients = [engine for engine, keys in _OWN_KEYS.items() if keys & fields.keys()]
    return _Run.parse(fields, place), clients[0] if len(clients) == 1 else None


def _engine_in(name: str) -> str | None:
    return next((engine for part, engine in _ENGINES.items() if part in name.lower()), None)


def _is_rate(value: object) -> bool:
    return bool(re.fullmatch(r"[\d.]+(e[+-]?\d+)?", str(value).strip()))


def _latency_s(run: _Run, place: str) -> float:
    if recorded_ms := run.mean_e2el_ms or run.mean_e2e_latency_ms:
        return recorded_ms / 1e3
    if run.mean_ttft_ms is None or run.mean_tpot_ms is None:
        raise InputError(
            f"{place}: mean_ttft_ms or mean_tpot_ms is missing. Run again with --percentile-metrics ttft,tpot,e2el."
        )
    return (run.mean_ttft_ms + run.mean_tpot_ms * (run.total_output_tokens / run.completed - 1)) / 1e3


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=3)
