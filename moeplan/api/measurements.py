"""Gathers measurements for `validate` and `calibrate`, from points files and from benchmark results."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from costmodel.errors import InputError
from costmodel.roles import ROLES
from moeplan.api.estimate import as_points, point_rows
from moeplan.files.bench_results import read_bench_results
from moeplan.files.text import read_text
from studies.calibration.fit import Data
from studies.points import Point


def read_measurements(paths: Sequence[Path], layout: Mapping[str, Any]) -> Data:
    """`layout` describes the instance that a benchmark ran against, and fills the blanks of a points file."""
    layout = {name: value for name, value in layout.items() if value is not None}
    points = []
    for path in paths:
        is_json = read_text(path).lstrip().startswith(("{", "["))
        rows = _benchmark_rows(path, layout) if is_json else point_rows(path, layout, measured=True)
        for id_, point in as_points(rows, measured=True):
            if not isinstance(point, Point):
                raise InputError(f"{path}, row {id_}: {point}")
            points.append(point)
    return Data(points)


def _benchmark_rows(path: Path, layout: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    if missing := [f"--{name}" for name in ("model", "gpu", "gpus", "phase") if name not in layout]:
        raise InputError(
            f"{path} is a benchmark result, which does not record the layout. Give {', '.join(missing)}, "
            "and --ep, --attention-tp and the rest where they are not the usual."
        )
    for run in read_bench_results(path):
        if run.accept_length and run.accept_length > 1 and "draft_tokens" not in layout:
            raise InputError(f"{run.source} ran with MTP, but does not record how many drafts. Give --draft-tokens.")
        tok_s_per_gpu = run.output_tok_s / layout["gpus"]
        if ROLES[layout["phase"]].sends_cache:
            measured = {"tok_s_per_gpu": tok_s_per_gpu * run.input_len / run.output_len}
        else:  # by Little's law; requests that still wait for their first token are not in the batch
            running = tok_s_per_gpu * run.tpot_ms / 1e3 if run.tpot_ms else run.concurrency / layout["gpus"]
            measured = {"tok_s_per_gpu": tok_s_per_gpu, "tpot_ms": run.tpot_ms, "batch_per_gpu": running}
        lengths = {"input_len": run.input_len, "output_len": run.output_len, "accept_length": run.accept_length}
        yield {"id": run.source, "engine": run.engine, **lengths, **measured, **layout}
