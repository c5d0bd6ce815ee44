"""`moeplan validate`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from costmodel.errors import InputError
from moeplan.cli.common import echo_json, json_option, out_option, progress_bar, seed_option, table
from moeplan.cli.options import calibration_option, instance_options

if TYPE_CHECKING:
    from studies.calibration.validation import Accuracy


@click.command("validate")
@click.argument("points", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--leave-out",
    type=click.Choice(["origin", "layout", "model", "gpu", "engine"]),
    help="Cross-validate: refit from scratch without each origin, fold of layouts, model, GPU or engine.",
)
@calibration_option
@instance_options
@seed_option
@out_option
@json_option
def command(
    points: tuple[Path, ...],
    leave_out: Any,
    calibration: str | None,
    seed: int,
    out: Path,
    as_json: bool,
    **layout: Any,
) -> None:
    """Compare predictions with measurements.

    POINTS are CSV files of points or fleets, or benchmark results with their layout given. A point is scored on
    tpot_ms where it has one, else on tok_s_per_gpu. Writes validation.html and validation.csv.

    \b
    Example:
      moeplan validate measured.csv
    """
    from moeplan.api.measurements import read_measurements
    from moeplan.documents.profile import resolve_profile
    from moeplan.files.output import write_files
    from moeplan.files.tables import csv_text
    from moeplan.report import validation_report
    from optimizer.progress import reporting
    from studies.calibration import validation
    from studies.calibration.data import Data
    from studies.calibration.training import Trainer

    if leave_out and calibration:
        raise InputError("--leave-out refits from scratch, so it has no use for --calibration. Drop one of them.")
    data, profile = Data(read_measurements(points, layout)), resolve_profile(calibration)
    if leave_out:
        folds = validation.folds(data, leave_out, seed)
        with progress_bar("fits") as progress:
            fitted = reporting(validation.refits(Trainer(data), folds, profile.widths), folds.max() + 1, progress)
            result = validation.cross_validate(data, fitted)
        widths = (
            result.held_out_half_widths(profile.widths) if leave_out == "origin" else result.half_widths(profile.widths)
        )
        remark = f"Each row was predicted by a fit that saw no row of its {leave_out}."
    else:
        result = validation.with_profile(data, profile)
        widths, seen = result.half_widths(profile.widths), validation.rows_in_seen_settings(data, profile)
        remark = (
            f"The fit saw measurements of the same model, GPU, engine and phase as {seen:,} of these rows. "
            "For rows that it saw themselves, this is calibration, not validation; see --leave-out."
            if seen
            else "The fit saw no measurement with the same model, GPU, engine and phase."
        )
    rows, groups = result.rows(), result.accuracy(widths)
    write_files(out, "validate", {"validation.html": validation_report(rows), "validation.csv": csv_text(rows)}, points)
    origins, pairs = result.by_origin(widths, data.first_of_row), [right for *_, right in result.ranked_pairs()]
    if as_json:
        tables = {"groups": [g.model_dump() for g in groups], "origins": [g.model_dump() for g in origins]}
        ranked = {"compared": len(pairs), "ranked_rightly": sum(pairs)}
        echo_json({"format_version": 1, "left_out": leave_out, **tables, "pairs": ranked, "rows": rows})
        return
    click.echo(accuracy_table("Group", groups) + f"\n\n{accuracy_table('Origin', origins)}" * (len(origins) > 1))
    if pairs:
        click.echo(
            f"\nThe model names the faster row in {sum(pairs):,} of {len(pairs):,} pairs that differ by over 5%."
        )
    click.echo(f"\n{click.wrap_text(remark, 110)}\nWrote validation.html and validation.csv to {out}")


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
    return table([[title, "Rows", "Median error", "Mean error", "Too fast by", "In 80% interval"], *cells])
