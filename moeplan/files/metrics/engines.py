"""What each engine calls its metrics, and how our figures follow from them.

A term is a metric's name without the engine's prefix. `name label!=value` leaves a part of the metric out.
"""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

Figure = Literal["input_len", "output_len", "cache_hit", "accept_length", "ttft_s", "tpot_s", "preempted", "imbalance"]


class Ratio(NamedTuple):
    """A ratio of two sums of counters, each written `term + term`. An absent term is 0."""

    numerator: str
    denominator: str


def _mean(histogram: str) -> Ratio:
    return Ratio(f"{histogram}_sum", f"{histogram}_count")


@dataclass(frozen=True, eq=False)
class Dialect:
    engine: str | None  # None for a frontend, which sees the requests of every pool
    prefix: str
    requests: str
    ratios: dict[Figure, list[Ratio]]  # the first ratio that is above 0 is used
    running: str
    queued: str = ""
    cache_used: str = ""
    accept_length: str = ""  # a gauge, used where no counter gives it
    old_names: dict[str, str] = field(default_factory=dict)  # a page may have both names
    rank_label: str = "dp_rank"
    model_label: str = "model_name"
    load_of_one_rank: bool = False  # running and queued requests are those of rank 0 alone
    decode_ttft_is_whole: bool = False  # otherwise a request reaches decode only when prefill has answered

    @cached_property
    def counters(self) -> frozenset[str]:
        return _names(self.requests, *(side for ratios in self.ratios.values() for ratio in ratios for side in ratio))

    @cached_property
    def gauges(self) -> frozenset[str]:
        return _names(self.running, self.queued, self.cache_used, self.accept_length)


def _names(*sums: str) -> frozenset[str]:
    return frozenset(term.split()[0] for terms in sums if terms for term in terms.split(" + "))


SGLANG = Dialect(
    engine="sglang",
    prefix="sglang_",
    requests="num_requests_total",
    ratios={
        "input_len": [Ratio("prompt_tokens_total", "num_requests_total"), _mean("prompt_tokens_histogram")],
        "output_len": [Ratio("generation_tokens_total", "num_requests_total"), _mean("generation_tokens_histogram")],
        "cache_hit": [
            Ratio("cached_tokens_total", "prompt_tokens_total"),
            Ratio("prefill_effective_tokens_total mode!=input", "prefill_effective_tokens_total"),
        ],
        "accept_length": [Ratio("generation_tokens_total", "spec_verify_calls_total")],
        "ttft_s": [_mean("time_to_first_token_seconds")],
        "tpot_s": [_mean("inter_token_latency_seconds"), _mean("request_time_per_output_token_seconds")],
        "preempted": [Ratio("num_retracted_requests_total", "num_requests_total")],
        "imbalance": [Ratio("eplb_balancedness_count forward_mode!=idle", "eplb_balancedness_sum forward_mode!=idle")],
    },
    running="num_running_reqs",
    queued="num_queue_reqs + num_prefill_bootstrap_queue_reqs + num_prefill_inflight_queue_reqs"
    " + num_decode_prealloc_queue_reqs + num_decode_transfer_queue_reqs + num_decode_host_receive_queue_reqs",
    cache_used="token_usage",
    accept_length="spec_accept_length",
    decode_ttft_is_whole=True,
)

