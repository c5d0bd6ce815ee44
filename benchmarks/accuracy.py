"""Error on measurements that the fit did not see: python benchmarks/accuracy.py FOLDER_OF_SERVING_CSVS"""

from collections import defaultdict
from pathlib import Path

import click
import numpy as np

from costmodel import catalog
from costmodel.arrays import Floats
from moeplan.api.measurements import read_measurements
from moeplan.cli.common import table
from studies.calibration import validation
from studies.calibration.fit import Data
from studies.calibration.profiles import calibrate


def show(title: str, result: validation.Predictions, half_widths: Floats) -> None:
    rows = [
        [g.group, g.rows, f"{g.median_error:.1%}", f"{g.mean_error:.1%}", f"{g.coverage:.0%}"]
        for g in result.accuracy(half_widths)
    ]
    click.echo(table([[title, "Rows", "Median", "Mean", "In interval"], *rows]) + "\n")


def three_rows(data: Data) -> None:
    """For each left-out layout of six rows or more: calibrate on three at random, and predict the others."""
    rng, errors = np.random.default_rng(0), defaultdict(list)
    for rows, profile in validation.refits(data, validation.folds(data, "layout")):
        layouts = defaultdict(list)
        for row in np.flatnonzero(rows):
            layouts[data.points[row].layout].append(data.points[row])
        for points in (points for points in layouts.values() if len(points) >= 6):
            shuffled = [points[i] for i in rng.permutation(len(points))]
            others = Data(shuffled[3:])
            for name, own in (("before", profile), ("after", calibrate(Data(shuffled[:3]), profile))):
                errors[name].append(np.abs(others.predict(own.coefficients) / others.measured - 1))
    before, after = (np.median(np.concatenate(errors[name])) for name in ("before", "after"))
    better = sum(np.median(a) < np.median(b) for a, b in zip(errors["after"], errors["before"], strict=True))
    click.echo(f"Three rows: median error {before:.1%} to {after:.1%}; better in {better} of {len(errors['after'])}")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--seeds", default="0", show_default=True, help="Random splits of the layouts into folds, as a comma list."
)
def main(folder: Path, seeds: str) -> None:
    data, widths = read_measurements(sorted(folder.glob("*.csv")), {}), catalog.profile().widths
    untuned = validation.with_profile(data, catalog.profile().replace(coefficients={}))
    show("No end-to-end fit", untuned, untuned.half_widths(widths))
    for seed in map(int, seeds.split(",")):
        result = validation.cross_validate(data, validation.folds(data, "layout", seed))
        show(f"Layouts left out, seed {seed}", result, result.held_out_half_widths(widths))
    for left_out in ("model", "gpu", "engine"):
        result = validation.cross_validate(data, validation.folds(data, left_out))
        show(f"Each {left_out} left out", result, result.half_widths(widths))
    three_rows(data)


if __name__ == "__main__":
    main()
