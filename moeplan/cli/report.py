"""`moeplan report`."""

from pathlib import Path

import click

from moeplan.cli.common import echo_json, json_option


@click.command("report")
@click.argument("plan", type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), help="Folder for report.html.  [default: the plan's]")
@json_option
def command(plan: Path, out: Path | None, as_json: bool) -> None:
    """Write a plan's report.html again.

    PLAN is a plan.json, or its folder. The report is one file that works offline.

    \b
    Example:
      moeplan report moeplan-out/plan.json
    """
    from moeplan.api.plan import load_plan
    from moeplan.files.output import write_files
    from moeplan.report import plan_report

    out = out or (plan if plan.is_dir() else plan.parent)
    write_files(out, "report", {"report.html": plan_report(load_plan(plan))}, [plan])
    if as_json:
        echo_json({"format_version": 1, "report": str(out / "report.html")})
    else:
        click.echo(f"Wrote {out / 'report.html'}")
