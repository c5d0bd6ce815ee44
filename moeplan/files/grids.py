"""Reads a rectangle of counts with its header and its columns of labels, a piece at a time."""

import re
import warnings
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.errors import InputError, InputWarning
from moeplan.files.axes import axis_named, pattern_of
from moeplan.files.cells import as_numbers
from moeplan.files.rows import HEADER_LINES, Row, read_rows
from moeplan.files.text import BLANKS

SUMMARY = re.compile(r"(?<![a-z])((grand|sub)?totals?|sum|all|mean|average|avg|median|max|min|std)(?![a-z])", re.I)
_NUMBER = re.compile(r"[+\-−]?[.,]?\d[\d.,'’\s_]*(e[+-]?\d+)?|nan|-?inf", re.IGNORECASE)
_CELLS_AT_ONCE = 2**17


class Labels(NamedTuple):
    names: list[str]  # the distinct ones, as they first appear
    codes: Ints  # [row]: which of them


class Cells(NamedTuple):
    lines: Ints  # [row]
    labels: list[Labels]  # [column of labels]
    counts: Floats  # [row, column of counts]


@dataclass(frozen=True)
class Grid:
    """A table of which only the top has been read."""

    path: Path
    delimiter: str
    header: list[str]  # [column], blank where it has no name
    holds_text: list[bool]  # [column]
    first_row: Row
    rows: Iterator[Row]

    def read(self, labelled: Sequence[int], counted: Sequence[int]) -> Cells:
        """The labels and the counts in the columns at these positions."""
        lines, counts, codes = array("q"), array("d"), [array("q") for _ in labelled]
        known: list[dict[str, int]] = [{} for _ in labelled]
        rows = self._data(labelled, least=max([*labelled, *counted]) + 1)
        while piece := list(islice(rows, _CELLS_AT_ONCE // len(self.header) + 1)):
            lines.extend(line for line, _ in piece)
            counts.frombytes(self._counts(piece, counted).tobytes())
            for at, own, names in zip(labelled, codes, known, strict=True):
                own.extend(names.setdefault(cells[at], len(names)) for _, cells in piece)
        if not lines:
            raise InputError(f"{self.path} has no rows of numbers.")
        labels = [Labels(list(names), np.asarray(own)) for names, own in zip(known, codes, strict=True)]
        return Cells(np.asarray(lines), labels, np.asarray(counts).reshape(len(lines), -1))

    def _data(self, labelled: Sequence[int], least: int) -> Iterator[Row]:
        """The rows that are neither sums of others nor the header again."""
        for line, cells in self.rows:
            labels = " ".join(cells[at] for at in (0, *labelled) if at < len(cells))
            if summary := SUMMARY.search(labels):
                message = f"{self.path}: rows named {summary[0]!r} are not read as data."
                warnings.warn(message, InputWarning, stacklevel=2)
            elif not least <= len(cells) <= len(self.header):
                raise InputError(
                    f"{self.path}, line {line}: the row has {len(cells)} values where the table has "
                    f"{len(self.header)} columns. Give every row the same number."
                )
            elif cells != self.header:
                yield line, cells

    def _counts(self, piece: Sequence[Row], counted: Sequence[int]) -> Floats:
        def place(_: str, index: int) -> str:
            row, column = divmod(index, len(counted))
            return f"{self.path}, line {piece[row][0]}: column {counted[column] + 1}"

        cells = {"counts": [row[at] for _, row in piece for at in counted]}
        try:
            counts = as_numbers(cells, (), self.delimiter, place)["counts"]  # rates or shares
        except InputError:
            counts = as_numbers(cells, cells, self.delimiter, place)["counts"]  # 1.234 has a thousands separator
        for index in np.flatnonzero(~(counts >= 0))[:1].tolist():
            cell = f"{place('', index)} is {cells['counts'][index]!r:.40}"
            raise InputError(f"{cell}. A count is a number, 0 or more; write 0 where there is nothing.")
        return counts


def find_grid(lines: Iterable[str], path: Path) -> Grid:
    """Passes over any title, and takes the row above the numbers as the header if it is about as wide."""
    delimiter, rows = read_rows(lines, path)
    top = list(islice(rows, HEADER_LINES))
    start = _first_row_of_numbers([cells for _, cells in top], path)
    above, body = top[start - 1][1] if start else [], [cells for _, cells in top[start:]]
    width = mode(map(len, body))
    if delimiter == " ":  # then any title splits into cells, and so may the first name
        above = above[-width:] if _speaks_of_loads(above[-width:]) else []
    if not _is_header(above, width):
        above = []
    columns = ([cells[at] for cells in body if at < len(cells)] for at in range(max(width, len(above))))
    holds_text = [2 * sum(map(_is_text, column[:10])) > len(column[:10]) for column in columns]
    unnamed = [""] * (width - len(above))
    header = [*above, *unnamed] if holds_text[-1] or not above else [*(unnamed and ["index"]), *above]
    return Grid(path, delimiter, header, holds_text, top[start], chain(top[start:], rows))


def _first_row_of_numbers(rows: Sequence[Sequence[str]], path: Path) -> int:
    numbers = [sum(bool(_NUMBER.fullmatch(cell)) for cell in cells[:100]) for cells in rows]
    if not any(numbers):
        raise InputError(f"{path} has no rows of numbers.")
    usual = mode(filter(None, reversed(numbers)))
    start = next(at for at, count in enumerate(numbers) if count == len(rows[at]) or 2 * count > usual)
    return start + (start + 1 < len(rows) and _numbers_the_columns(rows[start], rows[start + 1]))


def _numbers_the_columns(cells: Sequence[str], below: Sequence[str]) -> bool:
    """As in `0,1,2,3,4,5,6,7` or `layer,0,1,2`."""
    numbers = [cell for cell in cells if cell.isdecimal()]
    counts_up = any(numbers == [str(start + at) for at in range(len(numbers))] for start in (0, 1))
    if any(map(str.isdigit, cells[0])):
        return counts_up and len(numbers) == len(cells) >= 8
    is_corner = not cells[0] or (len(cells[0]) > 1 and axis_named(cells[0]) is not None)
    return cells[0] != below[0] and (is_corner or (counts_up and len(numbers) >= 2))


def _is_header(names: Sequence[str], width: int) -> bool:
    """It may lack a name for the rows' labels. One with names to spare is a title, unless they speak of loads."""
    if len(names) <= width:
        return len(names) >= max(2, width - 1)
    return _speaks_of_loads(names)


def _speaks_of_loads(names: Sequence[str]) -> bool:
    alike = Counter(filter(None, map(pattern_of, names)))
    return max(alike.values(), default=0) > 1 or {"layer", "expert"} <= set(map(axis_named, names))


def _is_text(cell: str) -> bool:
    return bool(cell) and cell.lower() not in BLANKS and not _NUMBER.fullmatch(cell)
