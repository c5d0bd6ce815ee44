"""Reads a rectangle of numbers, such as expert loads, without the title, header and labels around it."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from costmodel.errors import InputError, InputWarning
from moeplan.files.numbers import parse_numbers
from moeplan.files.rows import Row, read_rows
from moeplan.files.text import BLANKS, fold, read_text

_NUMBER = re.compile(r"[+\-−]?[.,]?\d[\d.,'’\s_]*(e[+-]?\d+)?|nan|-?inf", re.IGNORECASE)
_LABEL_HEADER = re.compile(r"|\D*layer\D*|index|id|row|unnamed0")
_TOTALS = {"total", "totals", "grandtotal", "sum", "mean", "average"}


class Grid(NamedTuple):
    values: NDArray[np.float64]  # [row, column]
    lines: list[int]  # [row]
    labels: list[str] | None  # [row]


def read_grid(path: Path, whole: bool = False) -> Grid:
    """Columns with numbered names come in that order. With `whole` the numbers are counts, so `1,234` is 1234."""
    delimiter, all_rows = read_rows(read_text(path), path)
    header, body = _header_and_body(list(all_rows), path)
    lines, rows, labels = [line for line, _ in body], [cells for _, cells in body], None
    if header and all(len(row) > 1 and _is_text(row[-1]) for row in rows):
        labels = [row.pop() for row in rows]
        header = header[: len(rows[0])]
        warnings.warn(f"{path}: the last column holds text, so it is not read as data.", InputWarning, stacklevel=2)
    if has_labels := _has_labels(header, rows):
        labels = [row.pop(0) for row in rows]
    width = mode(map(len, rows))
    for line, row in body:
        if len(row) != width:
            raise InputError(
                f"{path}, line {line}: the row has {len(row)} values where others have {width}. "
                "Give every row the same number."
            )
    cells = pl.Series([cell or None for row in rows for cell in row], dtype=pl.String)
    values, faults = parse_numbers({"grid": cells}, ["grid"] if whole else [], delimiter)["grid"]
    for index in values.is_null().arg_true().head(1):
        place = f"{path}, line {lines[index // width]}: column {index % width + has_labels + 1}"
        why = faults[index] or "which is not a number. Write 0 where there is nothing."
        raise InputError(f"{place} is {cells[index] or ''!r:.40}, {why}")
    return Grid(values.to_numpy().reshape(len(rows), width)[:, _column_order(header[-width:], width)], lines, labels)


def _header_and_body(rows: list[Row], path: Path) -> tuple[list[str], list[Row]]:
    """The header's cells, if there is one, and the rows of numbers."""
    width = mode(len(cells) for _, cells in rows) if rows else 0
    start = next((index for index, (_, cells) in enumerate(rows) if not _is_heading(cells, width)), None)
    if start is None:
        raise InputError(f"{path} has no rows of numbers.")
    first, above = rows[start][1], rows[start - 1][1] if start else []
    numbers_the_columns = _counts_up(first, 8) or (not any(map(str.isdigit, first[0])) and _counts_up(first[1:], 2))
    if numbers_the_columns and start + 1 < len(rows):  # as in "layer,0,1,2"
        start, above = start + 1, first
    header = above if len(above) >= max(2, width - 1) else []
    for name in [*header, *(cells[0] for _, cells in rows[start:])]:
        if fold(name) in _TOTALS:
            raise InputError(f"{path}: the row or column {name!r} would be read as data. Remove it.")
    return header, rows[start:]


def _is_heading(cells: Sequence[str], width: int) -> bool:
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return numbers < len(cells) and 2 * numbers < width


def _is_text(cell: str) -> bool:
    return cell[0].isalpha() and cell.lower() not in BLANKS and not _NUMBER.fullmatch(cell)


def _has_labels(header: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first column names the rows, going by its cells or by its header."""
    first = [row[0] for row in rows]
    if 2 * sum(not _NUMBER.fullmatch(cell) for cell in first) > len(first) or _counts_up(first, 8, range(9)):
        return True  # layer numbers may start after the dense layers
    return bool(header and (_LABEL_HEADER.fullmatch(fold(header[0])) or len(header) == len(rows[0]) - 1))


def _counts_up(cells: Sequence[str], least: int, starts: Sequence[int] = (0, 1)) -> bool:
    """Whether there are at least `least` cells, and they count up by one from one of `starts`."""
    return len(cells) >= least and any(list(cells) == [str(s + i) for i in range(len(cells))] for s in starts)


def _column_order(names: Sequence[str], width: int) -> list[int]:
    """Positions sorted by the number in each name, as in `ep_7`, if each has a different one; else left to right."""
    numbers = [re.findall(r"\d{1,9}", name) for name in names]
    positions = {int(found[0]): position for position, found in enumerate(numbers) if len(found) == 1}
    return [positions[number] for number in sorted(positions)] if len(positions) == width else list(range(width))
