"""guidellm's benchmarks.json, which has a run for each step of its profile."""

from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from moeplan.files.results.records import Mean, Record


class _Metric(Record):
    successful: Mean


class _Totals(Record):
    successful: NonNegativeInt
    errored: NonNegativeInt = 0


class _Metrics(Record):
    request_totals: _Totals
    prompt_token_count: _Metric
    output_token_count: _Metric
    output_tokens_per_second: _Metric
    request_concurrency: _Metric
    time_to_first_token_ms: _Metric
    inter_token_latency_ms: _Metric  # the others' TPOT; its own time_per_output_token_ms includes the first token


class _Strategy(Record):
    rate: NonNegativeFloat | None = None


class _Config(Record):
    strategy: _Strategy = Field(default_factory=_Strategy)


class _Benchmark(Record):
    metrics: _Metrics
    config: _Config | None = None
    args: _Config | None = None  # its name up to 0.3

    def as_run(self) -> dict[str, Any]:
        metrics, config = self.metrics, self.config or self.args
        completed = metrics.request_totals.successful
        output_tokens = completed * metrics.output_token_count.successful.mean
        tok_s = metrics.output_tokens_per_second.successful.mean
        return {
            "duration": output_tokens / tok_s if output_tokens and tok_s else 1,
            "completed": completed if tok_s else 0,
            "failed": metrics.request_totals.errored,
            "total_input_tokens": completed * metrics.prompt_token_count.successful.mean,
            "total_output_tokens": output_tokens,
            "concurrency": metrics.request_concurrency.successful.mean,
            "request_rate": config.strategy.rate if config else None,
            "mean_ttft_ms": metrics.time_to_first_token_ms.successful.mean,
            "mean_tpot_ms": metrics.inter_token_latency_ms.successful.mean,
        }


class Report(Record):
    benchmarks: list[_Benchmark]
