"""inference-perf's stage_N_lifecycle_metrics.json. Its times are seconds."""

from typing import Any

from pydantic import AliasChoices, Field, NonNegativeFloat, NonNegativeInt

from costmodel.errors import InputError
from moeplan.files.results.records import Mean, Record


class _Load(Record):
    requested_rate: NonNegativeFloat | None = None
    concurrency: NonNegativeFloat | None = None  # of a closed loop, whose rate only says "at once"


class _Latency(Record):
    request_latency: Mean
    time_to_first_token: Mean | None = None  # only of a streamed run
    time_per_output_token: Mean | None = None


class _Throughput(Record):
    output_tokens_per_sec: NonNegativeFloat


class _Successes(Record):
    latency: _Latency
    throughput: _Throughput
    prompt_len: Mean = Field(validation_alias=AliasChoices("prompt_len", "prompt_tokens"))
    output_len: Mean


class _Count(Record):
    count: NonNegativeInt


class Stage(Record):
    load_summary: _Load
    successes: dict[str, Any]
    failures: _Count | None = None

    def as_run(self, place: str) -> dict[str, Any]:
        load = self.load_summary
        if load.requested_rate is None and load.concurrency is None:
            raise InputError(
                f"{place} sums up all stages, whatever their loads, or is the server's own report. "
                "Give the files stage_N_lifecycle_metrics.json."
            )
        if not (completed := _Count.parse(self.successes, place).count):
            return {"duration": 1, "completed": 0, "total_input_tokens": 0, "total_output_tokens": 0}
        served = _Successes.parse(self.successes, place)
        output_tokens, tok_s = completed * served.output_len.mean, served.throughput.output_tokens_per_sec
        return {
            "duration": output_tokens / tok_s if output_tokens and tok_s else 1,
            "completed": completed if tok_s else 0,
            "failed": self.failures.count if self.failures else 0,
            "total_input_tokens": completed * served.prompt_len.mean,
            "total_output_tokens": output_tokens,
            "request_rate": None if load.concurrency else load.requested_rate,
            "mean_e2el_ms": _ms(served.latency.request_latency),
            "mean_ttft_ms": _ms(served.latency.time_to_first_token),
            "mean_tpot_ms": _ms(served.latency.time_per_output_token),
        }


def _ms(seconds: Mean | None) -> float | None:
    return None if seconds is None else seconds.mean * 1e3
