"""`estimate`: from rows of given instances to their scores."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from costmodel import catalog
from costmodel.errors import InputError
from costmodel.layout import FIELDS
from moeplan.documents.hardware import resolve_gpu
from moeplan.documents.profile import resolve_profile
from moeplan.files.models import resolve_model
from moeplan.files.points import read_points
from studies.explain.breakdown import breakdown
from studies.points import Point, batches
from studies.scoring import Score, score, score_batch

if TYPE_CHECKING:
    import polars as pl

DEFAULTS = {"model": "deepseek-v3", "gpu": "h800", "engine": "sglang", "phase": "decode"}
MEASURED = ("tok_s_per_gpu", "tpot_ms")
_RESOLVERS: dict[str, Callable[[str], Any]] = {"model": resolve_model, "gpu": resolve_gpu, "engine": catalog.engine}
_KEYWORDS = ("phase", "expert_dtype", "kv_dtype", "combine_dtype")


def estimate(rows: pl.DataFrame, *, calibration: str | Path | None = None) -> pl.DataFrame:
    """Score each row. The columns are those of a points file; a row that cannot be scored gets an `error`."""
    import polars as pl

    if not isinstance(rows, pl.DataFrame):
        raise InputError(f"rows must be a polars DataFrame, not {type(rows).__name__}. Wrap them in polars.DataFrame.")
    texts = ("id", "bottleneck", "reason", "extrapolation", "error")
    schema = {
        name: pl.String if name in texts else pl.Boolean if name == "fits" else pl.Float64
        for name in ("id", *Score.model_fields, "error")
    }
    return pl.DataFrame(scored_rows(rows.drop("error", strict=False).iter_rows(named=True), calibration), schema=schema)


def scored_rows(rows: Iterable[Mapping[str, Any]], calibration: str | Path | None) -> list[dict[str, Any]]:
    """In order, each a Score with its id, or an id and an error."""
    parsed = as_points(rows)
    scores = iter(score([point for _, point in parsed if isinstance(point, Point)], resolve_profile(calibration)))
    return [{"id": id_} | (next(scores).model_dump() if isinstance(p, Point) else {"error": p}) for id_, p in parsed]


def detailed(row: Mapping[str, Any], calibration: str | Path | None) -> dict[str, Any]:
    """One row's Score, with the instance as it was understood, time per operator and memory per part."""
    [(_, point)], profile = as_points([row]), resolve_profile(calibration)
    if not isinstance(point, Point):
        raise InputError(re.sub(r"\b(\w+) is missing", lambda key: f"--{key[1].replace('_', '-')} is missing", point))
    [batch] = batches([point], profile)
    system, c = batch.system, batch.candidates(batch.system)
    [own], e = score_batch(batch)
    parts = breakdown(e)
    role = system.role
    shown = [name for name, declared in FIELDS.items() if role in declared.roles]
    shown += ["accept_length", "decode_context"] * role.decodes + ["input_len", "new_len"] * role.prefills
    shown += ["output_len"] * (role.prefills and role.decodes)
    names = {"model": system.model.name, "gpu": system.gpu.name, "engine": system.engine.name, "phase": system.phase}
    dtypes = {"expert_dtype": system.precision.experts, "kv_dtype": system.kv_dtype}
    routing = "Routing is forced to be uniform." if point.balanced else "Assumes a balancer, on synthetic expert loads."
    return {
        "instance": names | dtypes | {name: round(float(c.column(name)[0]), 3) for name in shown},
        **own.model_dump(),
        **parts.model_dump(exclude={"memory_gib"}),
        "memory_parts_gib": parts.memory_gib,
        "assumptions": [routing, *filter(None, [system.model.caveat])],
    }


def point_rows(path: Path, defaults: Mapping[str, Any], measured: bool) -> Iterator[dict[str, Any]]:
    """The rows of a points file, with `defaults` in their blank cells."""
    for row in read_points(path, measured).iter_rows(named=True):
        yield {**defaults, **{name: value for name, value in row.items() if value is not None}}


def as_points(rows: Iterable[Mapping[str, Any]], measured: bool = False) -> list[tuple[str, Point | str]]:
    """Each row's id, which is its number if it has none, with its Point or with what is wrong with it."""

    @cache  # failures too, so that a missing download is tried once
    def resolve(column: str, text: str) -> Any:
        try:
            return _RESOLVERS[column](text)
        except InputError as error:
            return error

    result: list[tuple[str, Point | str]] = []
    for number, row in enumerate(rows, 1):
        cells = {
            name: value
            for name, value in row.items()
            if name in Point.model_fields and (measured or name not in MEASURED) and not _blank(value)
        }
        cells = DEFAULTS | ({"gpus": cells["ep"]} if "ep" in cells else {}) | cells
        cells["id"] = str(cells.get("id", number))
        cells |= {name: str(cells[name]).strip().lower() for name in (*_KEYWORDS, "group") if name in cells}
        cells |= {column: resolve(column, str(cells[column])) for column in _RESOLVERS}
        faults = [row.get("error"), *(value for value in cells.values() if isinstance(value, InputError))]
        result.append((cells["id"], next((str(fault) for fault in faults if fault), None) or _point(cells)))
    return result


def _point(cells: dict[str, Any]) -> Point | str:
    try:
        return Point.parse(cells, "")
    except InputError as error:
        return str(error).removeprefix(": ")


def _blank(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())
