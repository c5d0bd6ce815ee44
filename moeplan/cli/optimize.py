"""`moeplan optimize`."""

from pathlib import Path
from typing import Any

import click

from moeplan.cli.common import json_option, out_option, progress_bar, verbose_option
from moeplan.cli.help import Command
from moeplan.cli.options import PROBLEM_TOPICS, price_option, problem_options, storage_options


@click.command("optimize", cls=Command, first=("slo", "gpus", "demand", "model", "gpu"), topics=PROBLEM_TOPICS)
@problem_options
@price_option
@storage_options
@out_option
@json_option
@verbose_option
def command(config: str | None, out: Path, as_json: bool, verbose: bool, **flags: Any) -> None:
    """Find the best way to serve a model at a given speed per user.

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
    show(plan, out, as_json, verbose)
