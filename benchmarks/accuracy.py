"""Error on measurements that the fit did not see: python benchmarks/accuracy.py DATA"""

from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import click
import numpy as np
from public_rows import public_rows

from costmodel import catalog
from costmodel.arrays import Flags, Ints
from costmodel.calibration.profile import Profile
from moeplan.cli.common import table
from moeplan.cli.validate import accuracy_table
from studies.calibration import validation
from studies.calibration.data import Data
from studies.calibration.profiles import calibrate
from studies.calibration.training import Trainer, timed_parameters
from studies.calibration.validation import FLEET_GROUPS, Accuracy, Predictions

Fitted = list[tuple[Flags, Profile]]
DRAWS = 5  # of three rows, for each origin


def refits(trainer: Trainer, fold_of: Ints) -> Fitted:
    refit = partial(validation.refit, trainer, catalog.profile().widths)
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        return list(pool.map(refit, [fold_of == fold for fold in np.unique(fold_of)]))


def origins(data: Data, fitted: Fitted) -> None:
    result = validation.cross_validate(data, fitted)
    each = result.by_origin(result.held_out_half_widths(catalog.profile().widths), ~data.of_fleet)
    means = {
        name: np.mean([getattr(a, name) for a in each]) for name in ("median_error", "mean_error", "bias", "coverage")
    }
    mean = Accuracy(group="mean over origins", rows=sum(a.rows for a in each), **means)
    click.echo(accuracy_table("Instances, each origin left out", [*each, mean]))
    pairs = [right for *_, right in result.ranked_pairs()]
    click.echo(f"Pairs that differ by over 5%, ranked rightly: {sum(pairs)} of {len(pairs)}, {np.mean(pairs):.0%}")
    click.echo(f"Fleets, each origin left out: {fleets(result)}\n")


def fleets(result: Predictions) -> str:
    data, errors = result.data, np.abs(result.predicted / result.data.measured - 1)
    tok_s, tpot, ttft = (data.of_fleet & (data.figures == name) for name in FLEET_GROUPS)
    twofold = np.mean(np.abs(result.too_fast[ttft]) <= np.log(2))
    inside = result.summary("", tok_s, result.half_widths(catalog.profile().widths)).coverage
    return (
        f"throughput {np.median(errors[tok_s]):.1%} ({inside:.0%} in the interval), "
        f"TPOT {np.median(errors[tpot]):.1%}, TTFT within twofold {twofold:.0%}"
    )


def three_rows(data: Data, fitted: Fitted) -> None:
    """For each left-out origin of six instances or more: calibrate on three at random, and predict the others."""
    rng, lines = np.random.default_rng(0), {}
    for left_out, profile in fitted:
        points = [data.points[i] for i in np.flatnonzero(left_out & ~data.of_fleet & data.absolute)]
        if len(points) < 6:
            continue
        own, draws = Data(points), []
        for _ in range(DRAWS):
            chosen = rng.permutation(len(points)) < 3
            pulled = calibrate(Data([point for point, used in zip(points, chosen, strict=True) if used]), profile)
            before, after = (validation.with_profile(own, p) for p in (profile, pulled))
            was, now = (r.summary("", ~chosen, r.half_widths(profile.widths)) for r in (before, after))
            draws.append((was.median_error, now.median_error, now.coverage or 0.0))
        lines[points[0].origin] = np.median(draws, axis=0)
    lines["mean over origins"] = np.mean(list(lines.values()), axis=0)
    rows = [[origin, *(f"{figure:.1%}" for figure in figures)] for origin, figures in lines.items()]
    click.echo(table([["Three rows given to calibrate", "Before", "After", "In 80% interval"], *rows]) + "\n")


def layouts(trainer: Trainer, seed: int) -> None:
    """A fleet is left out together with the instances of its decode layout."""
    data = trainer.data
    result = validation.cross_validate(data, refits(trainer, validation.folds(data, "layout", seed)))
    click.echo(f"Layouts left out, seed {seed}: serving/ {serving(result):.1%}; fleets: {fleets(result)}")


def serving(result: Predictions) -> float:
    """The median error on the rows of serving/, whose sources are InferenceX or a repository."""
    data = result.data
    own = ~data.of_fleet & ((data.origins == "inferencex") | (np.char.find(data.origins, "/") > 0))
    return float(np.median(np.abs(result.predicted / data.measured - 1)[own]))


def timed_kernels(data: Data) -> None:
    """The shipped coefficients' factor on each parameter whose kernels were timed, over all measured systems."""
    factors = defaultdict(list)
    for system in (batch.system.replace(profile=catalog.profile()) for batch in data.batches):
        for name in timed_parameters(system):
            factors[name].append(getattr(system.parameters, name))
    rows = [[name, f"{min(own):.2f}", f"{max(own):.2f}"] for name, own in factors.items()]
    click.echo(table([["Factor on a timed kernel", "Least", "Most"], *rows]) + "\n")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", default="0,1,2", show_default=True, help="Random splits of the layouts, as a comma list.")
def main(folder: Path, seeds: str) -> None:
    trainer = Trainer(data := public_rows(folder))
    timed_kernels(data)
    fitted = refits(trainer, validation.folds(data, "origin"))
    origins(data, fitted)
    three_rows(data, fitted)
    for seed in map(int, seeds.split(",")):
        layouts(trainer, seed)
    seen = validation.with_profile(data, catalog.profile())
    click.echo(f"Not left out, so no validation: serving/ {serving(seen):.1%}; fleets: {fleets(seen)}")


if __name__ == "__main__":
    main()
