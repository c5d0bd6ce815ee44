"""`moeplan pick`."""

from pathlib import Path

import click

from moeplan.cli.common import json_option, out_option, verbose_option


@click.command("pick")
@click.argument("path", metavar="PLAN", type=click.Path(path_type=Path))
@click.argument("choice")
@out_option
@json_option
@verbose_option
def command(path: Path, choice: str, out: Path, as_json: bool, verbose: bool) -> None:
    """Turn one of a plan's alternatives into a plan.

    PLAN is a plan.json or its folder. CHOICE is a label of its shortlist, such as peak, or the number of a point in
    front.csv. `optimize --verbose` and report.html show both. It writes the same files as `optimize`.

    \b
    Examples:
      moeplan pick moeplan-out 7 --out faster
      moeplan pick moeplan-out peak --out peak
    """
    from moeplan.api.pick import pick
    from moeplan.cli.summary import show
    from moeplan.documents.problem_file import config_files

    plan = pick(path, choice)
    plan._inputs += config_files(path)
    plan.save(out)
    show(plan, out, as_json, verbose)
