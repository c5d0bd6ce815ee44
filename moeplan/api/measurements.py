"""Gathers measurements for `validate` and `calibrate`, from tables of points or fleets and from benchmark results."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from costmodel.errors import InputError, warn
from costmodel.roles import DECODE
from moeplan.api.benchmark_rows import benchmark_rows, planned_row
from moeplan.api.rows import FRAME, as_fleets, as_points, rows_with_a_cache, warn_of_other_caches
from moeplan.documents.plan import PlanDocument
from moeplan.files.points import FLEETS, POINTS, holds_fleets
from moeplan.files.results.reader import holds_results, read_bench_results
from moeplan.files.text import read_text
from studies.calibration.data import Row
from studies.points import Point

Measurements = str | Path | pl.DataFrame | Sequence[str | Path | pl.DataFrame]


def sources(measurements: Measurements) -> list[Path | pl.DataFrame]:
    given: Sequence[Any] = measurements if isinstance(measurements, list | tuple) else [measurements]
    if not given or not all(isinstance(source, str | Path | pl.DataFrame) for source in given):
        raise InputError(f"the measurements are {measurements!r:.60}. Give a path, a polars frame, or a list of them.")
    return [source if isinstance(source, pl.DataFrame) else Path(source) for source in given]


def read_measurements(
    sources: Sequence[Path | pl.DataFrame], layout: Mapping[str, Any], plan: PlanDocument | None = None
) -> list[Row]:
    """`plan`, or else `layout`, describes what a benchmark ran against. `layout` also fills the blanks of a table."""
    rows = [row for source in sources for row in _read(source, layout, plan)]
    warn_of_other_caches(row if isinstance(row, Point) else row.decode for row in rows)
    return rows


def _read(source: Path | pl.DataFrame, layout: Mapping[str, Any], plan: PlanDocument | None) -> list[Row]:
    path = source if isinstance(source, Path) else Path(FRAME)
    content = read_text(source) if isinstance(source, Path) else ",".join(source.columns)
    parsed: Sequence[tuple[str, Row | str]]
    if holds_results(content):
        if plan:
            return [planned_row(plan, run) for run in read_bench_results(path)]
        runs = as_points(benchmark_rows(path, layout), measured=True)
        parsed = [(id_, run if isinstance(run, str) else _with_the_engines_cache(run)) for id_, run in runs]
    elif holds_fleets(content):
        parsed = as_fleets(rows_with_a_cache(source, layout, FLEETS, measured=True), measured=True)
        if open_loop := [(id_, row) for id_, row in parsed if row == "concurrency is missing."]:
            warn(f"{path}: left out {len(open_loop):,} rows without a concurrency; only closed loops are modelled.")
            parsed = [entry for entry in parsed if entry not in open_loop]
    else:
        parsed = as_points(rows_with_a_cache(source, layout, POINTS, measured=True), measured=True)
    for id_, row in parsed:
        if isinstance(row, str):
            raise InputError(f"{path}, row {id_}: {row}")
    rows = [row for _, row in parsed if not isinstance(row, str)]
    if not rows:
        raise InputError(f"{path} has no row that moeplan can model. Give other measurements.")
    if odd := [row.id for row in rows if isinstance(row, Point) and _contradicts_itself(row)]:
        warn(f"{path}, row {odd[0]}: batch_per_gpu over tpot_ms is far from tok_s_per_gpu. Only tpot_ms is used.")
    return rows


def _with_the_engines_cache(run: Point) -> Point:
    """A server that was given no cache dtype has the checkpoint's, or else BF16."""
    return run if run.kv_dtype or run.model.kv_dtype else run.replace(cache_as_planned=True)


def _contradicts_itself(p: Point) -> bool:
    if not (p.role is DECODE and p.batch_per_gpu and p.tpot_ms and p.tok_s_per_gpu):
        return False
    return not 0.5 < p.batch_per_gpu / p.tpot_ms * 1e3 / p.tok_s_per_gpu < 2
