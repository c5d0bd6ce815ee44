"""`moeplan pick`."""

from pathlib import Path

import click

from moeplan.cli.common import json_option, out_option


@click.command("pick")
@click.argument("path", metavar="PLAN", type=click.Path(path_type=Path))
@click.argument("choice")
@out_option
@json_option
def command(path: Path, choice: str, out: Path, as_json: bool) -> None:
    """Make a whole plan of one fleet on a plan's front or shortlist.

    PLAN is a plan.json or its folder. CHOICE is a label of its shortlist, or the number of a point in front.csv.
    Writes what `optimize` does.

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
    show(plan, out, as_json)
