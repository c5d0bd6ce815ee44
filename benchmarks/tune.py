"""How well `tune` chooses: python benchmarks/tune.py [DATA]. Without DATA, only the simulated clusters are run."""

import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import click
import numpy as np
from accuracy import refits
from public_rows import public_rows
from tuning import clusters, tables

import moeplan
from moeplan.cli.common import table
from studies.calibration import profiles, validation
from studies.calibration.training import Trainer


def measured_tables(folder: Path, pool: Executor) -> None:
    data = public_rows(folder)
    folds = profiles.with_errors_of_others(data, refits(Trainer(data), validation.folds(data, "origin")))
    without = {data.origins[rows][0]: profile for rows, profile in folds}
    questions = list(tables.questions(data))
    scores = list(pool.map(tables.scores, questions, [without[question.origin] for question in questions]))
    for name, of_fleets in (("Instances", False), ("Fleets", True)):
        of_kind = [score for score, question in zip(scores, questions, strict=True) if question.of_fleets == of_fleets]
        title = f"{name}: {len(of_kind) // len(tables.SLO_QUANTILES)} tables, {len(of_kind)} questions"
        means = {method: np.mean([score[method] for score in of_kind], axis=0) for method in of_kind[0]}
        rows = [[method, *(f"{mean:.2f}" for mean in after)] for method, after in means.items()]
        click.echo(table([[title, *(f"After {steps}" for steps in tables.STEPS)], *rows]) + "\n")


def simulated_clusters(seeds: range, pool: Executor) -> None:
    outcomes = clusters.Outcome(*np.array(list(pool.map(clusters.tuned, seeds))).T)
    rows = [[f"{len(seeds)} simulated clusters", "Mean", "Median", "Worst", "On target"]]
    for when, shares, figures in (
        ("the model alone", outcomes.share_before, outcomes.figure_before),
        ("tuned", outcomes.share_after, outcomes.figure_after),
    ):
        errors = np.abs(figures - 1)
        share_figures = (shares.mean(), np.median(shares), shares.min())
        error_figures = (errors.mean(), np.median(errors), errors.max())
        rows.append(
            [f"Share of the best plan, {when}", *(f"{value:.1%}" for value in share_figures), (shares >= 0.96).sum()]
        )
        rows.append(
            [f"Error of its figure, {when}", *(f"{value:.1%}" for value in error_figures), (errors <= 0.07).sum()]
        )
    click.echo(table(rows))
    click.echo(
        f"{outcomes.is_in_interval.sum():.0f} tuned plans deliver within their interval. They took "
        f"{outcomes.benchmarks.mean():.1f} benchmarks in the mean, of up to {outcomes.most_gpus.max():.0f} GPUs.\n"
    )


def choosing() -> None:
    """Prints how long `tune` takes before each benchmark of the headline plan."""
    rng = np.random.default_rng(0)
    problem = moeplan.Problem(**clusters.PROBLEMS[0])
    cluster = clusters.Cluster.drawn_around(problem.gpu_spec(), rng)
    with tempfile.TemporaryDirectory() as out:
        seconds = []
        results = ()
        while True:
            start = time.perf_counter()
            tuning = moeplan.tune(problem, out=out, results=results)
            seconds.append(time.perf_counter() - start)
            if tuning.done:
                break
            folder = Path(tuning.benchmarks[-1].folder)
            cluster.measure(folder, rng)
            results = folder / "measured.csv"
    steps = ", ".join(f"{step_s:.1f}" for step_s in seconds[:-1])
    click.echo(f"Seconds to take a result, plan again, choose a benchmark and write its files: {steps}")


@click.command(help=__doc__)
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--clusters", "count", default=20, show_default=True)
def main(folder: Path | None, count: int) -> None:
    choosing()
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        simulated_clusters(range(count), pool)
        if folder:
            measured_tables(folder, pool)


if __name__ == "__main__":
    main()
