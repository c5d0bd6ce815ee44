"""Reads expert loads from a table: a row for each layer, for each expert, or for each pair; by step or not."""

import math
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.errors import InputError, InputWarning
from costmodel.limits import MAX_EXPERTS, MAX_LAYERS, MAX_REQUESTS
from costmodel.specs import Model
from moeplan.files.axes import Axis, numbers_in
from moeplan.files.counts import MAX_COUNTS, check_shape
from moeplan.files.grids import Cells, Grid, Labels, find_grid
from moeplan.files.load_columns import FORMS, Columns, find_roles
from moeplan.files.rows import check_rows

_LIMITS: dict[Axis, int] = {"layer": MAX_LAYERS, "expert": MAX_EXPERTS}
_SURE_ROWS = 8  # so many counts would not go up by one by chance

Numbers = dict[Axis, Ints]  # where each row, or each column, lies on the axes that it has


def read_load_table(lines: Iterable[str], path: Path, model: Model | None) -> Floats:
    """[window, layer, expert]. `model` settles what the table leaves open."""
    grid = find_grid(lines, path)
    columns = find_roles(grid)
    _check_size(lines, grid, columns)
    cells = grid.read(list(columns.labels), columns.counts)
    if not columns.labels and not columns.numbers.keys() - {None}:
        cells, columns = _without_unnamed_totals(cells, columns, path)
        cells, columns = _with_unnamed_labels(cells, columns, path, model)
    rows, across = _axes(cells, columns, path)
    _check_distinct(rows, cells.lines, path)
    if "rank" in rows | across:
        _warn(f"{path}: the ranks' counts are added up. That is right if all ranks number the experts alike.")

    def on(axis: Axis) -> Ints:
        return rows[axis][:, None] if axis in rows else across.get(axis, np.zeros(1, np.int64))

    windows = np.unique(on("window"), return_inverse=True)[1].reshape(on("window").shape)
    layers = _layers(on("layer"), path, model)
    experts, width = _experts(on("expert"), path, model, is_long=rows.keys() >= _LIMITS.keys())
    shape = int(windows.max()) + 1, int(layers.max()) + 1, width
    check_shape(shape, path)
    _check_complete(windows, layers, path)
    counts = np.zeros(shape)
    np.add.at(counts, (windows, layers, experts), cells.counts)
    return counts


