"""`moeplan validate`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from moeplan.cli.common import WIDTH, json_option, out_option, progress_bar, seed_option, table
from moeplan.cli.help import Command
from moeplan.cli.options import INSTANCE_TOPICS, calibration_option, instance_options

if TYPE_CHECKING:
    from studies.calibration.validation import Accuracy


@click.command(
    "validate", cls=Command, first=("calibration", "leave_out", "model", "gpu", "engine"), topics=INSTANCE_TOPICS
)
@click.argument("points", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--leave-out",
    type=click.Choice(["origin", "layout", "model", "gpu", "engine"]),
    help="Cross-validate: predict each source, group of layouts, model, GPU or engine from a fit that leaves it out.",
)
@calibration_option
@instance_options
@seed_option
@out_option
@json_option
def command(points: tuple[Path, ...], out: Path, as_json: bool, **options: Any) -> None:
    """Compare the predictions with your measurements.

    POINTS are CSV files with a measured instance or fleet in each row, or a benchmark client's results. The options
    give what the files do not say. A row is judged by its tpot_ms, or else by its tok_s_per_gpu.
    Writes validation.html and validation.csv.

    \b
    Example:
      moeplan validate measured.csv
    """
    from moeplan.api.validate import validate

    with progress_bar("fits") as progress:
        result = validate(points, progress=progress, **options)
    result.save(out)
    if as_json:
        click.echo(result.to_json().rstrip())
        return
    click.echo(accuracy_table("Group", result.group_rows))
    if len(result.origin_rows) > 1:
        click.echo(f"\n{accuracy_table('Origin', result.origin_rows)}")
    compared = result.pairs.compared
    if compared:
        right = result.pairs.ranked_rightly
        click.echo(f"\nThe model names the faster row in {right:,} of {compared:,} pairs that differ by over 5%.")
        click.echo(
            f"It is at least 80% sure of {result.pairs.sure:,}, and right in {result.pairs.sure_and_right:,} of those."
        )
    click.echo(f"\n{click.wrap_text(result.remark, WIDTH)}\nWrote validation.html and validation.csv to {out}")


def accuracy_table(title: str, groups: Sequence[Accuracy]) -> str:
    cells = [
        [
            g.group,
            f"{g.rows:,}",
            f"{g.median_error:.1%}",
            f"{g.mean_error:.1%}",
            f"{g.bias:+.1%}",
            None if g.coverage is None else f"{g.coverage:.0%}",
        ]
        for g in groups
    ]
    return table([[title, "Rows", "Median error", "Mean error", "Predicted too fast by", "In 80% interval"], *cells])
