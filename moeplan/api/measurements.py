"""Gathers measurements for `validate` and `calibrate`, from tables of points or fleets and from benchmark results."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from costmodel import catalog
from costmodel.errors import InputError, InputWarning
from costmodel.layout import FIELDS
from costmodel.roles import AGGREGATED, MODES, ROLES
from moeplan.api.rows import DEFAULTS, FRAME, as_fleets, as_points, table_rows
from moeplan.documents import tasks
from moeplan.documents.plan import PlanDocument
from moeplan.files.points import FLEETS, POINTS, holds_fleets
from moeplan.files.results.reader import BenchResult, holds_results, read_bench_results
from moeplan.files.text import read_text
from studies.calibration.data import Row
from studies.fleets import FleetPoint
from studies.points import Point

Measurements = str | Path | pl.DataFrame | Sequence[str | Path | pl.DataFrame]
FEWER_HITS = 0.1  # of the prompts' tokens, that are worth a warning


def sources(measurements: Measurements) -> list[Path | pl.DataFrame]:
    given: Sequence[Any] = measurements if isinstance(measurements, list | tuple) else [measurements]
    if not given or not all(isinstance(source, str | Path | pl.DataFrame) for source in given):
        raise InputError(f"the measurements are {measurements!r:.60}. Give a path, a polars frame, or a list of them.")
    return [source if isinstance(source, pl.DataFrame) else Path(source) for source in given]


def read_measurements(
    sources: Sequence[Path | pl.DataFrame], layout: Mapping[str, Any], plan: PlanDocument | None = None
) -> list[Row]:
    """`plan`, or else `layout`, describes what a benchmark ran against. `layout` also fills the blanks of a table."""
    return [row for source in sources for row in _read(source, layout, plan)]


def _read(source: Path | pl.DataFrame, layout: Mapping[str, Any], plan: PlanDocument | None) -> list[Row]:
    path, content = (source, read_text(source)) if isinstance(source, Path) else (Path(FRAME), ",".join(source.columns))
    parsed: Sequence[tuple[str, Row | str]]
    if holds_results(content):
        if plan:
            return [_planned(plan, run) for run in read_bench_results(path)]
        parsed = as_points(_benchmark_rows(path, layout), measured=True)
    elif holds_fleets(content):
        parsed = as_fleets(table_rows(source, layout, True, FLEETS), measured=True)
        if open_loop := [own for own in parsed if own[1] == "concurrency is missing."]:
            _warn(f"{path}: left out {len(open_loop):,} rows without a concurrency; only closed loops are modelled.")
            parsed = [own for own in parsed if own not in open_loop]
    else:
        parsed = as_points(table_rows(source, layout, True, POINTS), measured=True)
    for id_, row in parsed:
        if isinstance(row, str):
            raise InputError(f"{path}, row {id_}: {row}")
    if not (rows := [row for _, row in parsed if not isinstance(row, str)]):
        raise InputError(f"{path} has no row that moeplan can model. Give other measurements.")
    return rows


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=3)


def _planned(plan: PlanDocument, run: BenchResult) -> Row:
    """A run against the whole fleet, or as its tag says. A phase's largest pool stands for all of its GPUs."""
    _check_engine(run, plan.problem.engine, "Give --plan the plan that was exported.")
    systems, points, instances = tasks.systems(plan.problem), {}, {}
    one_of_each = run.tag is not None and run.tag.scope == "instance"
    run = run.as_requests_met_it() if run.tag else run.while_filled()
    traffic = {"input_len": run.input_len, "output_len": run.output_len, "cache_hit": _cache_hit(plan, run)}
    for role in MODES[plan.mode]:
        pools, system = [pool for pool in plan.pools if pool.role is role], systems[role.phase]
        if not pools:
            raise InputError(f"the plan has no {role} pool. Give --plan the plan that was exported.")
        pool = max(pools, key=lambda pool: pool.instances * pool.gpus)
        if len(pools) > 1 and not one_of_each:
            _warn(f"the plan has {len(pools)} {role} pools; the one of {pool.gpus} GPUs stands for all of them.")
        fields = {name: getattr(system, name) for name in Point.model_fields if hasattr(system, name)}
        fields |= pool.model_dump(include={*FIELDS, "accept_length"}) | traffic | {"id": run.source}
        fields["arrivals"] = "poisson" if run.paced else "staggered"
        fields |= {"accept_length": run.accept_length} if run.accept_length and pool.draft_tokens else {}
        points[role] = Point.parse(fields, run.source)
        instances[role] = 1 if one_of_each else sum(p.instances * p.gpus for p in pools) / pool.gpus
    if aggregated := points.get(AGGREGATED):
        return aggregated.replace(**_decoding(run, instances[AGGREGATED] * aggregated.gpus))
    fields = {role.phase: point for role, point in points.items()} | {f"{r}_instances": n for r, n in instances.items()}
    measured = {name: getattr(run, name) for name in FLEETS.measured} | {"concurrency": max(run.concurrency, 1.0)}
    return FleetPoint.parse(fields | measured | {"paced": run.paced}, run.source)