def _check_size(lines: Iterable[str], grid: Grid, columns: Columns) -> None:
    """By the header and the count of lines alone."""
    if len(columns.numbers) < 2 and len(columns.counts) > MAX_EXPERTS + 1:  # one may turn out to hold labels
        check_shape([1, len(columns.counts)], grid.path)
    down = [axis for axis in columns.labels.values() if axis]
    if not down and len(columns.numbers) < 2:
        label_axes = [axis for axis, _ in numbers_in(grid.first_row[1][0])]
        down = [axis for axis in label_axes if axis] or ["expert" if "layer" in columns.numbers else "layer"]
    most = min(MAX_REQUESTS, MAX_COUNTS // len(columns.counts))
    fault = f"is past the limit of {most:,} rows of this width. Add up some windows."
    if down and set(down) <= _LIMITS.keys():
        most = math.prod(_LIMITS[axis] for axis in down)
        fault = f"has rows past the limit of {' of '.join(f'{_LIMITS[axis]:,} {axis}s' for axis in down)}. {FORMS}"
    check_rows(lines, grid.first_row[0] - 1, most, f"{grid.path} {fault}")


def _without_unnamed_totals(cells: Cells, columns: Columns, path: Path) -> tuple[Cells, Columns]:
    """A last row that is the sum of three or more, and a last column that is the sum of an even number of experts."""
    lines, counts = cells.lines, cells.counts
    if counts[:-1].any(axis=1).sum() >= 3 and np.array_equal(counts[-1], counts[:-1].sum(axis=0)):
        _warn(f"{path}, line {lines[-1]}: the row is the sum of the others, so it is not read as data.")
        lines, counts = lines[:-1], counts[:-1]
    summed = counts[:, (counts.shape[1] - 1) % 2 : -1]
    if min(summed.shape) >= 3 and summed.any() and np.array_equal(counts[:, -1], summed.sum(axis=1)):
        _warn(f"{path}: the last column is the sum of the others, so it is not read as data.")
        counts, columns = counts[:, :-1], Columns({}, columns.counts[:-1], {})
    return Cells(lines, [], counts), columns


def _with_unnamed_labels(cells: Cells, columns: Columns, path: Path, model: Model | None) -> tuple[Cells, Columns]:
    """Takes the first column for layer numbers, if it looks like them. Models have an even number of experts."""
    counts = cells.counts
    rows, width = counts.shape
    if width < 3 or not _looks_numbered(counts[:, 0]):
        return cells, columns
    if _looks_numbered(counts[:, 1]) and len(np.unique(counts[:, 0])) < rows:
        raise InputError(f"{path} has no header, and its first two columns look like labels. {FORMS}")
    if model and width - model.experts in (0, 1):
        is_labels = width > model.experts
    else:
        is_labels = rows >= _SURE_ROWS or width % 2 == 1
        _warn(
            f"{path}: the first column, {counts[0, 0]:g} to {counts[-1, 0]:g}, may hold layer numbers or counts. "
            f"It is read as {'layer numbers' if is_labels else 'counts'}, which gives {width - is_labels} experts. "
            "To settle it, give --model, or a header such as layer,e0,e1,…"
        )
    if not is_labels:
        return cells, columns
    names, codes = np.unique(counts[:, 0].astype(np.int64), return_inverse=True)
    labels = Labels(list(map(str, names)), codes)
    return Cells(cells.lines, [labels], counts[:, 1:]), Columns({0: "layer"}, columns.counts[1:], {})


def _looks_numbered(column: Floats) -> bool:
    """Whole numbers that go up by one or by two, each as often as the others."""
    values, times = np.unique(column, return_counts=True)
    return set(np.diff(values)) in ({1}, {2}) and len(set(times)) == 1 and values[0] in range(MAX_LAYERS)


def _axes(cells: Cells, columns: Columns, path: Path) -> tuple[Numbers, Numbers]:
    """Of the rows and of the columns. Where nothing says otherwise, rows are layers and columns are experts."""
    rows: dict[Axis | None, Ints] = {}
    for named, labels in zip(columns.labels.values(), cells.labels, strict=True):
        for axis, numbers in _label_numbers(labels, named, cells.lines, path).items():
            if axis in rows and axis in _LIMITS:
                raise InputError(f"{path}: two columns name the {axis}. Keep one.")
            rows[axis] = _pairs(rows[axis], numbers) if axis in rows else numbers
    across = {axis: np.array(numbers) for axis, numbers in columns.numbers.items()}
    for axis in rows.keys() & across.keys() - {None}:
        raise InputError(f"{path}: both its rows and its columns are named as {axis}s. {FORMS}")

    height, width = cells.counts.shape
    unnamed_rows, unnamed_columns = rows.pop(None, None), across.pop(None, np.arange(width))
    free = [axis for axis in reversed(_LIMITS) if axis not in rows | across]
    if not across and free:
        if width == 1 and free[0] == "expert":
            raise InputError(f"{path} has one count for each layer, and names no experts. {FORMS}")
        across[free.pop(0)] = unnamed_columns
    if not rows or (free and unnamed_rows is not None):
        rows[free[0] if free else "window"] = np.arange(height) if unnamed_rows is None else unnamed_rows
    return _named(rows), _named(across)


def _pairs(first: Ints, second: Ints) -> Ints:
    """A number for each distinct pair, such as a date and a step."""
    return np.unique(np.column_stack([first, second]), axis=0, return_inverse=True)[1].ravel()


def _named(numbers: dict[Axis | None, Ints]) -> Numbers:
    return {axis: values for axis, values in numbers.items() if axis}


def _label_numbers(labels: Labels, named: Axis | None, lines: Ints, path: Path) -> dict[Axis | None, Ints]:
    """The numbers in the labels, by axis. Labels without any are numbered as they first appear."""
    found = [numbers_in(name) for name in labels.names]
    if named:  # of `layers.3.w1`, the 3
        found = [[pair for pair in own if pair[0] == named] or own for own in found]
    axes = [axis for axis, _ in found[0]]
    if named in ("window", "rank") and not all(map(str.isdecimal, labels.names)):
        return {named: labels.codes}
    if not any(found) or (len(axes) > 1 and None in axes):
        return {named: labels.codes}
    for code, (name, own) in enumerate(zip(labels.names, found, strict=True)):
        if not own or len(own) != len(axes) or name.startswith("-"):
            line = lines[np.argmax(labels.codes == code)]
            raise InputError(f"{path}, line {line}: the label {name!r:.40} has no number like the others. Give it one.")
    axes = [named or axes[0]] if len(axes) == 1 else axes
    return {axis: np.array([own[at][1] for own in found])[labels.codes] for at, axis in enumerate(axes)}


def _check_distinct(rows: Numbers, lines: Ints, path: Path) -> None:
    order = np.lexsort(list(rows.values()))
    repeats = np.logical_and.reduce([np.diff(numbers[order]) == 0 for numbers in rows.values()])
    for at in np.flatnonzero(repeats)[:1]:
        first, second = order[at : at + 2]
        what = ", ".join(f"{axis} {numbers[second]}" for axis, numbers in rows.items() if axis in _LIMITS) or "the step"
        raise InputError(
            f"{path}, line {lines[second]}: {what} appears twice, first on line {lines[first]}. "
            "Tell windows apart with a step column, or give each a file."
        )


def _check_complete(windows: Ints, layers: Ints, path: Path) -> None:
    seen = np.zeros((windows.max() + 1, layers.max() + 1), bool)
    seen[windows, layers] = True
    for window, layer in np.argwhere(seen.any(axis=0) & ~seen)[:1]:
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
        _warn(f"{path} starts at layer 1, so layer 0 is taken as dense. If it counts layers from 1, give --model.")
    return numbers


def _experts(numbers: Ints, path: Path, model: Model | None, is_long: bool) -> tuple[Ints, int]:
    """The experts' ids, and how many experts there are. A long table may leave out its zeros."""
    distinct = np.unique(numbers)
    last = int(distinct[-1])
    if distinct[0] == 1 and last == (model.experts if model else len(distinct)):
        _warn(f"{path} numbers its experts from 1. The placement numbers them from 0, as the engines do.")
        return numbers - 1, last
    experts = max(last + 1, model.experts) if model and is_long else last + 1
    if missing := experts - len(distinct):
        _warn(f"{path} has no counts for {missing:,} of {experts:,} experts, which are taken to get no tokens.")
    return numbers, experts


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=3)
