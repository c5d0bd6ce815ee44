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
_NO_LABEL = re.compile("|".join(["", "#.*[!?]", *BLANKS]), re.IGNORECASE)  # blank, or a spreadsheet's error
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
                for line, cells in (row for row in piece if _NO_LABEL.fullmatch(row[1][at])):
                    raise InputError(
                        f"{self.path}, line {line}: column {at + 1} is {cells[at]!r}. Write the row's label."
                    )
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
    rest = iter(lines)
    delimiter, rows = read_rows(chain([_uncommented(next(rest))], rest), path)
    top = list(islice(rows, HEADER_LINES))
    above, start = _header_and_start([cells for _, cells in top], delimiter, path)
    body = [cells for _, cells in top[start:]]
    width = mode(map(len, body))
    columns = ([cells[at] for cells in body if at < len(cells)] for at in range(max(width, len(above))))
    holds_text = [2 * sum(map(_is_text, column[:10])) > len(column[:10]) for column in columns]
    unnamed = [""] * (width - len(above))
    header = [*above, *unnamed] if holds_text[-1] or not above else [*(unnamed and ["index"]), *above]
    return Grid(path, delimiter, header, holds_text, top[start], chain(top[start:], rows))


def _uncommented(line: str) -> str:
    """numpy.savetxt writes its header as a comment."""
    names = re.split(r"[,;|\s]+", line.removeprefix("#").strip())
    is_header = axis_named(names[0]) or re.fullmatch(r"[^\W\d]+\d+", names[0])
    if is_header and _speaks_of_loads(names) and all(axis_named(name) or pattern_of(name) for name in names[:-1]):
        return line.removeprefix("#").lstrip()
    return line


def _header_and_start(rows: Sequence[list[str]], delimiter: str, path: Path) -> tuple[list[str], int]:
    """The header, if there is one, and the first row of data."""
    numbers = [sum(bool(_NUMBER.fullmatch(cell)) for cell in cells[:100]) for cells in rows]
    if not any(numbers):
        raise InputError(f"{path} has no rows of numbers.")
    usual = mode(filter(None, reversed(numbers)))
    start = next(at for at, count in enumerate(numbers) if count == len(rows[at]) or 2 * count > usual)
    if start + 1 < len(rows) and _numbers_the_columns(rows[start], rows[start + 1]):
        return rows[start], start + 1
    width = mode(map(len, rows[start:]))
    wide = [at for at in range(start) if len(rows[at]) >= max(2, width - 1)]  # the labels may have no name
    for at in (at for at in reversed(wide) if _speaks_of_loads(rows[at])):
        names = rows[at][-width:] if delimiter == " " else rows[at]  # the first name may have spaces
        return names, next(row for row in range(at + 1, start + 1) if numbers[row])  # past a row of units
    return rows[wide[-1]] if wide and len(rows[wide[-1]]) <= width and delimiter != " " else [], start


def _numbers_the_columns(cells: Sequence[str], below: Sequence[str]) -> bool:
    """As in `0,1,2,3,4,5,6,7`, `,3,4,5` or `layer,0,1,2`."""
    numbers = sorted(int(cell) for cell in cells if cell.isdecimal() and len(cell) < 10)
    if len(numbers) < 2 or cells[0] == below[0]:
        return False
    counts_up = set(np.diff(numbers)) == {1}
    if any(map(str.isdigit, cells[0])):
        return counts_up and numbers[0] <= 1 and list(cells) == list(map(str, numbers)) and len(cells) >= 8
    return (len(cells[0]) > 1 and bool(axis_named(cells[0]))) or (counts_up and (numbers[0] <= 1 or not cells[0]))


def _speaks_of_loads(names: Sequence[str]) -> bool:
    alike = Counter(filter(None, map(pattern_of, names)))
    return max(alike.values(), default=0) > 1 or {"layer", "expert"} <= set(map(axis_named, names))


def _is_text(cell: str) -> bool:
    return bool(cell) and cell.lower() not in BLANKS and not _NUMBER.fullmatch(cell)