def _cache_hit(plan: PlanDocument, run: BenchResult) -> float:
    if run.tag is None:
        return plan.workload.cache_hit
    if run.cache_hit is None:
        return run.tag.hit
    if run.cache_hit < run.tag.hit - FEWER_HITS:
        _warn(
            f"{run.source}: {run.cache_hit:.0%} of the prompts' tokens were cached, and {run.tag.hit:.0%} should have "
            "been. The fit allows for that, but plans do not: check the router's policy, or plan with a lower hit rate."
        )
    return run.cache_hit


def _decoding(run: BenchResult, gpus: float) -> dict[str, float | None]:
    """The batch is by Little's law: requests that still wait for their first token are not in it."""
    running = run.output_tok_s * run.tpot_ms / 1e3 if run.tpot_ms else run.concurrency
    return {"tok_s_per_gpu": run.output_tok_s / gpus, "tpot_ms": run.tpot_ms, "batch_per_gpu": running / gpus}


def _benchmark_rows(path: Path, layout: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    if missing := [f"--{name}" for name in ("model", "gpu", "gpus", "phase") if name not in layout]:
        raise InputError(
            f"{path} is a benchmark result, which does not record the layout. Give {', '.join(missing)}, "
            "and --ep, --attention-tp and the rest where they are not the usual; or give --plan."
        )
    for run in read_bench_results(path):
        if run.accept_length and run.accept_length > 1 and "draft_tokens" not in layout:
            raise InputError(f"{run.source} ran with MTP, but does not record how many drafts. Give --draft-tokens.")
        prefilled = {"tok_s_per_gpu": run.output_tok_s / layout["gpus"] * run.input_len / run.output_len}
        measured = _decoding(run, layout["gpus"]) if ROLES[layout["phase"]].decodes else prefilled
        lengths = {"input_len": run.input_len, "output_len": run.output_len, "accept_length": run.accept_length}
        yield {"id": run.source, **lengths, **measured, **layout, "engine": _engine(path, run, layout.get("engine"))}


def _engine(path: Path, run: BenchResult, given: str | None) -> str:
    if given:
        _check_engine(run, given, "Drop --engine.")
        return given
    engine = run.engine or DEFAULTS["engine"]
    if run.engine_from == "client":
        _warn(f"{path} does not say which engine served it, so {engine} is assumed. If not, give --engine or --plan.")
    return engine


def _check_engine(run: BenchResult, engine: str, fix: str) -> None:
    """A `backend` may name only the protocol, so it contradicts nothing."""
    stated = run.engine if run.engine_from == "metadata" else None
    if stated in catalog.names("engines") and stated != catalog.engine(engine).name:
        raise InputError(f"{run.source} was measured on {stated}, and says nothing about {engine}. {fix}")
