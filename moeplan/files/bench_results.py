"""Reads the result files of vLLM's and SGLang's serving benchmarks."""

import math
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from costmodel.errors import InputError, InputWarning
from moeplan.files.records import Record, read_records

# Either benchmark can drive another engine, which its `backend` then names.
_BACKENDS = {"sglang": "sglang", "vllm": "vllm", "trt": "trtllm", "tensorrt": "trtllm"}


@dataclass(frozen=True)
class BenchResult:
    """One run against a whole endpoint. Lengths and times are means over its completed requests."""

    source: str  # file and line
    engine: str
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


class _Run(Record):
    duration: PositiveFloat
    completed: NonNegativeInt
    total_input_tokens: NonNegativeInt
    total_output_tokens: NonNegativeInt
    failed: NonNegativeInt = 0
    request_rate: Any = None  # "inf", in one spelling or another, if unpaced
    backend: str = ""
    engine: str = ""  # from --metadata, as the exported benchmark sets it
    mean_tpot_ms: NonNegativeFloat | None = None
    mean_ttft_ms: NonNegativeFloat | None = None
    # vLLM's
    total_token_throughput: NonNegativeFloat | None = None
    mean_e2el_ms: NonNegativeFloat | None = None
    spec_decode_acceptance_length: float | None = Field(None, ge=1)
    # SGLang's
    total_throughput: NonNegativeFloat | None = None
    concurrency: NonNegativeFloat | None = None
    mean_e2e_latency_ms: NonNegativeFloat | None = None
    accept_length: NonNegativeFloat | None = None


def read_bench_results(path: Path) -> list[BenchResult]:
    """Every run in the file that completed a request."""
    results = []
    for place, run in read_records(_Run, path):
        if not (run.completed and run.total_input_tokens and run.total_output_tokens):
            warnings.warn(f"{place}: dropped a run that completed no request.", InputWarning, stacklevel=2)
            continue
        if run.failed:
            warnings.warn(f"{place}: {run.failed:,} requests failed and are not counted.", InputWarning, stacklevel=2)
        results.append(
            BenchResult(
                source=place,
                engine=_engine(run, place),
                input_len=run.total_input_tokens / run.completed,
                output_len=run.total_output_tokens / run.completed,
                concurrency=run.concurrency or run.completed / run.duration * _latency_s(run, place),  # Little's law
                output_tok_s=run.total_output_tokens / run.duration,
                tpot_ms=run.mean_tpot_ms or None,
                ttft_ms=run.mean_ttft_ms or None,
                accept_length=run.accept_length or run.spec_decode_acceptance_length,
                completed=run.completed,
                paced=isinstance(run.request_rate, int | float) and math.isfinite(run.request_rate),
            )
        )
    if not results:
        raise InputError(f"{path} has no run that completed a request. Run the benchmark again.")
    return results


def _engine(run: _Run, place: str) -> str:
    if (run.total_token_throughput is None) == (run.total_throughput is None):
        raise InputError(
            f"{place}: expected either total_token_throughput (vLLM) or total_throughput (SGLang). "
            "Give the file as the benchmark wrote it."
        )
    named = (
        engine for prefix, engine in _BACKENDS.items() if (run.engine or run.backend).strip().lower().startswith(prefix)
    )
    return next(named, "vllm" if run.total_throughput is None else "sglang")


def _latency_s(run: _Run, place: str) -> float:
    if recorded_ms := run.mean_e2el_ms or run.mean_e2e_latency_ms:
        return recorded_ms / 1e3
    if run.mean_ttft_ms is None or run.mean_tpot_ms is None:
        raise InputError(
            f"{place}: mean_ttft_ms or mean_tpot_ms is missing. Run again with --percentile-metrics ttft,tpot,e2el."
        )
    return (run.mean_ttft_ms + run.mean_tpot_ms * (run.total_output_tokens / run.completed - 1)) / 1e3
