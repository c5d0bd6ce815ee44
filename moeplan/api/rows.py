"""From the rows of a table, or from options, to points and fleets."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from costmodel import catalog
from costmodel.errors import InputError, InputWarning
from costmodel.layout import FIELDS
from costmodel.roles import DECODE, PREFILL
from moeplan.documents.hardware import resolve_gpu
from moeplan.documents.tasks import HOST_SHARE
from moeplan.files.models import resolve_model
from moeplan.files.points import FLEETS, POINTS, Columns, read_points, warn_of_near_misses
from studies.fleets import USUAL_DRAFTS, FleetPoint
from studies.points import Point, usual_kv_dtype

if TYPE_CHECKING:
    import polars as pl

FRAME = "the frame"  # in messages, where a file has its path
DEFAULTS = {"model": "deepseek-v3", "gpu": "h800", "engine": "sglang", "phase": "decode"}
RATIO_DRAFTS = 5  # a `ratio_only` row speculates without saying how far; DSpark's other runs draft five
_RESOLVERS: dict[str, Callable[[str], Any]] = {"model": resolve_model, "engine": catalog.engine}
_RESOLVERS |= {"gpu": resolve_gpu, "expert_gpu": resolve_gpu}
_POINT_FIELDS = frozenset(Point.model_fields)
LAYOUT_OPTIONS = (*Point.model_fields, "draft_model")
T = TypeVar("T")


def table_rows(
    source: Path | pl.DataFrame, defaults: Mapping[str, Any], measured: bool, columns: Columns
) -> Iterator[dict[str, Any]]:
    """The rows of a table, with `defaults` in their blank cells."""
    return _filled_rows(_table(source, measured, columns), defaults)


def rows_with_a_cache(
    source: Path | pl.DataFrame, defaults: Mapping[str, Any], columns: Columns, measured: bool = False
) -> Iterator[dict[str, Any]]:
    """As `table_rows`. A table without a column for the cache's dtype gets the one that `optimize` plans with."""
    table = _table(source, measured, columns)
    if "kv_dtype" not in table.columns:
        defaults = {**defaults, "cache_as_planned": True}
    return _filled_rows(table, defaults)


def _table(source: Path | pl.DataFrame, measured: bool, columns: Columns) -> pl.DataFrame:
    if isinstance(source, Path):
        return read_points(source, measured, columns)
    table = source.drop("error", strict=False).fill_nan(None)
    warn_of_near_misses(FRAME, table.columns, measured, columns)
    return table


