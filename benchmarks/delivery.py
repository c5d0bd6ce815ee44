"""Whether generated problems' plans deliver what they promise: python benchmarks/delivery.py

Each plan is replayed with another seed than its own, and so is one point of its front, through `pick`. Both are
exported, the plan for every target, which must change nothing in them. Exits with 1 if one falls short.
"""

import re
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import problems

import moeplan
from moeplan.api.export import TARGETS
from moeplan.documents.wording import fleet_text
from optimizer.promise import SERVED_SHARE

TOLERANCE = 0.03
SEED = 99


class Checked(NamedTuple):
    saturation: float  # in replay, over the plan's figure
    point_saturation: float  # the same for a point of its front
    attainment: float | None  # in replay at the demand or the goodput, over the promised share; 0 if the queue grows
    exported_as_planned: bool

    @property
    def passes(self) -> bool:
        saturates = abs(self.saturation - 1) <= TOLERANCE and abs(self.point_saturation - 1) <= TOLERANCE
        return saturates and self.exported_as_planned and (self.attainment is None or self.attainment >= 1)


def check(plan: moeplan.Plan) -> Checked:
    replayed = moeplan.replay(plan, seed=SEED, search=False)

    attainment = None
    if plan.goodput or (plan.sizing and plan.problem.headroom != 0):
        promised = plan.problem.attain or SERVED_SHARE * (1 - (plan.idle_slo_misses or 0))
        attainment = replayed.slo_attainment / promised if replayed.stable else 0.0

    number = int(np.random.default_rng(round(plan.tok_s)).integers(len(plan.points)))
    picked = moeplan.pick(plan, number)
    point_rate = moeplan.replay(picked, requests=100, seed=SEED, search=False).saturated_rate
    point_saturation = point_rate * plan.workload.output_len / plan.points[number].tok_s
    notes = [*_export_notes(plan), *moeplan.export(picked).notes]
    changed = [note for note in notes if "do not hold" in note]
    saturation = replayed.saturated_rate / plan.requests_per_s
    return Checked(saturation, point_saturation, attainment, not changed)


def _export_notes(plan: moeplan.Plan) -> list[str]:
    """The notes of every target that runs the planned release. All but the scripts may refuse a plan, with advice."""
    scripts = moeplan.export(plan)
    notes = list(scripts.notes)
    for target in TARGETS:
        try:
            exported = moeplan.export(plan, target=target)
            if exported.engine_version == scripts.engine_version:
                notes += exported.notes
        except moeplan.InputError as refusal:
            if not re.search("--target|--max-instance-gpus|--image", str(refusal)):
                raise
    return notes


def attempt(seed: int, traces: list[Path]) -> tuple[Checked, float] | None:
    """Plans and checks one problem, with the CPU seconds that planning took. None if the problem has no plan."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        options = problems.problem(seed, Path(folder), traces)
        start_s = time.process_time()
        try:
            plan = moeplan.optimize(moeplan.Problem(**options))
        except moeplan.Infeasible as reason:
            click.echo(f"{seed} no plan | {problems.flags(options)} | {str(reason).splitlines()[0]}")
            return None
        seconds = time.process_time() - start_s
        try:
            checked = check(plan)
        except (moeplan.Infeasible, moeplan.InputError) as refusal:
            click.echo(f"{seed} refused: {refusal}")
            checked = Checked(0.0, 0.0, None, False)
    figures = " ".join("-" if figure is None else f"{figure:.3f}" for figure in checked)
    verdict = "ok" if checked.passes else "FAILS"
    click.echo(f"{seed} {verdict} {figures} {seconds:.0f}s | {problems.flags(options)} | {fleet_text(plan.pools)}")
    return checked, seconds


@click.command(help=__doc__)
@click.option("--problems", "count", default=200, show_default=True)
@click.option("--first", default=0, help="The first problem's seed.")
@click.option("--traces", type=click.Path(exists=True, path_type=Path), help="A folder of recorded traces to use too.")
def main(count: int, first: int, traces: Path | None) -> None:
    with ProcessPoolExecutor() as pool:
        results = pool.map(partial(attempt, traces=problems.recorded_traces(traces)), range(first, first + count))
        timed = [result for result in results if result]
    plans = [checked for checked, _ in timed]
    click.echo(f"\n{len(plans)} of {count} problems have a plan.")
    for name in ("saturation", "point_saturation"):
        errors = np.array([getattr(plan, name) - 1 for plan in plans])
        within = np.sum(abs(errors) <= TOLERANCE)
        click.echo(f"{name}: {within} within {TOLERANCE:.0%}, from {errors.min():+.1%} to {errors.max():+.1%}")
    attained = [plan.attainment for plan in plans if plan.attainment is not None]
    click.echo(f"{sum(share >= 1 for share in attained)} of {len(attained)} serve their demand or goodput")
    click.echo(f"{sum(plan.exported_as_planned for plan in plans)} are exported as they were planned")
    for name, of_kind in (("for a share", True), ("for the mean", False)):
        seconds = [seconds for plan, seconds in timed if (plan.attainment is not None) == of_kind]
        if seconds:
            click.echo(f"CPU seconds {name}: median {np.median(seconds):.1f}, most {max(seconds):.0f}")
    sys.exit(not all(plan.passes for plan in plans))


if __name__ == "__main__":
    main()
