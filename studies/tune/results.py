"""Results beside their predictions: whether to believe them, and the profile that follows from them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from costmodel.calibration.error import layout_of
from costmodel.calibration.profile import FailedRun, Profile
from studies.calibration.data import Data, Row
from studies.calibration.profiles import calibrate
from studies.calibration.surprise import FAR, refuse_impossible
from studies.calibration.validation import with_profile
from studies.fleets import FleetPoint
from studies.points import Point, batches
from studies.scoring import score, score_fleets
from studies.tune.benchmark import Benchmark, Cells, Figures, Run
from studies.tune.record import Curve

RowOf = Callable[[Cells], Row]
CURVE_POINTS = 12
LEAST_WILD = math.log(1.5)  # a run that is nearer to its prediction is believed, however narrow the interval was
OUT_OF_LINE = math.log(1.3)  # a run whose error is further from the median of its sweep is not believed


def predicted(rows: Sequence[Row], profile: Profile) -> list[Figures]:
    """The predicted figures of rows that are all instances or all fleets."""
    if fleets := [row for row in rows if isinstance(row, FleetPoint)]:
        scores = [row_score.model_dump() for row_score in score_fleets(fleets, profile)]
    else:
        scores = [
            row_score.model_dump() for row_score in score([row for row in rows if isinstance(row, Point)], profile)
        ]
    return [Figures(**{name: row_score.get(name) for name in Figures.model_fields}) for row_score in scores]


def figures_of(row: Row) -> Figures:
    return Figures(**{name: getattr(row, name, None) for name in Figures.model_fields})


def with_figures(row: Row, figures: Figures) -> Row:
    return row.replace(**{name: value for name, value in figures if name in type(row).model_fields})


def measured(
    benchmark: Benchmark, results: Sequence[tuple[Cells, Figures]], row_of: RowOf, profile: Profile
) -> Benchmark:
    """The benchmark with these results. A repeat is believed, whatever it shows."""
    rows = [with_figures(row_of(cells), figures) for cells, figures in results]
    before = with_profile(Data(rows), profile)
    refuse_impossible(before)
    expected = predicted(rows, profile)
    errors = np.array([_error(prediction, figures) for prediction, (_, figures) in zip(expected, results, strict=True)])
    fast, slow = FAR * before.interval[:, before.data.first_of_row]
    wild = (errors < np.minimum(fast, -LEAST_WILD)) | (errors > np.maximum(slow, LEAST_WILD))
    if wild.mean() >= 0.5:
        wild[:] = True
    elif len(rows) >= 3:
        wild = np.abs(errors - np.median(errors)) > OUT_OF_LINE
    runs = [
        Run(columns=cells, predicted=prediction, measured=figures, wild=is_wild and not benchmark.repeats)
        for (cells, figures), prediction, is_wild in zip(results, expected, wild.tolist(), strict=True)
    ]
    return benchmark.replace(status="measured", rows=runs)


def _error(prediction: Figures, measurement: Figures) -> float:
    """The error in log time of the figure that is furthest off. TTFT is mostly queueing, so it counts only alone."""
    signs = {"tpot_ms": 1, "tok_s_per_gpu": -1, "output_tok_s": -1}
    pairs = [(sign, getattr(measurement, name), getattr(prediction, name)) for name, sign in signs.items()]
    errors = [sign * math.log(value / expected) for sign, value, expected in pairs if value and expected]
    if not errors and measurement.ttft_ms and prediction.ttft_ms:
        return math.log(measurement.ttft_ms / prediction.ttft_ms)
    return max(errors, key=abs, default=0.0)


def learnt(base: Profile, benchmarks: Sequence[Benchmark], row_of: RowOf) -> Profile:
    """`base`, with the runs that are believed and the layouts that failed."""
    runs = (run for benchmark in benchmarks for run in benchmark.trusted)
    rows = [with_figures(row_of(run.columns), run.measured) for run in runs if run.measured]
    profile = calibrate(Data(rows), base) if rows else base
    failed = [
        _failed_run(benchmark, row_of(benchmark.asked[0].columns), base)
        for benchmark in benchmarks
        if benchmark.status == "failed"
    ]
    return profile.replace(failed=(*base.failed, *failed))


def _failed_run(benchmark: Benchmark, row: Row, profile: Profile) -> FailedRun:
    """A fleet's failure is put down to its decode instance, which is usually the wider."""
    [(system, instances, _)] = batches([row.decode if isinstance(row, FleetPoint) else row], profile)
    return FailedRun(
        gpu=system.gpu.name,
        engine=system.engine.name,
        model=system.model_key,
        layout=layout_of(instances)[0].round(4).tolist(),
        out_of_memory=benchmark.ran_out_of_memory,
    )


def curves(benchmarks: Sequence[Benchmark], row_of: RowOf, before: Profile, after: Profile) -> list[Curve]:
    found = []
    for benchmark in benchmarks:
        if not benchmark.rows:
            continue
        rows = [row_of(run.columns) for run in benchmark.rows]
        field = _load_field(rows[0])
        measured = [load for row in rows if (load := getattr(row, field, None))]
        if not measured:
            continue
        loads = np.linspace(min(measured) / 2, 1.2 * max(measured), CURVE_POINTS).tolist()
        along = [rows[0].replace(**{field: max(load, 1) if field == "concurrency" else load}) for load in loads]
        lines = {"before": predicted(along, before), "after": predicted(along, after)}
        found.append(Curve(benchmark=benchmark.number, field=field, loads=loads, **lines))
    return found


def _load_field(row: Row) -> str:
    return "concurrency" if isinstance(row, FleetPoint) else row.role.batch_field
