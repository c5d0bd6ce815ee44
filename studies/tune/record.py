"""What a tuned plan keeps of its benchmarks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from costmodel.roles import ROLES
from costmodel.specs import Spec
from studies.pools import MeasuredPool
from studies.tune.benchmark import LAYOUT, Benchmark, Figures

NEAR_BATCH = 1.1  # a batch so little outside the measured ones still counts as measured


class Standing(Spec):
    """The plan at one moment."""

    after: int  # the number of the last benchmark that it had learnt from; 0 before any
    fleet: str
    gpus: int
    node_loss: float  # the share of its throughput that one lost node can cost
    tok_s: float
    tok_s_low: float
    tok_s_high: float


class Curve(Spec):
    """The predictions around one benchmark's runs. Lists are [point]."""

    benchmark: int
    field: str  # the column that rises along the curve: batch_per_gpu, tokens_per_gpu or concurrency
    loads: list[float]
    before: list[Figures]  # by the model alone
    after: list[Figures]  # with all the measurements


class TuningRecord(Spec):
    benchmarks: list[Benchmark]  # the finished ones
    standings: list[Standing]
    curves: list[Curve]


def measured_pool(
    pool: Mapping[str, Any], benchmarks: Sequence[Benchmark], fields: Sequence[str] = LAYOUT
) -> MeasuredPool | None:
    """What was measured of this pool's layout, at the nearest batch. None if no run had that layout.

    `pool` has a phase, a layout and a batch. `benchmarks` must all be for the plan's own system and traffic.
    """
    layout = {name: pool[name] for name in ("phase", *fields)}
    field = ROLES[pool["phase"]].batch_field
    runs = [
        (benchmark.number, run.columns, run.measured)
        for benchmark in benchmarks
        for run in benchmark.supporting
        if run.measured and layout.items() <= run.columns.items()
    ]
    if not runs:
        return None
    shares = np.array([columns[field] for _, columns, _ in runs]) / pool[field]
    distances = np.abs(np.log(shares))
    nearest = [run for run, distance in zip(runs, distances, strict=True) if distance == distances.min()]
    number, columns, figures = sorted(nearest, key=lambda run: run[2].tok_s_per_gpu or 0)[len(nearest) // 2]
    return MeasuredPool(
        benchmark=number,
        covers_batch=shares.min() / NEAR_BATCH <= 1 <= shares.max() * NEAR_BATCH,
        batch_per_gpu=columns.get("batch_per_gpu"),
        tokens_per_gpu=columns.get("tokens_per_gpu"),
        **figures.model_dump(exclude={"output_tok_s"}),
    )
