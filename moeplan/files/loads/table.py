"""Reads expert loads from a table: a row for each layer, for each expert, or for each pair; by step or not."""

import math
from pathlib import Path

import numpy as np
import polars as pl

from costmodel.arrays import Floats, Ints
from costmodel.errors import InputError, warn
from costmodel.limits import MAX_EXPERTS, MAX_LAYERS
from costmodel.specs import Model
from moeplan.files.loads.counts import check_shape
from moeplan.files.loads.header import FORMS, Axis, Header, axis_named, find_header, numbered
from moeplan.files.loads.shapes import Known, ranks_joined, two_readings
from moeplan.files.numbers import parse_numbers
from moeplan.files.sheets import Sheet, without_rows_named

_LIMITS: dict[Axis, int] = {"layer": MAX_LAYERS, "expert": MAX_EXPERTS}
_SUMMARY = r"(?i)(?:^|[^a-z])((?:grand|sub)?totals?|sum|all|mean|average|avg|median|max|min|std)(?:[^a-z]|$)"

Axes = dict[Axis, Ints]  # where each row, or each column, lies on the axes that it has


def read_load_table(text: str, path: Path, known: Known) -> Floats:
    """The table's counts: [window, layer, expert]."""
    sheet, header = find_header(text, path)
    body = _body(sheet, header)
    lines = body["_line"].to_numpy()
    counts = _counts(body, header, sheet)
    rows = _labels(body, header, path)
    if not header.labels and header.numbers is None:
        counts = _without_totals(counts, path)
        if _has_numbered_rows(counts, known, path):
            rows = {"layer": counts[:, 0].astype(np.int64)}
            counts = counts[:, 1:]

    across: Axes = {}
    if header.across or not rows.keys() & {"expert", "local"} or "layer" not in rows:
        axis = header.across or ("layer" if "expert" in rows else "expert")
        across[axis] = np.arange(counts.shape[1]) if header.numbers is None else np.array(header.numbers)
    if rows.keys() & across.keys():
        raise InputError(f"{path}: both its rows and its columns are named as {header.across}s. {FORMS}")
    if not rows:
        rows["expert" if "layer" in across else "layer"] = np.arange(len(counts))
    _check_distinct(rows, lines, path)
    axes = {axis: numbers[:, None] for axis, numbers in rows.items()}
    axes |= {axis: numbers[None] for axis, numbers in across.items()}
    return _gathered(counts, axes, "expert" in rows and "layer" in rows, known, path)


def _body(sheet: Sheet, header: Header) -> pl.DataFrame:
    """The table's rows of data, with each column named by its position."""
    check_shape([1, len(header.counts) - 1 or 1], sheet.path)  # one may turn out to hold labels
    down = [axis or "" for axis in header.labels.values()] or ["expert" if header.across == "layer" else "layer"]
    if limits := [_LIMITS[axis] for axis in _LIMITS if axis in down and set(down) <= _LIMITS.keys()]:
        most = " of ".join(f"{limit:,} {axis}s" for axis, limit in _LIMITS.items() if axis in down)
        sheet.check_rows(header.line, math.prod(limits), f"has rows past the limit of {most}. {FORMS}")
    body = sheet.body(
        header.line, header.names, {str(column): column for column in sorted({0, *header.labels, *header.counts})}
    )
    summaries = body.select(pl.coalesce(pl.col(str(column)).str.extract(_SUMMARY) for column in {0, *header.labels}))
    body = without_rows_named(body, summaries.to_series(), sheet.path)
    if body.is_empty():
        raise InputError(f"{sheet.path} has no rows of numbers.")
    if body["_too_wide"].any():
        raise InputError(
            f"{sheet.path}, line {body.filter('_too_wide')['_line'][0]}: the row has more values than the table's "
            f"{len(header.names)} columns. Give every row the same number."
        )
    return body


