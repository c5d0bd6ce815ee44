"""Options that describe a problem or an instance. All default to None, so that a file can set them."""

from collections.abc import Callable
from typing import Any

import click

from costmodel.layout import FIELDS
from costmodel.roles import DECODE, ROLES

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

TRACE_FORMAT = ("trace_block_size", "trace_clock", "trace_columns")
SYSTEM_TOPICS = {
    "Model and precision": ("model", "expert_dtype", "kv_dtype", "combine_dtype", "draft_model"),
    "Hardware": ("gpu", "network", "host_cache_gib", "prefill_gpu", "prefill_gpus", "price", "prefill_price"),
    "Engine": ("engine", "engine_version", "a2a_library", "memory_margin", "allow_unconfirmed"),
}
TARGET_TOPICS = {
    "Targets and budget": ("slo", "ttft", "attain", "gpus", "nodes", "demand", "headroom"),
    "Node failures": ("prefer", "survive", "max_instance_gpus"),
}
TRAFFIC_TOPICS = {
    "Traffic": (
        *("input_len", "output_len", "cache_hit", "conversations", "max_context", "acceptance"),
        *("loads", "prefill_loads"),
    ),
    "Recorded requests": ("trace", "scale_trace", *TRACE_FORMAT),
}
SEARCH_TOPICS = {"Search": ("mode", "pin", "attention_ffn", "search", "trials", "storage", "study", "seed")}
PROBLEM_TOPICS = {**TARGET_TOPICS, **TRAFFIC_TOPICS, **SYSTEM_TOPICS, **SEARCH_TOPICS}
INSTANCE_TOPICS = {
    "Layout of an instance": ("phase", *FIELDS, "expert_gpu", "shared_expert_gpus"),
    "Traffic": ("input_len", "output_len", "context", "cache_hit", "accept_length", "arrivals", "packing", "balanced"),
    **SYSTEM_TOPICS,
}


def together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def layout_option(name: str) -> Decorator:
    declared = FIELDS[name]
    kind: Any = declared.type
    if name == "gpus":  # benchmark results are divided by it, before any layout is checked
        kind = click.IntRange(1, int(declared.most))
    metavar = "0|1" if declared.type is bool else "N"
    return click.option(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=declared.help)


def text(flag: str, metavar: str, help: str, multiple: bool = False) -> Decorator:
    return click.option(flag, metavar=metavar, help=help, multiple=multiple)


def count(flag: str, help: str) -> Decorator:
    return click.option(flag, type=int, metavar="N", help=help)


def number(flag: str, metavar: str, help: str) -> Decorator:
    return click.option(flag, type=float, metavar=metavar, help=help)


def switch(flag: str, help: str) -> Decorator:
    return click.option(flag, is_flag=True, default=None, help=help)


calibration_option = text("--calibration", "FILE", "A calibration.json from `moeplan tune` or `moeplan calibrate`.")
price_option = number("--price", "PRICE", "The price of one GPU for an hour, to show costs.")
host_cache_option = number(
    "--host-cache-gib",
    "GIB",
    "Host memory per node for the prefix cache; 0 for none.  [default: 70% of a usual node's]",
)
length_options = together(
    number("--input-len", "TOKENS", "The mean length of a prompt.  [default: 4383]"),
    number("--output-len", "TOKENS", "The mean length of an answer.  [default: 1210]"),
)
storage_options = together(
    text("--storage", "URL", "Keep the search in a journal file or at postgresql://..., to resume or share it."),
    text("--study", "NAME", "The search's name in that storage.  [default: derived from the problem]"),
)

system_options = together(
    text("--model", "MODEL", "A preset, a Hugging Face id, or a config.json or its folder.  [default: deepseek-v3]"),
    text("--draft-model", "CHECKPOINT", "An EAGLE-3 draft model, for a model without MTP."),
    text("--gpu", "GPU", "A preset (see `moeplan list gpus`) or a hardware file.  [default: h800]"),
    text("--engine", "ENGINE", "The serving engine (see `moeplan list engines`).  [default: sglang]"),
    text("--network", "NAME", "The network between nodes: infiniband, roce or efa.  [default: the GPU's usual one]"),
    text(
        "--a2a-library",
        "NAME",
        "The all-to-all library: deepep, deepep-v2, deepep-v2-proxy, uccl, mori, nvlink or none.  "
        "[default: the best that runs there]",
    ),
    text(
        "--expert-dtype",
        "DTYPE",
        "The experts' weights: bf16, fp8, nvfp4, mxfp4, int4 or int8.  [default: the model's]",
    ),
    text(
        "--kv-dtype",
        "DTYPE",
        "The KV cache: bf16, fp8 or fp4.  [default: bf16 where it runs; fp8 for a measurement on a GPU with FP4]",
    ),
    text("--combine-dtype", "DTYPE", "The experts' outputs in the all-to-all: bf16 or fp8.  [default: bf16]"),
)

