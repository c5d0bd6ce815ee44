"""Reads the table of --candidates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from costmodel import catalog
from costmodel.errors import InputError
from costmodel.roles import DECODE
from costmodel.specs import Spec
from moeplan.api.rows import as_fleets, as_points, rows_with_a_cache
from moeplan.files.points import FLEETS, POINTS, Columns, holds_fleets
from moeplan.files.text import named_path, read_text
from studies.calibration.data import Row
from studies.points import Point
from studies.tune.benchmark import Cells

# The options that fill a row's blank cells.
SHARED = ("model", "draft_model", "gpu", "engine", "network", "a2a_library", "expert_dtype", "kv_dtype")
SHARED_TRAFFIC = ("combine_dtype", "input_len", "output_len", "cache_hit", "host_cache_gib")


class ListedRow(Spec):
    as_given: dict[str, str | None]  # all its columns; the measured ones are blank
    cells: Cells


def columns_of(cells: Cells) -> Columns:
    return FLEETS if "decode_instances" in cells else POINTS


def parsed(rows: Sequence[Cells]) -> list[tuple[str, Row | str]]:
    return [*(as_fleets(rows) if columns_of(rows[0]) is FLEETS else as_points(rows))]


def read_list(path: Path, options: Mapping[str, Any]) -> list[ListedRow]:
    """The candidates in a table. Any measurements in it are not read: they may be from another cluster."""
    from moeplan.files.tables import read_whole_table

    text = read_text(path)
    columns = FLEETS if holds_fleets(text) else POINTS
    defaults = {name: options[name] for name in (*SHARED, *SHARED_TRAFFIC) if options.get(name) is not None}
    if specs := [name for name, value in defaults.items() if not isinstance(value, str | int | float)]:
        raise InputError(f"the candidates cannot take their {specs[0]} from a plan. Give its file with --{specs[0]}.")
    rows = [_with_absolute_paths(cells) for cells in rows_with_a_cache(path, defaults, columns)]
    if not all("id" in cells for cells in rows):
        raise InputError(f"{path}: every candidate needs an id. Add that column, and fill it in.")
    [(commonest, times)] = Counter(cells["id"] for cells in rows).most_common(1)
    if times > 1:
        raise InputError(f"{path}: {times} rows have the id {commonest}. Give each its own.")
    for id_, row in [*(as_fleets(rows) if columns is FLEETS else as_points(rows))]:
        if isinstance(row, str):
            raise InputError(f"{path}, row {id_}: {row}")
        if isinstance(row, Point) and not row.role.decodes:
            raise InputError(
                f"{path}, row {id_}: a prefill instance gives no output to compare. List {DECODE} or aggregated "
                "instances, or whole fleets."
            )
    blank = dict.fromkeys(columns.measured)
    as_given = read_whole_table(text, path, ["id", *columns.counts, *columns.measured]).frame
    return [
        ListedRow(as_given={"id": None} | texts | blank, cells=cells)
        for texts, cells in zip(as_given.iter_rows(named=True), rows, strict=True)
    ]


def _with_absolute_paths(cells: Cells) -> Cells:
    """The cells with absolute paths for a model's or a GPU's file, since a later call may be from another folder."""
    kinds = {"model": "models", "gpu": "gpus"}
    texts = {name: str(cells[name]) for name in kinds if name in cells}
    files = {name: text for name, text in texts.items() if not catalog.find(kinds[name], text.strip())}
    paths = {name: named_path(text) for name, text in files.items()}
    return cells | {name: str(path.absolute()) for name, path in paths.items() if path and path.exists()}
