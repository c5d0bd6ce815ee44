"""`moeplan tune`."""

from pathlib import Path
from typing import Any

import click

from moeplan.cli.common import json_option, out_option, progress_bar, tell
from moeplan.cli.help import Command
from moeplan.cli.options import (
    PROBLEM_TOPICS,
    count,
    price_option,
    problem_options,
    slurm_options,
    storage_options,
    switch,
    text,
)

FILE = click.Path(dir_okay=False, path_type=Path)
TOPICS = {
    "Benchmarks": ("failed", "benchmark_gpus", "candidates"),
    "Launching a benchmark": ("target", "model_path", "trust_remote_code"),
    "Slurm": ("account", "partition", "prefill_partition", "time", "image", "weights_volume"),
    **PROBLEM_TOPICS,
}
REWORDED = {
    "config": "The plan to tune, or a TOML file of options. Only the first call needs it.",
    "slo": "The least speed per user (20tps), the most time per token (50ms), or none.  [default: the plan's]",
    "storage": "A journal file or postgresql://... that several workers share.",
}


@click.command(
    "tune",
    cls=Command,
    first=("config", "out", "results", "run", "benchmarks"),
    topics=TOPICS,
    hidden=("attention_ffn",),  # no engine could launch its benchmarks
    reworded=REWORDED,
)
@click.argument("more_results", nargs=-1, type=click.Path(path_type=Path), metavar="")
@click.option(
    "--results",
    multiple=True,
    type=FILE,
    metavar="FILE...",
    help="The last benchmark's results: the client's files, or measured.csv.",
)
@text("--failed", "REASON", "In place of --results: the instance did not start, or it stopped.")
@text("--run", "PROGRAM", "Run every benchmark with local, slurm, or a program of yours that takes its folder.")
@count("--benchmarks", "The most benchmarks to ask for.  [default: 4]")
@count("--benchmark-gpus", "The most GPUs that one benchmark may take.  [default: the plan's budget]")
@click.option("--candidates", type=FILE, help="Choose among the rows of this table of layouts, each with an id.")
@click.option(
    "--target", type=click.Choice(["shell", "slurm"]), help="The kind of launch files to write.  [default: shell]"
)
@text("--model-path", "PATH", "The checkpoint on the nodes.  [default: its Hugging Face id]")
@switch("--trust-remote-code", "Let the engine run the code that comes with the checkpoint.")
@slurm_options
@text("--time", "HH:MM:SS", "The time limit of a benchmark.")
@text("--image", "IMAGE", "The engine's container image.")
@text("--weights-volume", "FOLDER[:MOUNT]", "A folder to mount in that container.")
@problem_options
@price_option
@storage_options
@out_option
@json_option
def command(
    config: str | None, results: tuple[Path, ...], more_results: tuple[Path, ...], as_json: bool, **options: Any
) -> None:
    """Check and improve a plan with a few small benchmarks.

    It asks for the benchmark that is expected to improve the plan most, takes its result, and plans again.
    --out always holds the best plan.json so far, and calibration.json. It takes the options of `optimize` too.

    \b
    Examples:
      moeplan tune --config moeplan-out/plan.json --out tuned    # writes the first benchmark
      moeplan tune --out tuned --results benchmark.jsonl         # records it, and writes the next
      moeplan tune --config moeplan-out/plan.json --out tuned --run slurm
      moeplan tune --candidates mine.csv --slo 30tps --out tuned --run ./measure.sh
    """
    from tqdm import tqdm

    from moeplan.api.tuning.loop import tune
    from moeplan.api.tuning.outcome import Tuning
    from moeplan.cli.tuning_summary import closing_text, step_text

    if more_results and not results:
        raise click.UsageError(f"give {more_results[0]} after --results; or, if it is a plan, after --config.")

    def show(outcome: Tuning) -> None:
        step = step_text(outcome, is_running=options["run"] is not None)
        echo = tell if as_json else click.echo
        if step:
            with tqdm.external_write_mode():
                echo(f"{step}\n")

    with progress_bar("benchmarks", delay_s=0 if options["run"] else 1) as progress:
        outcome = tune(config, results=results + more_results, progress=progress, on_step=show, **options)
    click.echo(outcome.to_json().rstrip() if as_json else closing_text(outcome, options["out"]))
