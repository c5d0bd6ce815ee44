"""Options that describe a problem or an instance. All default to None, so that a file can set them."""

from collections.abc import Callable
from typing import Any

import click

from costmodel.layout import FIELDS
from costmodel.roles import DECODE, ROLES

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def layout_option(name: str) -> Decorator:
    declared = FIELDS[name]
    kind = (
        click.IntRange(1, int(declared.most)) if name == "gpus" else declared.type
    )  # benchmark results are divided by it
    metavar = "0|1" if declared.type is bool else None
    return click.option(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=declared.help)


calibration_option = click.option("--calibration", metavar="FILE", help="A profile from `moeplan calibrate`.")
host_cache_option = click.option(
    "--host-cache-gib",
    type=float,
    help="Host memory per node for prefixes; 0 for none.  [default: 70% of the GPU's usual node]",
)

system_options = together(
    click.option("--model", help="A preset, a Hugging Face id, a config.json or its folder.  [default: deepseek-v3]"),
    click.option("--draft-model", metavar="CHECKPOINT", help="An EAGLE-3 head, for a model without MTP."),
    click.option("--gpu", help="A preset or a hardware file.  [default: h800]"),
    click.option("--engine", help="See `moeplan list engines`.  [default: sglang]"),
    click.option("--network", metavar="NAME", help="infiniband, roce or efa.  [default: the GPU's]"),
    click.option(
        "--a2a-library",
        metavar="NAME",
        help="deepep, deepep-v2, deepep-v2-proxy, uccl, mori, nvlink or none.  [default: the best that runs there]",
    ),
    click.option(
        "--expert-dtype", metavar="DTYPE", help="bf16, fp8, nvfp4, mxfp4, int4 or int8.  [default: the model's]"
    ),
    click.option(
        "--kv-dtype",
        metavar="DTYPE",
        help="bf16, fp8 or fp4.  [default: bf16 where it runs; fp8 for a measurement on a GPU with FP4]",
    ),
    click.option("--combine-dtype", metavar="DTYPE", help="bf16 or fp8.  [default: bf16]"),
)

instance_options = together(
    system_options,
    click.option("--phase", type=click.Choice(list(ROLES), case_sensitive=False), help="[default: decode]"),
    *(layout_option(name) for name in FIELDS if name != DECODE.batch_field),
    click.option("--expert-gpu", help="Another kind of GPU for the --expert-gpus, which are then reached over NICs."),
    click.option("--shared-expert-gpus", type=int, help="GPUs whose redundant slots hold a routed shared expert."),
    click.option("--accept-length", type=float, help="Mean tokens that a step yields."),
    click.option("--cache-hit", type=float, help="Share of prompt tokens cached.  [default: 0]"),
    host_cache_option,
    click.option("--packing", type=float, help="The placement's imbalance.  [default: ours, on synthetic loads]"),
    click.option(
        "--arrivals",
        metavar="HOW",
        help="Aggregated: staggered or in waves, as in benchmarks; or poisson, as in a plan.  [default: staggered]",
    ),
    click.option("--balanced", is_flag=False, flag_value=True, type=bool, metavar="[0|1]", help="Routing is uniform."),
)

trace_options = together(
    click.option("--trace-block-size", type=int, metavar="TOKENS", help="Per block id.  [default: from the file]"),
    click.option("--trace-clock", metavar="UNIT", help="s, ms, us, ns or days.  [default: from the file]"),
    click.option(
        "--trace-columns", metavar="ROLE=NAME,...", help="For any other table: time=ts,input=prompt,output=answer."
    ),
)

problem_options = together(
    click.option("--config", metavar="FILE", help="A TOML file of these options, or an earlier plan.json; flags win."),
    click.option("--slo", help="Least speed per user (20tps), most time per token (50ms), or none.  [required]"),
    click.option("--ttft", help="Most time to first token, such as 2s."),
    click.option("--gpus", type=int, help="The budget in GPUs."),
    click.option("--nodes", type=int, help="The budget in nodes."),
    click.option("--demand", type=float, help="Requests per second; finds the fewest GPUs that serve them."),
    click.option(
        "--headroom",
        type=float,
        help="Capacity to spare over --demand, such as 0.2; 0 for a full fleet.  [default: what serving it takes]",
    ),
    click.option("--attain", type=float, help="The share of all requests to keep within the SLOs, such as 0.99."),
    click.option(
        "--scale-trace",
        metavar="HOW",
        help="rate keeps the trace's clock and scales its arrivals; clock compresses time.  [default: rate]",
    ),
    click.option(
        "--prefer",
        metavar="WHAT",
        help="dependable gives up some throughput to lose less with a node; peak gives up none.  [default: dependable]",
    ),
    click.option("--survive", type=int, metavar="N", help="Count only the output left when any N nodes are lost."),
    click.option("--max-instance-gpus", type=int, help="Caps what one failed node can take down."),
    system_options,
    click.option("--engine-version", metavar="VERSION", help="Plan by that release's rules.  [default: the newest]"),
    click.option(
        "--allow-unconfirmed", is_flag=True, default=None, help="Also try what nothing confirms that the engine runs."
    ),
    click.option("--memory-margin", type=float, help="Share of GPU memory to leave free.  [default: the engine's]"),
    click.option("--prefill-gpu", help="Another GPU for prefill; --gpu and its budget are then decode's."),
    click.option("--prefill-gpus", type=int, help="The budget of --prefill-gpu."),
    click.option(
        "--acceptance", metavar="P[,P...]", help="Chance that a draft token is accepted, or one per position."
    ),
    click.option("--input-len", type=float, help="Mean prompt tokens.  [default: 4383]"),
    click.option("--output-len", type=float, help="Mean output tokens.  [default: 1210]"),
    click.option(
        "--cache-hit", type=float, help="Share of prompt tokens cached.  [default: 0.563; 0 with own lengths]"
    ),
    click.option(
        "--conversations",
        type=int,
        help="How many are live at once; --cache-hit is what each has sent before. 1: all prompts share one prefix.",
    ),
    host_cache_option,
    click.option(
        "--max-context", type=int, help="The longest request to take.  [default: the model's limit, if it fits]"
    ),
    click.option(
        "--trace", metavar="FILE", help="Recorded requests, as a table or JSON lines, instead of those three."
    ),
    trace_options,
    click.option(
        "--loads", metavar="FILE", multiple=True, help="Recorded expert loads; repeatable.  [default: synthetic]"
    ),
    click.option("--prefill-loads", metavar="FILE", multiple=True, help="Prefill's own loads."),
    click.option("--mode", help="auto, disaggregated or aggregated.  [default: auto]"),
    click.option(
        "--attention-ffn",
        is_flag=True,
        default=None,
        help="Also try decode with attention and experts on separate GPUs, which no released engine runs.",
    ),
    click.option(
        "--pin", metavar="PHASE.FIELD=VALUE", multiple=True, help="Fix a pool field, such as decode.ep=72,144."
    ),
    click.option("--search", help="optuna or exhaustive.  [default: optuna]"),
    click.option("--trials", type=int, help="Most Optuna trials; it stops earlier at the bound.  [default: 200]"),
    click.option("--prefill-price", type=float, help="Price of one --prefill-gpu for an hour."),
    calibration_option,
    click.option("--seed", type=int, help="The same seed repeats a run.  [default: 0]"),
)
