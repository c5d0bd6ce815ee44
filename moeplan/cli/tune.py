"""`moeplan tune`."""

from pathlib import Path
from typing import Any

import click

from moeplan.cli.common import json_option, out_option, progress_bar, tell
from moeplan.cli.options import problem_options

FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("tune")
@click.argument("more_results", nargs=-1, type=click.Path(path_type=Path), metavar="")
@click.option("--results", multiple=True, type=FILE, metavar="FILE...", help="A client's results, or measured.csv.")
@click.option("--failed", metavar="REASON", help="In place of --results: the instance did not start, or stopped.")
@click.option(
    "--run",
    metavar="PROGRAM",
    help="Do the whole loop: with `local`, `slurm`, or a program of your own that takes a benchmark's folder.",
)
@click.option("--benchmarks", type=int, metavar="N", help="The most that it may ask for.  [default: 4]")
@click.option("--benchmark-gpus", type=int, metavar="N", help="The most GPUs that one may take.  [default: the budget]")
@click.option("--candidates", type=FILE, help="Tune over this table of points or fleets, each with an id.")
@click.option("--storage", metavar="URL", help="A journal file or postgresql://... that several workers share.")
@click.option("--study", metavar="NAME", help="The study's name there.  [default: derived from the problem]")
@click.option(
    "--target", type=click.Choice(["shell", "slurm"]), help="Of a benchmark's launch files.  [default: shell]"
)
@click.option("--model-path", metavar="PATH", help="The checkpoint on the nodes.  [default: its Hugging Face id]")
@click.option("--trust-remote-code", is_flag=True, default=None, help="Run the checkpoint's own code.")
@click.option("--account", metavar="NAME", help="Slurm: the account.")
@click.option("--partition", metavar="NAME", help="Slurm: the partition.")
@click.option("--prefill-partition", metavar="NAME", help="Slurm: that of a plan's --prefill-gpu.")
@click.option("--time", metavar="HH:MM:SS", help="Slurm: the time limit of a benchmark.")
@click.option("--image", metavar="IMAGE", help="Slurm: the engine's container.")
@click.option("--weights-volume", metavar="FOLDER[:MOUNT]", help="Slurm: a folder to mount in that container.")
@problem_options
@click.option("--price", type=float, help="Price of one GPU for an hour; shows the cost per million tokens.")
@out_option
@json_option
def command(
    config: str | None, results: tuple[Path, ...], more_results: tuple[Path, ...], as_json: bool, **options: Any
) -> None:
    """Turn a predicted plan into a measured one, with a few small benchmarks.

    It asks for the benchmark that is expected to improve the plan most, takes its result, and plans again.
    --out always holds the best plan.json so far, and calibration.json.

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
        if text := step_text(outcome, is_running=options["run"] is not None):
            with tqdm.external_write_mode():
                (tell if as_json else click.echo)(f"{text}\n")

    with progress_bar("benchmarks", delay_s=0 if options["run"] else 1) as progress:
        outcome = tune(config, results=results + more_results, progress=progress, on_step=show, **options)
    click.echo(outcome.to_json().rstrip() if as_json else closing_text(outcome, options["out"]))