def _filled_rows(table: pl.DataFrame, defaults: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    filled = {column.name: column.to_list() for column in table if column.count()}
    for row in range(len(table)):
        yield {**defaults, **{name: cells[row] for name, cells in filled.items() if cells[row] is not None}}


def as_points(rows: Iterable[Mapping[str, Any]], measured: bool = False) -> list[tuple[str, Point | str]]:
    """Each row's id, which is its number if it has none, with its Point or with what is wrong with it."""
    return _parsed(rows, _point, () if measured else POINTS.measured)


def as_fleets(rows: Iterable[Mapping[str, Any]], measured: bool = False) -> list[tuple[str, FleetPoint | str]]:
    return _parsed(rows, _fleet, () if measured else FLEETS.measured)


def _parsed(
    rows: Iterable[Mapping[str, Any]], parse: Callable[[dict[str, Any]], T], unread: Sequence[str]
) -> list[tuple[str, T | str]]:
    @cache  # failures too, so that a missing download is tried once
    def resolve(column: str, text: str) -> Any:
        try:
            return _RESOLVERS[column](text)
        except InputError as error:
            return error

    result: list[tuple[str, T | str]] = []
    for number, row in enumerate(rows, 1):
        cells = DEFAULTS | {name: value for name, value in row.items() if name not in unread and not _blank(value)}
        cells |= {name: str(cells[name]).strip().lower() for name in POINTS.keywords if name in cells}
        cells |= {column: resolve(column, str(cells[column])) for column in _RESOLVERS if column in cells}
        cells |= {name: str(cells[name]) for name in ("pair",) if name in cells}
        cells |= {"id": str(cells.get("id", number)), "origin": _origin(cells)}
        faults = [cells.get("error"), *(value for value in cells.values() if isinstance(value, InputError))]
        first_fault = next((str(fault) for fault in faults if fault), None)
        try:
            result.append((cells["id"], first_fault or parse(cells)))
        except InputError as error:
            result.append((cells["id"], str(error).removeprefix(": ")))
    return result


def _origin(cells: Mapping[str, Any]) -> str:
    """Who measured a row. Where that is not given, it is the source's first word, which is its repository."""
    return str(cells.get("origin") or str(cells.get("source", "own")).split()[0].rstrip(",;")).strip().lower()


def _point(cells: Mapping[str, Any], where: str = "") -> Point:
    fields = {name: value for name, value in cells.items() if name in _POINT_FIELDS}
    if "draft_model" in cells:
        fields["model"] = fields["model"].with_draft_model(str(cells["draft_model"]))
    if fields.get("cache_hit"):  # as in a plan
        fields.setdefault("host_cache_gib", HOST_SHARE * fields["gpu"].host_memory_gib)
    if fields.get("ratio_only"):
        fields.setdefault("draft_tokens", RATIO_DRAFTS)
    if "gpus" not in fields and "ep" in fields:
        fields["gpus"] = fields["ep"] * fields["pp"] if isinstance(fields.get("pp"), int | float) else fields["ep"]
    return Point.parse(fields, where)


def _fleet(cells: Mapping[str, Any]) -> FleetPoint:
    shared = {name: value for name, value in cells.items() if name not in (*FIELDS, *FLEETS.measured)}
    if cells.get("mtp") and "draft_tokens" not in cells:
        warnings.warn(
            f"where mtp is 1 and draft_tokens is blank, {USUAL_DRAFTS} are assumed.", InputWarning, stacklevel=2
        )
    drafts = cells.get("draft_tokens", USUAL_DRAFTS if cells.get("mtp") else 0)
    usual_by_role = {PREFILL: {"accept_length": None}, DECODE: {"draft_tokens": drafts, "batch_per_gpu": 1}}
    fields = {name: value for name, value in cells.items() if name in FleetPoint.model_fields}
    for role, usual in usual_by_role.items():
        given = {name.removeprefix(f"{role}_"): value for name, value in cells.items() if name.startswith(f"{role}_")}
        fields[role.phase] = _point(shared | usual | given | {"phase": role.phase}, f"the {role} pool")
    return FleetPoint.parse(fields, "")


def _blank(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def warn_of_other_caches(points: Iterable[Point]) -> None:
    """Warns where a point names no cache dtype, and gets another than `optimize` plans with."""
    caches = {(usual_kv_dtype(point), point.gpu.name) for point in points if not point.kv_dtype}
    others = [f"{dtype} on {gpu}" for dtype, gpu in caches if dtype != "bf16"]
    if others:
        message = (
            "a row with a blank kv_dtype has the cache of the checkpoint or of the engines' recipes: "
            f"{', '.join(sorted(others))}. Without that column it has bf16 where that runs, as in a plan. "
            "Give --kv-dtype, or fill the cells in."
        )
        warnings.warn(message, InputWarning, stacklevel=4)


def checked_layout(layout: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given to describe an instance."""
    for name, value in layout.items():
        if value != value:  # in a row, NaN is a blank cell
            raise InputError(f"{name} is {value}. Give a number, or leave it out.")
    gpus = layout.get("gpus")
    if gpus is not None and not (isinstance(gpus, Integral) and int(gpus) >= 1):
        raise InputError(f"gpus is {gpus!r}. Give a whole number, 1 or more.")
    return {name: value for name, value in layout.items() if value is not None}
