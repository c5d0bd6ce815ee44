"""`moeplan compare`."""

from pathlib import Path
from typing import Any

import click

from moeplan.cli.common import json_option, out_option, progress_bar, verbose_option
from moeplan.cli.help import Command
from moeplan.cli.options import PROBLEM_TOPICS, problem_options, text

REWORDED = {
    "gpu": "The GPUs to compare, such as h100,h200: presets or hardware files.  [default: h800]",
    "engine": "The engines to compare, such as sglang,vllm.  [default: sglang]",
    "model": "The models to compare: presets, Hugging Face ids or config.json files.  [default: deepseek-v3]",
}


@click.command(
    "compare", cls=Command, first=("slo", "gpus", "gpu", "engine", "price"), topics=PROBLEM_TOPICS, reworded=REWORDED
)
@problem_options
@text("--price", "GPU=PRICE,...", "The price of a GPU for an hour: one for all, or one for each. Ranks by cost.")
@click.option(
    "--lower-precision/--no-lower-precision",
    default=True,
    help="Also rank each in the lowest precision that it runs. A dtype that you give is kept.  [default: on]",
)
@out_option
@json_option
@verbose_option
def command(config: str | None, out: Path, as_json: bool, verbose: bool, **flags: Any) -> None:
    """Rank GPUs, engines or models on one workload.

    Runs `optimize` for every combination of comma lists in --gpu, --engine and --model. Writes compare.json, and
    compare.html with all the fronts in one plot. Like --price, each --*-dtype takes one value, or one for each GPU.
    It counts and prices whole nodes, or whole racks where GPUs are sold so.

    \b
    Examples:
      moeplan compare --slo 20tps --gpus 144 --gpu h100,h200,gb200 --price h100=2,h200=2.5,gb200=5
      moeplan compare --slo 20tps --demand 500 --gpu h200,b200 --expert-dtype b200=nvfp4 --kv-dtype fp8
    """
    from moeplan.api.compare import compare
    from moeplan.cli.comparison_summary import summary

    with progress_bar("plans") as progress:
        result = compare(config, progress=progress, **flags)
    result.save(out)
    click.echo(result.to_json().rstrip() if as_json else summary(result, out, verbose))
