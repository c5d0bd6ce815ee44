"""Pages of engines that have finished `n` equal requests."""

INPUT, OUTPUT, CACHED = 2000, 301, 1200  # tokens of a request
TTFT_S, TPOT_S = 0.4, 0.02
RUNNING, QUEUED = 12, 3
TRAFFIC = {"input_len": INPUT, "output_len": OUTPUT, "cache_hit": 0.6, "ttft_ms": 400, "tpot_ms": 20}


def traffic(observed):
    return observed.model_dump(include=set(TRAFFIC))


def lines(prefix, labels, **values):
    shown = ",".join(f'{name}="{value}"' for name, value in labels.items())
    return "".join(f"{prefix}{name}{{{shown}}} {float(value)}\n" for name, value in values.items())


def mean(name, count, value):
    return {f"{name}_count": count, f"{name}_sum": count * value}


def stamped(page, time_s):
    return "".join(f"{line} {round(time_s * 1000)}\n" for line in page.splitlines() if not line.startswith("#"))


def sglang(n, role="unified", model="m", dp=(0,), pp=(0,), tp=(0,), accept=None, head=True):
    """Every GPU writes its gauges, as with --enable-metrics-for-all-schedulers. Counters appear when first used."""
    labels = {"model_name": model, "engine_type": role}
    page = ""
    if head and n:
        for streaming, count in (("true", 0.75 * n), ("false", 0.25 * n)):
            values = {"num_requests_total": count, "prompt_tokens_total": count * INPUT}
            values["generation_tokens_total"] = count * (1 if role == "prefill" else OUTPUT)
            if role != "prefill":
                values |= mean("time_to_first_token_seconds", count, TTFT_S + (-0.1 if streaming == "true" else 0.3))
            page += lines("sglang:", labels | {"is_streaming": streaming}, **values)
        if role != "prefill":
            page += lines("sglang:", labels, **mean("inter_token_latency_seconds", n * (OUTPUT - 1), TPOT_S))
        if role != "decode":
            for source in ("device", "host"):
                page += lines("sglang:", labels | {"cache_source": source}, cached_tokens_total=n * CACHED / 2)
        if accept:
            page += lines("sglang:", labels, spec_verify_calls_total=n * OUTPUT / accept)
    for rank, stage, gpu in ((rank, stage, gpu) for rank in dp for stage in pp for gpu in tp):
        gpu_labels = labels | {"dp_rank": rank, "pp_rank": stage, "tp_rank": 16 * rank + gpu, "priority": ""}
        gauges = {"num_running_reqs": RUNNING, "num_queue_reqs": QUEUED - 1, "num_decode_transfer_queue_reqs": 1}
        page += lines("sglang:", gpu_labels, **gauges, token_usage=0.5, spec_accept_length=0)
        page += lines("sglang:", gpu_labels, num_retracted_requests_total=n / 100)
        page += lines("sglang:", gpu_labels | {"priority": "5"}, num_running_reqs=RUNNING)
        page += lines("sglang:", gpu_labels | {"forward_mode": "decode"}, **mean("eplb_balancedness", n, 0.8))
    return page


def vllm(n, role="aggregated", model="m", ranks=2, accept=None, started_s=None):
    page = f"process_start_time_seconds {started_s}\n" if started_s else ""
    output = 1 if role == "prefill" else OUTPUT
    n /= ranks
    steps = n * (output - 1) / (accept or 1)
    for rank in range(ranks):
        labels = {"model_name": model, "engine": rank}
        values = mean("request_prompt_tokens", n, INPUT) | mean("request_generation_tokens", n, output)
        values |= mean("time_to_first_token_seconds", n, {"prefill": 0.3, "decode": 0.1}.get(role, TTFT_S))
        values |= mean("inter_token_latency_seconds", steps, TPOT_S * (accept or 1))
        values |= {"generation_tokens_total": n * output, "prefix_cache_queries_total": n * INPUT}
        values["prefix_cache_hits_total"] = 0 if role == "decode" else n * CACHED
        values["external_prefix_cache_hits_total"] = n * INPUT if role == "decode" else 0
        if accept:
            values |= {"spec_decode_num_drafts_total": steps}
            values |= {"spec_decode_num_accepted_tokens_total": steps * (accept - 1)}
        if started_s:
            values["generation_tokens_created"] = started_s + 1
        values |= {"num_requests_running": RUNNING, "num_requests_waiting": QUEUED}
        page += lines("vllm:", labels, **values, kv_cache_usage_perc=0.5, gpu_cache_usage_perc=0.5)
        for reason in ("stop", "length"):
            page += lines("vllm:", labels | {"finished_reason": reason}, request_success_total=n / 2)
    return page


def trtllm(n, ranks=4):
    labels = {"model_name": "m", "engine_type": "pytorch"}
    values = {"prompt_tokens_total": n * INPUT, "generation_tokens_total": n * OUTPUT, "request_success_total": n}
    values |= mean("time_to_first_token_seconds", n, TTFT_S) | mean("time_per_output_token_seconds", n, TPOT_S)
    values |= {"prompt_cached_tokens_total": n * CACHED, "spec_decode_acceptance_length": 2.5}
    page = lines("trtllm_", labels, **values, num_requests_running=RUNNING, num_requests_waiting=QUEUED)
    return page + "".join(lines("trtllm_", labels | {"dp_rank": i}, kv_cache_utilization=0.5) for i in range(ranks))


def frontend(n, prefix="dynamo_frontend_", model="m"):
    labels = {"model": model}
    values = mean("input_sequence_tokens", n, INPUT) | mean("output_sequence_tokens", n, OUTPUT)
    values |= mean("time_to_first_token_seconds", n, TTFT_S) | mean("inter_token_latency_seconds", n * OUTPUT, TPOT_S)
    page = lines(prefix, labels, **values, **mean("cached_tokens", n, CACHED), active_requests=40, inflight_requests=40)
    for endpoint, status in (("completions", "success"), ("chat_completions", "success"), ("completions", "error")):
        page += lines(prefix, labels | {"endpoint": endpoint, "status": status}, requests_total=n / 2)
    return page
