"""`moeplan optimize`."""

from pathlib import Path
from typing import Any

import click

from moeplan.cli.common import json_option, out_option, progress_bar
from moeplan.cli.options import problem_options


@click.command("optimize")
@problem_options
@click.option("--price", type=float, help="Price of one GPU for an hour; shows the cost per million tokens.")
@click.option(
    "--storage", metavar="URL", help="Keep the study in a journal file or at postgresql://..., to resume or share."
)
@click.option("--study", metavar="NAME", help="The study's name there.  [default: derived from the problem]")
@out_option
@json_option
def command(config: str | None, out: Path, as_json: bool, **flags: Any) -> None:
    """Find the plan with the most throughput at a promised speed.

    Writes plan.json, front.csv, the expert placements and report.html.

    \b
    Examples:
      moeplan optimize --slo 20tps --gpus 226
      moeplan optimize --slo 20tps --demand 500 --survive 1
      moeplan optimize --slo 25ms --ttft 2s --nodes 18 --gpu gb200 --loads recorded.pt
      moeplan optimize --slo none --gpus 64 --prefer peak --price 2
    """
    from moeplan.api.optimize import optimize
    from moeplan.cli.summary import show
    from moeplan.documents.problem import Problem
    from moeplan.documents.problem_file import config_files, merged_options

    problem = Problem(**merged_options(config, flags))
    with progress_bar("trials") as progress:
        plan = optimize(problem, progress=progress)
    plan._inputs += config_files(config)
    plan.save(out)
    show(plan, out, as_json)