_ACCEPTED = "spec_decode_num_accepted_tokens_total"
_DRAFTS = "spec_decode_num_drafts_total"
VLLM = Dialect(
    engine="vllm",
    prefix="vllm_",
    requests="request_success_total",
    ratios={
        "input_len": [_mean("request_prompt_tokens"), Ratio("prompt_tokens_total", "request_success_total")],
        "output_len": [_mean("request_generation_tokens"), Ratio("generation_tokens_total", "request_success_total")],
        "cache_hit": [
            Ratio("prompt_tokens_cached_total", "prompt_tokens_total"),
            Ratio("prefix_cache_hits_total + external_prefix_cache_hits_total", "prefix_cache_queries_total"),
            Ratio("prompt_tokens_cached_by_source_total", "prompt_tokens_total"),
        ],
        "accept_length": [Ratio(f"{_DRAFTS} + {_ACCEPTED}", _DRAFTS)],
        "ttft_s": [_mean("time_to_first_token_seconds")],
        "tpot_s": [
            # vLLM times each step, which gives one token and the accepted drafts. The second is the older name.
            Ratio("inter_token_latency_seconds_sum", f"inter_token_latency_seconds_count + {_ACCEPTED}"),
            Ratio("time_per_output_token_seconds_sum", f"time_per_output_token_seconds_count + {_ACCEPTED}"),
            _mean("request_time_per_output_token_seconds"),
        ],
        "preempted": [Ratio("num_preemptions_total", "request_success_total")],
    },
    running="num_requests_running",
    queued="num_requests_waiting",
    cache_used="kv_cache_usage_perc",
    old_names={"gpu_cache_usage_perc": "kv_cache_usage_perc"},
    rank_label="engine",
)

TRTLLM = Dialect(
    engine="trtllm",
    prefix="trtllm_",
    requests="request_success_total",
    ratios={
        "input_len": [Ratio("prompt_tokens_total", "request_success_total")],
        "output_len": [Ratio("generation_tokens_total", "request_success_total")],
        "cache_hit": [
            Ratio("prompt_cached_tokens_total", "prompt_tokens_total"),
            Ratio("kv_cache_reused_blocks_total", "kv_cache_reused_blocks_total + kv_cache_missed_blocks_total"),
        ],
        "ttft_s": [_mean("time_to_first_token_seconds")],
        "tpot_s": [_mean("time_per_output_token_seconds")],
    },
    running="num_requests_running",
    queued="num_requests_waiting",
    cache_used="kv_cache_utilization",
    accept_length="spec_decode_acceptance_length",
    load_of_one_rank=True,
)

FRONTEND = Dialect(
    engine=None,
    prefix="dynamo_frontend_",
    requests="requests_total status!=error",
    ratios={
        "input_len": [_mean("input_sequence_tokens")],
        "output_len": [_mean("output_sequence_tokens")],
        "cache_hit": [Ratio("cached_tokens_sum", "input_sequence_tokens_sum")],
        "ttft_s": [_mean("time_to_first_token_seconds")],
        "tpot_s": [_mean("inter_token_latency_seconds")],
    },
    running="active_requests",
    old_names={"inflight_requests": "active_requests"},
    model_label="model",
)
_RENAMED_FRONTEND = r"(\w+_)input_sequence_tokens_count\b"

HOW_TO_ENABLE = (
    "SGLang needs --enable-metrics. TensorRT-LLM needs `return_perf_metrics: true` and "
    "`enable_iter_perf_stats: true`, and serves /prometheus/metrics. A router's own page has none."
)


def dialects_in(names: str) -> dict[str, Dialect]:
    """The dialect of each prefix, for a text whose lines start with metrics' names. Dynamo's prefix is a setting."""
    renamed = dict.fromkeys(re.findall(f"(?m)^{_RENAMED_FRONTEND}", names), FRONTEND)
    return renamed | {dialect.prefix: dialect for dialect in (SGLANG, VLLM, TRTLLM, FRONTEND)}


def known_metric(full_name: str, dialects: dict[str, Dialect]) -> tuple[Dialect, str] | None:
    """The engine and the short name of a metric that we use. Collectors may rewrite colons, and drop `_total`."""
    full_name = full_name.replace(":", "_")
    for prefix, dialect in dialects.items():
        if full_name.startswith(prefix):
            short = full_name.removeprefix(prefix)
            for name in (dialect.old_names.get(short, short), f"{short}_total"):
                if name in dialect.counters or name in dialect.gauges:
                    return dialect, name
    return None
