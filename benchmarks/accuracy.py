"""Error on measurements that the fit did not see: python benchmarks/accuracy.py DATA"""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import click
import numpy as np
from public_rows import public_rows

from costmodel import catalog
from costmodel.arrays import Flags, Ints
from moeplan.cli.common import table
from moeplan.cli.validate import accuracy_table
from moeplan.documents.versions import json_by_rows
from studies.calibration import profiles, validation
from studies.calibration.data import Data
from studies.calibration.profiles import Fold
from studies.calibration.training import Trainer, timed_parameters
from studies.calibration.validation import SURE, Predictions
from studies.points import Point

DRAWS = 12  # of the rows that are given to `calibrate`, for each origin
MOST_CHECKED = 60  # of an origin's other rows, in each draw


def refits(trainer: Trainer, fold_of: Ints) -> list[Fold]:
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        return list(pool.map(partial(profiles.refit, trainer), [fold_of == fold for fold in np.unique(fold_of)]))


def by_origin(title: str, result: Predictions, rows: Flags) -> None:
    """Prints each origin's figures, and then those with origins weighed alike."""
    origins = result.by_origin(rows)
    widths = np.diff(result.interval, axis=0)[0] / 2
    click.echo(accuracy_table(f"{title}, each origin left out", origins))
    biases = np.log1p([origin.bias for origin in origins])
    width = np.median([np.median(widths[rows & (result.data.origins == origin.group)]) for origin in origins])
    error = np.mean([origin.median_error for origin in origins])
    coverage = np.mean([origin.coverage for origin in origins])
    click.echo(
        f"Over {len(origins)} origins: mean of the median errors {error:.1%}; "
        f"bias {np.expm1(biases.mean()):+.1%} in the mean and {np.expm1(np.median(biases)):+.1%} in the median; "
        f"{coverage:.0%} in the interval, a factor of {np.exp(width):.2f} each way\n"
    )


def pairs(title: str, result: Predictions) -> None:
    chances, right = np.array(result.ranked_pairs()).T
    origins = result.data.origins[[first for first, _ in result.chances]]
    sure = chances >= SURE
    alike = np.mean([right[sure & (origins == origin)].mean() for origin in set(origins[sure])])
    click.echo(
        f"{title}: {right.sum():,.0f} of {len(right):,} ranked rightly; "
        f"of the {sure.sum():,} called {SURE:.0%} certain, {right[sure].mean():.0%}, "
        f"or {alike:.0%} with origins weighed alike"
    )


def same_load(point: Point) -> object:
    """Other layouts of one model under the same traffic per GPU."""
    return (
        point.layout[:4],
        point.expert_dtype,
        point.input_len,
        point.context,
        point.batch_per_gpu,
        point.tokens_per_gpu,
    )


def calibrated(data: Data, fitted: list[Fold], count: int, is_checked: Callable[[Point, Point], bool]) -> list[str]:
    """Gives `calibrate` so many rows of one layout of a left-out origin, and predicts some of its other rows."""
    rng = np.random.default_rng(0)
    by_origin = []
    for left_out, profile in fitted:
        points = [data.points[i] for i in np.flatnonzero(left_out & ~data.of_fleet & data.absolute)]
        draws = []
        for first in rng.permutation(len(points)):
            shuffled = [points[i] for i in rng.permutation(len(points)) if i != first]
            given = [points[first], *[p for p in shuffled if _same_layout(p, points[first])][: count - 1]]
            checked = [p for p in shuffled if is_checked(p, given[0]) and p not in given][:MOST_CHECKED]
            if len(given) == count and checked:
                both = profile, profiles.calibrate(Data(given), profile)
                predictions = (validation.with_profile(Data(checked), either, lambda _: None) for either in both)
                before, after = (prediction.accuracy()[0] for prediction in predictions)
                draws.append((before.median_error, after.median_error, after.coverage))
            if len(draws) == DRAWS:
                break
        if draws:
            before, after, coverage = np.array(draws).T
            by_origin.append((np.median(before), np.median(after), coverage.mean()))
    return [str(len(by_origin)), *(f"{figure:.1%}" for figure in np.mean(by_origin, axis=0))]


def _same_layout(one: Point, other: Point) -> bool:
    def layout(point: Point) -> object:
        return point.layout, point.expert_dtype, point.draft_tokens or 0, point.a2a_library, point.microbatches

    return layout(one) == layout(other)


def _other_layout(one: Point, other: Point) -> bool:
    return one.layout[:4] == other.layout[:4] and not _same_layout(one, other)


def _other_model(one: Point, other: Point) -> bool:
    return one.layout[1:4] == other.layout[1:4] and one.model != other.model


def timed_kernels(data: Data) -> None:
    """The shipped coefficients' factor on each parameter whose kernels were timed, over all measured systems."""
    factors = defaultdict(list)
    for system in (batch.system.replace(profile=catalog.profile()) for batch in data.batches):
        for name in timed_parameters(system):
            factors[name].append(getattr(system.parameters, name))
    rows = [[name, f"{min(values):.2f}", f"{max(values):.2f}"] for name, values in factors.items()]
    click.echo(table([["Factor on a timed kernel", "Least", "Most"], *rows]) + "\n")


def report(data: Data, fitted: list[Fold]) -> None:
    result = validation.cross_validate(data, fitted)
    by_origin("Instances", result, ~data.of_fleet)
    by_origin("Fleets' throughput", result, data.figures == "output_tok_s")
    by_origin("Fleets' TPOT", result, data.of_fleet & (data.figures == "tpot_ms"))
    twofold = np.mean(np.abs(result.too_fast[data.queued]) <= np.log(2))
    click.echo(f"Fleets' TTFT within twofold: {twofold:.0%}")
    pairs("Pairs that differ in one choice", result)
    pairs("Pairs of layouts under the same load", validation.cross_validate(data, fitted, same_load))
    cases = {
        "One row of that layout": (1, _same_layout),
        "Three rows of that layout": (3, _same_layout),
        "One row of another layout": (1, _other_layout),
        "Three rows of another layout": (3, _other_layout),
        "Three rows of another model": (3, _other_model),
    }
    lines = [[name, *calibrated(data, fitted, *case)] for name, case in cases.items()]
    click.echo("\n" + table([["Given to calibrate", "Origins", "Error before", "After", "In 80% interval"], *lines]))


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--without-inferencex", type=click.Path(path_type=Path), help="Write that profile here, for promise.py.")
def main(folder: Path, without_inferencex: Path | None) -> None:
    data = public_rows(folder)
    trainer = Trainer(data)
    timed_kernels(data)
    fitted = list(profiles.with_errors_of_others(data, refits(trainer, validation.folds(data, "origin"))))
    if without_inferencex:
        profile = next(profile for rows, profile in fitted if data.origins[rows][0] == "inferencex")
        without_inferencex.write_text(json_by_rows(profile.model_dump(mode="json")), "utf-8")
    report(data, fitted)


if __name__ == "__main__":
    main()
