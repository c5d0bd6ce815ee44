"""`moeplan compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from moeplan.cli.common import json_option, out_option, progress_bar, table
from moeplan.cli.options import problem_options

if TYPE_CHECKING:
    from moeplan.api.plan import Plan


@click.command("compare")
@problem_options
@click.option("--price", metavar="GPU=PRICE,...", help="Price of a GPU for an hour: one for all, or one for each.")
@out_option
@json_option
def command(config: str | None, price: str | None, out: Path, as_json: bool, **flags: Any) -> None:
    """Rank GPUs, engines or models on one workload.

    Runs `optimize` for every combination of comma lists in --gpu, --engine and --model. Writes compare.json, and
    compare.html with all the fronts in one plot. Like --price, each --*-dtype takes one value, or one for each GPU.

    \b
    Examples:
      moeplan compare --slo 20tps --gpus 144 --gpu h100,h200,gb200 --price h100=2,h200=2.5,gb200=5
      moeplan compare --slo 20tps --demand 500 --gpu h200,b200 --expert-dtype b200=nvfp4 --kv-dtype fp8
    """
    from moeplan.api.compare import compare
    from moeplan.documents.problem_file import merged_options
    from moeplan.documents.versions import json_by_rows
    from moeplan.documents.wording import compared_shortlists
    from moeplan.files.output import write_files
    from moeplan.report import comparison_report

    with progress_bar("plans") as progress:
        plans, infeasible, ranked_by = compare(merged_options(config, flags), price, progress)
    document = {
        "format_version": 1,
        "ranked_by": ranked_by,
        "plans": [{"label": label} | plan.model_dump(mode="json", by_alias=True) for label, plan in plans.items()],
        "infeasible": [{"label": label, "reason": reason} for label, reason in infeasible.items()],
    }
    text, page = json_by_rows(document), comparison_report(list(plans.values()), list(plans))
    write_files(out, "compare", {"compare.json": text, "compare.html": page}, [Path(config)] if config else [])
    if as_json:
        click.echo(text.rstrip())
        return
    heading = [f"By {ranked_by}", "Experts, cache", "GPUs", "tok/s", "+/-", "tok/s/GPU", "Cost/hour", "Cost/M tokens"]
    rows = [_row(label, plan) for label, plan in plans.items()]
    click.echo(f"{table([heading, *rows], left=2)}\n\n{table(compared_shortlists(list(plans.items())), left=3)}")
    for label, reason in infeasible.items():
        click.echo(f"{label}: {reason}")
    tail = any(plan.goodput for plan in plans.values())
    figures = "goodput in the first table, and saturated peaks in the second" if tail else "saturated peaks"
    click.echo(f"\nPredicted {figures}, with 80% intervals; a rank within them is no verdict.")
    if any(plan.extrapolations for plan in plans.values()):
        click.echo("* has a wider interval: it is far from the measurements, or the model is known to be off there.")
    if any(not plan.problem.loads for plan in plans.values()):
        click.echo("Expert loads are synthetic: the figures assume a placement made from your own.")
    click.echo(f"Wrote compare.json and compare.html to {out}")


def _row(label: str, plan: "Plan") -> list[str | float | None]:
    from moeplan.documents.wording import precision_text

    tok_s, hourly = plan.goodput.tok_s if plan.goodput else plan.tok_s, plan.cost_per_hour
    return [
        *(label + "*" * bool(plan.extrapolations), precision_text(plan), f"{plan.gpus.used:,}", f"{tok_s:,.0f}"),
        *(f"{plan.tok_s_high / plan.tok_s - 1:.0%}", f"{tok_s / plan.gpus.used:,.0f}"),
        hourly and f"{hourly:,.2f}",
        hourly and f"{hourly / (tok_s * 3600) * 1e6:.3f}",
    ]
