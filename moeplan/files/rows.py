"""Splits a table's text into rows of cells. CleverCSV finds the delimiter, and the csv module does the splitting."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

from costmodel.errors import InputError, InputWarning
from costmodel.limits import MAX_FILE_BYTES
from moeplan.files.text import fold

HEADER_LINES = 100  # the header is looked for among this many
TOTALS = frozenset({"total", "totals", "grandtotal", "subtotal", "sum"})
_DELIMITERS = ",;\t|"
_DATA = re.compile(rf"(?!#|\W*({'|'.join(TOTALS)}))\D*\d", re.IGNORECASE)
_SNIFFED = 2**13  # characters of a line

Row = tuple[int, list[str]]  # the line on which it starts, and its cells, stripped and without trailing blanks


def read_rows(lines: Iterable[str], path: Path, columns: Set[str] = frozenset()) -> tuple[str, Iterator[Row]]:
    """The delimiter, and the rows that are neither empty nor comments. `columns` are the header's names, folded."""
    rest = iter(lines)
    top = list(islice(rest, HEADER_LINES))
    if excel_hint := re.match(r'"?sep=([^\n"])', top[0], re.IGNORECASE):
        delimiter, top[0] = excel_hint[1], "\n"
    else:
        delimiter = _delimiter(top, columns)
    return delimiter, _split(chain(top, rest), delimiter, path)


def without_totals(rows: Iterable[Row], path: Path, names: Set[str] = TOTALS) -> Iterator[Row]:
    """The rows whose first word does not say that they sum up others."""
    for line, cells in rows:
        label = cells[0] or next(filter(None, cells))
        if label[0].isalpha() and fold(label) in names:
            warnings.warn(f"{path}: rows named {label!r} are not read as data.", InputWarning, stacklevel=2)
        else:
            yield line, cells


def check_rows(lines: Iterable[str], header_line: int, most: int, fault: str) -> None:
    """Refuses more than `most` lines below the header, before any is parsed. Only those with a digit are data."""
    starts = Counter(map(itemgetter(0), islice(lines, header_line, None)))
    if starts.total() <= most:
        return
    surely_data = sum(count for start, count in starts.items() if start.isdigit())  # far quicker than the pattern
    if surely_data > most or next(islice(filter(_DATA.match, islice(lines, header_line, None)), most, None), None):
        raise InputError(fault)


def _delimiter(top: Sequence[str], columns: Set[str]) -> str:
    """Titles mislead the sniffer, so it sees the table from its header on, or two rows of a table of numbers."""
    from clevercsv import Detector

    lines = [line.rstrip("\n")[:_SNIFFED] for line in top if re.match(r"(?!# ).*\w", line)]
    if columns:
        names = [len(columns & set(map(fold, re.split(f"[{_DELIMITERS}]", line)))) for line in lines]
        if not any(names):
            return " "
        sample = lines[names.index(max(names)) :][:10]
    else:
        sample = [line for line in lines if re.search(r"\d", line)][-2:]
    dialect = Detector().detect("\n".join(sample), delimiters=_DELIMITERS)  # if offered spaces, it would split 1 200
    return (dialect and dialect.delimiter) or ("," if columns else " ")  # none: one named column, or spaces


def _split(lines: Iterable[str], delimiter: str, path: Path) -> Iterator[Row]:
    if delimiter != " ":  # the csv module refuses spaces after a closing quote
        padding = re.compile(rf'" +(?=\n|{re.escape(delimiter)})')
        lines = (padding.sub('"', line) if '" ' in line else line for line in lines)
    csv.field_size_limit(MAX_FILE_BYTES)  # a cell may hold a prompt, or its ids
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for raw in reader:
            cells = list(map(str.strip, raw))
            while cells and not cells[-1]:
                cells.pop()
            if cells and not _is_comment(cells, delimiter):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path}, line {line}: a quoted cell does not end properly ({error}). Close it, and write " in it as "".'
        ) from None


def _is_comment(cells: Sequence[str], delimiter: str) -> bool:
    """`#,name` is a header."""
    return cells[0].startswith("#") and (len(cells) == 1 or delimiter == " " or cells[0].startswith("# "))
