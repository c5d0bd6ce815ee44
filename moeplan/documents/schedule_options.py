"""Which of `optimize`'s options `schedule` takes, and why not the others. It imports nothing, so --help is quick."""

TAKEN = frozenset(
    {
        *("slo", "ttft", "headroom", "attain", "max_instance_gpus", "mode", "pin", "seed", "price", "prefill_price"),
        *("model", "gpu", "prefill_gpu", "engine", "engine_version", "allow_unconfirmed", "memory_margin", "network"),
        *("a2a_library", "expert_dtype", "kv_dtype", "combine_dtype", "acceptance", "calibration"),
        *("input_len", "output_len", "cache_hit", "trace", "loads", "prefill_loads"),
        *("max_context", "host_cache_gib", "draft_model"),
        *("trace_block_size", "trace_clock", "trace_columns"),
    }
)
START_MINUTES, CHANGE_COST, ATTAIN = 10.0, 0.25, 0.99  # assumed where they are not given

_REASONS = {
    "demand": "the table gives the demand. Scale it with --peak instead",
    **dict.fromkeys(("gpus", "nodes", "prefill_gpus"), "it finds the GPUs that each window needs. Drop it"),
    "survive": "it counts no spare instances. Give --headroom instead",
    "conversations": "it takes the hit rate as given in every window. Give --cache-hit alone",
    "prefer": "it always has one layout for each phase. Drop it",
    **dict.fromkeys(("search", "trials", "storage", "study"), "it runs no Optuna study. Drop it"),
}


def refusal(name: str) -> str:
    return f"schedule takes no --{name.replace('_', '-')}: {_REASONS.get(name, 'only optimize does. Drop it')}."
