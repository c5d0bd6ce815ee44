"""Whether --attain holds in replays that the search never made: python benchmarks/attain.py TRACES_FOLDER

Each plan is replayed five times, with other seeds and lengths of run, and once at each of several lower rates. For the
first ten, the goodput of a budget is then given back as a demand, and as a flat day. Exits with 1 if a figure misses.
"""

import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import polars as pl
import problems

import moeplan
from moeplan.documents.wording import fleet_text

CONVERSATION, CODE, MOONCAKE = "azure_2023_conv.csv", "azure_2023_code.csv", "mooncake_conversation.jsonl"
COLUMNS = "model", "gpu", "engine", "slo", "ttft", "attain", "traffic", "size"
PROBLEMS = [
    ("glm-5.2", "gb200", "trtllm", "10tps", None, 0.99, (500, 2000), {"gpus": 8}),
    ("deepseek-v3.2", "h200", "sglang", "20tps", "3s", 0.99, CONVERSATION, {"nodes": 32}),
    ("deepseek-v3", "h200", "sglang", "20tps", "3s", 0.99, (4000, 800), {"gpus": 128}),
    ("gpt-oss-120b", "h100", "vllm", "50tps", "2s", 0.99, (2000, 500), {"gpus": 8}),
    ("qwen3-next-80b-a3b", "gb300", "sglang", "80tps", None, 0.95, (2000, 200), {"gpus": 32}),
    ("kimi-k2", "b200", "vllm", "30tps", "2s", 0.95, CONVERSATION, {"gpus": 64}),
    ("qwen3-235b-a22b-fp8", "h200", "sglang", "30tps", "5s", 0.9, CODE, {"gpus": 48}),
    ("qwen3-30b-a3b", "h100", "sglang", "40tps", "500ms", 0.999, (1000, 300), {"gpus": 16}),
    ("minimax-m2.5", "mi355x", "vllm", "50tps", "1s", 0.99, (8000, 1000), {"gpus": 24}),
    ("deepseek-v3", "gb200", "trtllm", "20tps", "10s", 0.95, MOONCAKE, {"gpus": 72}),
    ("deepseek-v3", "h800", "sglang", "20tps", "5s", 0.99, (4383, 1210), {"gpus": 226}),
    ("deepseek-v3", "h200", "sglang", "20tps", "3s", 0.99, (4000, 800), {"demand": 300}),
    ("deepseek-v3", "h200", "vllm", "20tps", "3s", 0.99, CONVERSATION, {"demand": 200}),
    ("glm-4.6", "h20", "sglang", "20tps", "4s", 0.95, CONVERSATION, {"demand": 40}),
    ("gpt-oss-120b", "b200", "trtllm", "100tps", "1s", 0.99, CONVERSATION, {"demand": 500}),
    ("qwen3.5-397b-a17b", "gb200", "sglang", "50tps", "2s", 0.99, (16_000, 500), {"demand": 50}),
    ("qwen3-coder-480b-a35b", "b200", "sglang", "30tps", "10s", 0.99, CODE, {"demand": 30}),
    ("kimi-k2.5", "gb200", "vllm", "20tps", "20s", 0.9, MOONCAKE, {"demand": 20}),
    ("qwen3-30b-a3b", "h100", "vllm", "30tps", "1s", 0.99, CONVERSATION, {"gpus": 8}),
    ("deepseek-v4-flash", "h200", "sglang", "none", "2s", 0.99, (6000, 400), {"gpus": 40}),
]
REPLAYS = {101: 30_000, 102: 60_000, 103: 100_000, 104: 200_000, 105: 500_000}  # requests, by seed
LOWER_RATES = (0.95, 0.8, 0.65, 0.5, 0.3, 0.1)
LEAST_HELD = 95
SIZINGS = 10
DEMAND_SHARE = 0.95  # of a budget's goodput


class Checked(NamedTuple):
    held: int  # the fresh replays that reach the share
    lower_rates_hold: bool
    agrees: bool | None  # the demand and the day need no more GPUs than the budget's plan


def options_of(row: tuple[Any, ...], traces: Path) -> dict[str, Any]:
    options = {name: value for name, value in zip(COLUMNS, row, strict=True) if value}
    traffic = options.pop("traffic")
    size = options.pop("size")
    if isinstance(traffic, str):
        return options | size | {"trace": traces / traffic}
    return options | size | {"input_len": traffic[0], "output_len": traffic[1]}


def sizes(options: dict[str, Any], demand: float) -> tuple[int, int]:
    """The GPUs that `optimize` and `schedule` buy."""
    options = {name: value for name, value in options.items() if name not in ("gpus", "nodes")}
    day = moeplan.schedule(pl.DataFrame({"start_s": [0, 43_200], "requests_per_s": demand}), **options)
    return moeplan.optimize(moeplan.Problem(**options, demand=demand)).gpus.used, day.plan.gpus.used


def check(number: int, traces: Path) -> Checked:
    warnings.simplefilter("ignore")
    options = options_of(PROBLEMS[number], traces)
    start_s = time.process_time()
    plan = moeplan.optimize(moeplan.Problem(**options))
    seconds = time.process_time() - start_s
    share = options["attain"]
    rate = plan.goodput.requests_per_s if plan.goodput else 0.0

    replay = partial(moeplan.replay, plan, search=False)
    fresh = [replay(seed=seed, requests=requests).slo_attainment for seed, requests in REPLAYS.items()]
    lower = min(replay(seed=106, rate=part * rate, requests=30_000).slo_attainment for part in LOWER_RATES)
    bought = sizes(options, DEMAND_SHARE * rate) if number < SIZINGS else None
    shares = " ".join(f"{attained:.2%}" for attained in fresh)
    sized = f"; GPUs for the demand and the day: {bought}" if bought else ""
    click.echo(
        f"{problems.flags(options)}\n  {fleet_text(plan.pools)}: {rate:.4g} requests/s on {plan.gpus.used} GPUs, in "
        f"{seconds:.0f} CPU s\n  fresh: {shares}; at lower rates: {lower:.2%} or more{sized}"
    )
    agrees = max(bought) <= plan.gpus.budget if bought else None
    return Checked(sum(attained >= share for attained in fresh), lower >= share, agrees)


@click.command(help=__doc__)
@click.argument("traces", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(traces: Path) -> None:
    with ProcessPoolExecutor() as pool:
        plans = list(pool.map(partial(check, traces=traces), range(len(PROBLEMS))))
    held = sum(plan.held for plan in plans)
    lower = sum(plan.lower_rates_hold for plan in plans)
    agree = sum(1 for plan in plans if plan.agrees)
    click.echo(f"\n{held} of {len(plans) * len(REPLAYS)} fresh replays reach the share.")
    click.echo(f"{lower} of {len(plans)} plans reach it at every lower rate.")
    click.echo(f"{agree} of {SIZINGS} demands and days need no more GPUs than the budget had.")
    sys.exit(held < LEAST_HELD or lower < len(plans) or agree < SIZINGS)


if __name__ == "__main__":
    main()