def _counts(body: pl.DataFrame, header: Header, sheet: Sheet) -> Floats:
    """The counts, as [row, column]. They may be shares, but where 1.234 could be either, it is a count."""
    cells = {"counts": pl.concat([body[str(position)] for position in header.counts])}
    values, faults = parse_numbers(cells, (), sheet.delimiter)["counts"]
    if faults.count():
        whole, faults = parse_numbers(cells, cells, sheet.delimiter)["counts"]
        if not faults.count():
            values = whole
    counts = values.to_numpy().reshape(-1, len(body)).T
    if not (counts >= 0).all():
        row, column = np.argwhere(~(counts >= 0))[0].tolist()
        cell = body[str(header.counts[column])][row]
        raise InputError(
            f"{sheet.path}, line {body['_line'][row]}: column {header.counts[column] + 1} is "
            f"{'blank' if cell is None else repr(cell):.40}. A count is a number, 0 or more, without a thousands "
            f"separator, and every row needs all {len(header.names)} columns."
        )
    return counts


def _labels(body: pl.DataFrame, header: Header, path: Path) -> Axes:
    rows: Axes = {}
    for position, axis in header.labels.items():
        cells = body[str(position)].fill_null("")
        names = cells.unique(maintain_order=True)
        found = [numbered(name, axis) for name in names]
        axis = (
            axis or axis_named(found[0][0] if found[0] else "") or ("expert" if header.across == "layer" else "layer")
        )
        in_order = not any(found) or (axis == "window" and not all(map(str.isdecimal, names)))
        word = next((number[0] for number in reversed(found) if number), None)
        for name, number in zip(names, found, strict=True):
            matches_other_rows = in_order or (number is not None and number[0] == word)
            if not name or name.startswith("#") or not matches_other_rows:
                line = body["_line"].filter(cells == name)[0]
                raise InputError(f"{path}, line {line}: column {position + 1} is {name!r:.40}. Write the row's number.")
        numbers = range(len(names)) if in_order else [number[1] for number in found if number]
        column = cells.replace_strict(names, list(numbers)).to_numpy()
        if axis in rows and axis not in ("window", "rank"):
            raise InputError(f"{path}: two columns name the {axis}. Keep one.")
        if axis in rows:  # two columns name it, such as a date and a step
            pairs = np.column_stack([rows[axis], column])
            column = np.unique(pairs, axis=0, return_inverse=True)[1].ravel()
        rows[axis] = column
    return rows


def _without_totals(counts: Floats, path: Path) -> Floats:
    """Drops from a table without names a last row or column that is the sum of three or more others."""
    for what in ("row", "column"):
        sums = counts[:-1].sum(axis=0)
        if min(counts[:-1].any(axis=1).sum(), len(sums)) >= 3 and np.array_equal(counts[-1], sums):
            warn(f"{path}: the last {what} is the sum of the others, so it is not read as data.")
            counts = counts[:-1]
        counts = counts.T
    return counts


def _has_numbered_rows(counts: Floats, known: Known, path: Path) -> bool:
    """Whether the first column of a table without names holds the layers' numbers."""
    if known.read_as in ("numbered-rows", "by-expert"):
        return known.read_as == "numbered-rows"
    rows, width = counts.shape
    first = np.unique(counts[:, 0])
    if width < 3 or set(np.diff(first)) not in ({1}, {2}) or first[0] not in range(MAX_LAYERS) or rows % len(first):
        return False
    if known.model and width - known.model.experts in (0, 1):
        return width > known.model.experts
    if len(first) < rows:
        raise InputError(f"{path} has no header, and its first columns look like labels. {FORMS}")
    numbered_rows = f"layers {first[0]:g} to {first[-1]:g} of {width - 1} experts, whose first column numbers them"
    raise two_readings(path, {"by-expert": f"{rows} layers of {width} experts", "numbered-rows": numbered_rows})


