"""`moeplan calibrate`."""

import warnings
from pathlib import Path
from typing import Any

import click

from moeplan.cli.common import WIDTH, json_option, out_option, progress_bar, seed_option, table, wrapped
from moeplan.cli.help import Command
from moeplan.cli.options import INSTANCE_TOPICS, instance_options


@click.command(
    "calibrate", cls=Command, first=("plan", "model", "gpu", "engine", "calibration"), topics=INSTANCE_TOPICS
)
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@instance_options
@click.option("--plan", type=click.Path(path_type=Path), help="The plan whose exported benchmark wrote FILES.")
@click.option("--calibration", metavar="FILE", help="An earlier calibration.json to add these measurements to.")
@click.option("--from-scratch", is_flag=True, help="Fit every parameter anew, without the shipped calibration.")
@seed_option
@out_option
@json_option
def command(files: tuple[Path, ...], out: Path, as_json: bool, **options: Any) -> None:
    """Adjust the predictions to your measurements.

    FILES are CSV files with a measured instance or fleet in each row, or a benchmark client's results. For a client's
    results, give the --plan that was exported, or the layout of the one instance. One row already helps.
    Writes calibration.json, which --calibration takes.

    \b
    Examples:
      moeplan calibrate measured.csv
      moeplan calibrate --plan moeplan-out/plan.json benchmark.jsonl
      moeplan calibrate bench.jsonl --model deepseek-v3 --gpu h200 --phase aggregated --gpus 8 --attention-tp 8 --ep 1
    """
    from moeplan.api.calibrate import calibrate

    with progress_bar("fits") as progress, warnings.catch_warnings():
        if not as_json:  # it heads the output instead
            warnings.filterwarnings("ignore", ".* measurements are far outside")
        result = calibrate(files, progress=progress, **options)
    result.save(out)
    if as_json:
        click.echo(result.to_json().rstrip())
        return
    if result._surprise:
        click.echo(f"{click.wrap_text(result._surprise, WIDTH)}\n")
    errors = [[name, f"{error:.1%}"] for name, error in zip(("before", "after"), result._errors, strict=True)]
    click.echo(table([[f"{result._rows:,} rows", "Median error"], *errors]))
    click.echo("\nThe fit saw these rows, so other layouts will be further off; `moeplan validate` checks those.")
    for (gpu, engine), phases in result._moved.items():
        instances = f"{' and '.join(phases)} instances on {gpu} with {engine}"
        click.echo(wrapped(f"It changes the predictions for {instances}."))
    click.echo("No others change. Those for the measured model, layout and batch change the most.")
    click.echo(f"Wrote {out / 'calibration.json'}; give it to --calibration.")
