"""How often `audit`'s advice is right, on pairs of layouts that one cluster measured: python benchmarks/audit.py DATA

Given one row of a pair, the model learns from it as `audit` does, and predicts the other. A change is advised where the
other is predicted to be 2% faster than the measured one's own prediction. The pair's origin is left out of the fit.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from accuracy import refits, same_load
from public_rows import public_rows

from costmodel.calibration.profile import Profile
from moeplan.cli.common import table
from studies.advice import LEAST_GAIN
from studies.calibration import profiles, validation
from studies.calibration.data import Data
from studies.calibration.training import Trainer
from studies.calibration.validation import SURE, PairKey


class Case(NamedTuple):
    origin: str
    predicted_gain: float  # in logs
    chance: float
    real_gain: float


def cases(data: Data, prior: Profile, key: PairKey) -> Iterator[Case]:
    """Each clear pair, from either side."""
    for first, second in validation.clear_pairs(data, key):
        for today, other in ((first, second), (second, first)):
            rows = [data.points[today], data.points[other]]
            learnt = prior if rows[0].ratio_only else profiles.calibrate(Data(rows[:1]), prior)
            pair = Data(rows)
            result = validation.with_profile(pair, learnt, lambda _: True)
            sign = -1 if pair.timed[0] else 1
            predicted_gain = sign * np.log(result.predicted[1] / result.predicted[0])
            real_gain = sign * np.log(pair.measured[1] / pair.measured[0])
            yield Case(rows[0].origin, predicted_gain, 1 - result.chances[0, 1], real_gain)


def row(title: str, found: list[Case]) -> list[str]:
    advised = [case for case in found if case.predicted_gain >= np.log1p(LEAST_GAIN)]
    sure = [case for case in advised if case.chance >= SURE]
    origins = {case.origin for case in advised}
    alike = np.mean([np.mean([case.real_gain > 0 for case in advised if case.origin == origin]) for origin in origins])

    def right(some: list[Case]) -> str:
        return f"{sum(case.real_gain > 0 for case in some):,} of {len(some):,}"

    error = np.median([abs(case.predicted_gain - case.real_gain) for case in advised])
    return [title, f"{len(found) // 2:,}", right(advised), f"{alike:.0%}", right(sure), f"{np.expm1(error):.0%}"]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    data = public_rows(folder)
    folds = list(profiles.with_errors_of_others(data, refits(Trainer(data), validation.folds(data, "origin"))))
    keys: dict[str, PairKey] = {"Marked as differing in one choice": lambda p: p.pair, "Under one load": same_load}
    rows = [
        row(title, [case for left_out, prior in folds for case in cases(data.subset(left_out), prior, key)])
        for title, key in keys.items()
    ]
    heading = [
        "Pairs",
        "",
        "Advised and faster",
        "With origins alike",
        f"Called {SURE:.0%} certain",
        "Error of the gain",
    ]
    click.echo(table([heading, *rows]))


if __name__ == "__main__":
    main()