def _check_distinct(rows: Axes, lines: Ints, path: Path) -> None:
    order = np.lexsort(list(rows.values()))
    repeats = np.logical_and.reduce([np.diff(numbers[order]) == 0 for numbers in rows.values()])
    if repeats.any():
        first, second = order[np.argmax(repeats) :][:2]
        what = ", ".join(f"{axis} {numbers[second]}" for axis, numbers in rows.items() if axis in _LIMITS) or "the step"
        raise InputError(
            f"{path}, line {lines[second]}: {what} appears twice, first on line {lines[first]}. "
            "Tell windows apart with a step column, or give each a file."
        )


def _gathered(cells: Floats, axes: Axes, is_long: bool, known: Known, path: Path) -> Floats:
    """Gathers the cells into [window, layer, expert]. The arrays in `axes` broadcast to the shape of `cells`."""

    def in_order(axis: Axis) -> Ints:
        numbers = axes.get(axis, np.zeros((1, 1), np.int64))
        return np.searchsorted(np.unique(numbers), numbers)

    windows, ranks = in_order("window"), in_order("rank")
    layers = _layers(axes.get("layer", np.zeros((1, 1), np.int64)), path, known.model)
    if "expert" in axes:
        experts, width = _experts(axes["expert"], path, known.model, is_long and not ranks.any())
    elif "local" in axes and "rank" in axes:
        experts, width = _experts(axes["local"], path, None, False)
        known = known._replace(read_as="by-rank")
    else:
        raise InputError(f"{path} names no experts, or local ones without their ranks. {FORMS}")
    if ranks.any() and len(np.unique(ranks * width + experts)) == len(np.unique(experts)):  # each is on one rank
        ranks = np.zeros_like(ranks)
    shape = int(windows.max()) + 1, int(layers.max()) + 1, int(ranks.max()) + 1, width
    check_shape((shape[0] * shape[2], shape[1], width), path)
    _check_complete(windows, layers, path)
    counts = np.zeros(shape)
    np.add.at(counts, (windows, layers, ranks, experts), cells)
    return ranks_joined(counts, known, path, has_header=True) if ranks.any() else counts[:, :, 0]


def _check_complete(windows: Ints, layers: Ints, path: Path) -> None:
    seen = np.zeros((windows.max() + 1, layers.max() + 1), bool)
    seen[windows, layers] = True
    missing = np.argwhere(seen.any(axis=0) & ~seen)
    if len(missing):
        window, layer = missing[0]
        raise InputError(
            f"{path}: window {window + 1} of {len(seen)} has no counts for layer {layer}. "
            "Give every step all the layers, or remove the step."
        )


def _layers(numbers: Ints, path: Path, model: Model | None) -> Ints:
    """A layer's number is its index in the model. It gives only the order where the model's layers are all there."""
    distinct = np.unique(numbers)
    is_whole_model = model and (len(distinct) == model.moe_layers or len(distinct) >= model.layers)
    if is_whole_model or distinct[-1] >= MAX_LAYERS:
        return np.searchsorted(distinct, numbers)
    if distinct[0] == 1 and not model:
        warn(f"{path} starts at layer 1, so layer 0 is taken as dense. If it counts layers from 1, give --model.")
    return numbers


def _experts(numbers: Ints, path: Path, model: Model | None, is_long: bool) -> tuple[Ints, int]:
    """The experts' ids, and how many experts there are. A long table may leave out its zeros."""
    distinct = np.unique(numbers)
    last = int(distinct[-1])
    if distinct[0] == 1 and last == (model.experts if model else len(distinct)):
        warn(f"{path} numbers its experts from 1. The placement numbers them from 0, as the engines do.")
        return numbers - 1, last
    experts = max(last + 1, model.experts) if model and is_long else last + 1
    if missing := experts - len(distinct):
        warn(f"{path} has no counts for {missing:,} of {experts:,} experts, which are taken to get no tokens.")
    return numbers, experts