instance_options = together(
    system_options,
    click.option(
        "--phase",
        type=click.Choice(list(ROLES), case_sensitive=False),
        metavar="PHASE",
        help="What the instance does: prefill, decode, or aggregated for both.  [default: decode]",
    ),
    *(layout_option(name) for name in FIELDS if name != DECODE.batch_field),
    text("--expert-gpu", "GPU", "Another kind of GPU for the --expert-gpus, which are then reached over NICs."),
    count("--shared-expert-gpus", "GPUs that hold the shared expert in a redundant slot, so that it is routed."),
    number("--accept-length", "TOKENS", "With MTP, the mean tokens that a decode step yields."),
    number("--cache-hit", "SHARE", "The share of prompt tokens that are cached, from 0 to 1.  [default: 0]"),
    host_cache_option,
    number(
        "--packing",
        "RATIO",
        "The expert load on the busiest GPU over the mean.  [default: that of our placement, on synthetic loads]",
    ),
    text(
        "--arrivals",
        "HOW",
        "How requests reach an aggregated instance: staggered or waves, as in benchmarks; or poisson, as in a plan.  "
        "[default: staggered]",
    ),
    click.option(
        "--balanced", is_flag=False, flag_value=True, type=bool, metavar="[0|1]", help="All experts get equal loads."
    ),
)

trace_options = together(
    count("--trace-block-size", "The tokens that each block id of the trace stands for.  [default: from the file]"),
    text("--trace-clock", "UNIT", "The unit of the trace's times: s, ms, us, ns or days.  [default: from the file]"),
    text("--trace-columns", "ROLE=NAME,...", "The trace's column names, such as time=ts,input=prompt,output=answer."),
)

slurm_options = together(
    text("--account", "NAME", "The account to charge."),
    text("--partition", "NAME", "The partition to run in."),
    text("--prefill-partition", "NAME", "The partition of a plan's --prefill-gpu."),
)

problem_options = together(
    text("--config", "FILE", "Take the options from a TOML file or an earlier plan. Those given here win."),
    text("--slo", "SPEED", "The least speed per user (20tps), the most time per token (50ms), or none.  [required]"),
    text("--ttft", "TIME", "The most time to the first token, such as 2s."),
    count("--gpus", "How many GPUs you have. Give this, --nodes or --demand."),
    count("--nodes", "How many nodes you have."),
    number("--demand", "RATE", "Requests per second to serve. Finds the fewest GPUs that serve them."),
    number(
        "--headroom",
        "SHARE",
        "Spare capacity over --demand, such as 0.2; 0 for none.  [default: as much as the SLOs need]",
    ),
    number(
        "--attain", "SHARE", "Keep this share of all requests within the SLOs, such as 0.99, and not only the mean."
    ),
    text(
        "--scale-trace",
        "HOW",
        "How to change a trace's load: rate adds or drops requests, and clock speeds up time.  [default: rate]",
    ),
    text(
        "--prefer",
        "WHAT",
        "dependable gives up a little throughput to lose less when a node fails; peak takes the most throughput.  "
        "[default: dependable]",
    ),
    count("--survive", "Plan for the throughput that is left when any N nodes have failed."),
    count("--max-instance-gpus", "The most GPUs in one instance. A failed node stops its whole instance."),
    system_options,
    text("--engine-version", "VERSION", "Use only what this release of the engine runs.  [default: the newest]"),
    switch("--allow-unconfirmed", "Also try layouts that the engine is not known to run."),
    number("--memory-margin", "SHARE", "The share of GPU memory to leave free.  [default: the engine's]"),
    text("--prefill-gpu", "GPU", "Another kind of GPU for prefill. --gpu and --gpus are then for decode."),
    count("--prefill-gpus", "How many of --prefill-gpu you have."),
    text("--acceptance", "P[,P...]", "The acceptance rate of MTP's draft tokens, or one rate for each position."),
    length_options,
    number(
        "--cache-hit",
        "SHARE",
        "The share of prompt tokens that are cached.  [default: 0.563, or 0 if you give a length]",
    ),
    count(
        "--conversations",
        "How many conversations are open at once. --cache-hit is then the share of a prompt that was sent before, "
        "and the real hits follow from the size of the cache. Give 1 if all prompts share one prefix.",
    ),
    host_cache_option,
    count("--max-context", "The most tokens in one request.  [default: the model's limit, if it fits]"),
    text("--trace", "FILE", "Recorded requests, as a table or JSON lines. They give the lengths and the cache hits."),
    trace_options,
    text("--loads", "FILE", "Recorded expert loads; may be repeated.  [default: synthetic]", multiple=True),
    text("--prefill-loads", "FILE", "Recorded expert loads for prefill, if they differ.", multiple=True),
    text("--mode", "MODE", "disaggregated, aggregated, or auto to try both.  [default: auto]"),
    switch("--attention-ffn", "Also try attention and experts on separate GPUs, which no released engine runs."),
    text("--pin", "PHASE.FIELD=VALUE", "Fix a setting, such as decode.ep=72,144; may be repeated.", multiple=True),
    text("--search", "METHOD", "optuna or exhaustive.  [default: optuna]"),
    count("--trials", "The most Optuna trials. The search stops earlier once nothing can be better.  [default: 200]"),
    number("--prefill-price", "PRICE", "The price of one --prefill-gpu for an hour."),
    calibration_option,
    count("--seed", "The same seed gives the same answer.  [default: 0]"),
)
