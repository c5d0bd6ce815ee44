"""Where AIPerf, guidellm and inference-perf keep the figures that vLLM's and SGLang's benchmarks write by name."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import NonNegativeFloat

from costmodel.errors import InputError, InputWarning
from moeplan.files.keys import fold
from moeplan.files.results.records import Record
from moeplan.files.times import unit_s

# A path is keys with dots between them. Of several, the first that a file has counts.
AIPERF = {
    "completed": "request_count.avg",
    "failed": "error_request_count.avg",
    "input_len": "input_sequence_length.avg",
    "output_len": "output_sequence_length.avg",
    "output_tok_s": "output_token_throughput.avg",
    "request_rate": "input_config.loadgen.request_rate input_config.phases.-1.rate",  # a warm-up comes first
    "accept_length": "spec_decode_token_weighted_acceptance_length.avg",
    "ttft": "time_to_first_token.avg",
    "tpot": "inter_token_latency.avg",
    "e2el": "request_latency.avg",
}
_GUIDELLM = {
    "completed": "metrics.request_totals.successful",
    "failed": "metrics.request_totals.errored",
    "input_len": "metrics.prompt_token_count.successful.mean",
    "output_len": "metrics.output_token_count.successful.mean",
    "output_tok_s": "metrics.output_tokens_per_second.successful.mean",
    "concurrency": "metrics.request_concurrency.successful.mean",
    "request_rate": "config.strategy.rate args.strategy.rate",
    "ttft": "metrics.time_to_first_token_ms.successful.mean",
    "tpot": "metrics.inter_token_latency_ms.successful.mean",  # its time_per_output_token_ms includes the first token
}
_INFERENCE_PERF = {
    "completed": "successes.count",
    "failed": "failures.count",
    "input_len": "successes.prompt_len.mean successes.prompt_tokens.mean",
    "output_len": "successes.output_len.mean",
    "output_tok_s": "successes.throughput.output_tokens_per_sec",
    "request_rate": "load_summary.requested_rate",
    "ttft": "successes.latency.time_to_first_token.mean",
    "tpot": "successes.latency.time_per_output_token.mean",
    "e2el": "successes.latency.request_latency.mean",
}


class _Means(Record):
    completed: NonNegativeFloat
    input_len: NonNegativeFloat
    output_len: NonNegativeFloat
    output_tok_s: NonNegativeFloat
    ttft: NonNegativeFloat | None = None  # only a streamed run has the times of tokens
    tpot: NonNegativeFloat | None = None
    e2el: NonNegativeFloat | None = None


def runs_of(document: dict[str, Any], place: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each run with its place, under vLLM's keys. Yields nothing if none of these clients wrote the document."""
    if isinstance(benchmarks := _value_at(document, "benchmarks"), list):
        for number, benchmark in enumerate(benchmarks, 1):
            yield _run(benchmark, _GUIDELLM, "ms", f"{place}, benchmark {number}")
    elif (load := _value_at(document, "load_summary")) is not None:
        if _value_at(load, "requested_rate") is None:
            raise InputError(f"{place} is not of one stage of inference-perf. Give stage_N_lifecycle_metrics.json.")
        is_closed_loop = bool(_value_at(load, "concurrency"))  # its rate then only says "at once"
        yield _run(document, _INFERENCE_PERF | ({"request_rate": ""} if is_closed_loop else {}), "s", place)
    elif _value_at(document, "request_count.avg request_latency.avg error_request_count.avg") is not None:
        if _value_at(document, "was_cancelled") or _value_at(document, "is_complete") is False:
            message = f"{place}: the run was cut short, so its figures may not be those of a filled server."
            warnings.warn(message, InputWarning, stacklevel=2)
        yield _run(document, AIPERF, "", place)


def _run(document: Any, paths: Mapping[str, str], time_unit: str, place: str) -> tuple[str, dict[str, Any]]:
    """One run under vLLM's keys. Without a `time_unit`, the document gives a unit next to each time."""
    found = {name: _value_at(document, path) for name, path in paths.items()}
    if found["completed"] == 0 or found["output_tok_s"] == 0:
        return place, {"duration": 1, "completed": 0, "total_input_tokens": 0, "total_output_tokens": 0}
    for name in ("completed", "input_len", "output_len", "output_tok_s"):
        if found[name] is None:
            raise InputError(f"{place}: {paths[name].split()[0]} is missing. Give the client's whole result.")
    means = _Means.parse(found, place)
    for name, time in means.model_dump(include={"ttft", "tpot", "e2el"}, exclude_none=True).items():
        unit = time_unit or str(_value_at(document, paths[name].replace(".avg", ".unit")))
        seconds = unit_s(unit)
        if not seconds:
            raise InputError(f"{place}: a latency has the unit {unit!r:.40}. Write ns, us, ms or sec.")
        found[f"mean_{name}_ms"] = time * (seconds * 1e3)
    output_tokens = means.completed * means.output_len
    return place, found | {
        "duration": output_tokens / means.output_tok_s if output_tokens and means.output_tok_s else 1,
        "total_input_tokens": means.completed * means.input_len,
        "total_output_tokens": output_tokens,
    }


def _value_at(document: Any, paths: str) -> Any:
    for path in paths.split():
        value = document
        for key in path.split("."):
            if isinstance(value, dict):
                value = next((item for name, item in value.items() if fold(name) == fold(key)), None)
            else:
                value = value[-1] if isinstance(value, list) and value and key == "-1" else None
        if value is not None:
            return value
    return None
