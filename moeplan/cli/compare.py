"""`moeplan compare`."""

from pathlib import Path
from typing import Any

import click

from moeplan.cli.common import json_option, out_option, progress_bar, table
from moeplan.cli.options import problem_options


@click.command("compare")
@problem_options
@click.option("--price", metavar="GPU=PRICE,...", help="Price of a GPU for an hour: one for all, or one for each.")
@click.option(
    "--lower-precision/--no-lower-precision",
    default=True,
    help="Also show each in the lowest precision that it runs, but for dtypes that are given.  [default: on]",
)
@out_option
@json_option
def command(config: str | None, out: Path, as_json: bool, **flags: Any) -> None:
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
    from moeplan.api.comparison import FIRST_WINS, ranking_notes, ranking_rows
    from moeplan.documents.wording import compared_shortlists, slow_end_warning

    with progress_bar("plans") as progress:
        result = compare(config, progress=progress, **flags)
    result.save(out)
    if as_json:
        click.echo(result.to_json().rstrip())
        return
    plans, shortlists = result.plans, compared_shortlists([(plan.label, plan) for plan in result.plans])
    for plan in plans:
        if warning := slow_end_warning(plan):
            click.echo(click.wrap_text(f"{plan.label}: {warning}", 110) + "\n")
    click.echo(table(ranking_rows(result), left=2))
    for note in ranking_notes(result):
        click.echo(note)
    click.echo(f"\n{table(shortlists, left=3)}")
    for unmet in result.infeasible_rows:
        click.echo(f"{unmet.label}: {unmet.reason}")
    figures = "goodput" if any(plan.goodput for plan in plans) else "throughput"
    click.echo(f"\nPredicted {figures}. {FIRST_WINS}")
    if any(plan.extrapolations for plan in plans):
        click.echo("* has a wider interval: it is far from the measurements, or the model is known to be off there.")
    if any(not plan.problem.loads for plan in plans):
        click.echo("Expert loads are synthetic: the figures assume a placement made from your own.")
    click.echo(f"Wrote compare.json and compare.html to {out}")
