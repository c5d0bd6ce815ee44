"""Splits a table's text into rows of cells. CleverCSV finds the delimiter, and the csv module does the splitting."""

import csv
import re
from collections.abc import Iterator, Set
from pathlib import Path

from costmodel.errors import InputError
from moeplan.files.text import fold

HEADER_LINES = 100  # the header is looked for among this many
_DELIMITERS = ",;\t|"

Row = tuple[int, list[str]]  # the line on which it starts, and its cells, stripped and without trailing blanks


def read_rows(content: str, path: Path, columns: Set[str] = frozenset()) -> tuple[str, Iterator[Row]]:
    """The delimiter, and the rows that are neither empty nor comments. `columns` are the header's names, folded."""
    if excel_hint := re.match(r'"?sep=([^\n"])"?.*', content, re.IGNORECASE):
        return excel_hint[1], _split(content[excel_hint.end() :], excel_hint[1], path)
    delimiter = _delimiter(content, columns)
    return delimiter, _split(content, delimiter, path)


def _delimiter(content: str, columns: Set[str]) -> str:
    """Titles mislead the sniffer, so it sees the table from its header on, or two rows of a table of numbers."""
    from clevercsv import Detector

    lines = [line for line in content[: 2**17].split("\n")[:HEADER_LINES] if re.match(r"(?!# ).*\w", line)]
    if columns:
        names = [len(columns & set(map(fold, re.split(f"[{_DELIMITERS}]", line)))) for line in lines]
        if not any(names):
            return " "
        sample = lines[names.index(max(names)) :][:10]
    else:
        sample = [line for line in lines if re.search(r"\d", line)][-2:]
    dialect = Detector().detect("\n".join(sample), delimiters=_DELIMITERS)  # if offered spaces, it would split 1 200
    return (dialect and dialect.delimiter) or ("," if columns else " ")  # none: one named column, or spaces


def _split(content: str, delimiter: str, path: Path) -> Iterator[Row]:
    if delimiter != " ":  # the csv module refuses spaces after a closing quote
        content = re.sub(rf'" +(?=\n|{re.escape(delimiter)})', '"', content)
    lines = (match[0] for match in re.finditer(r".*\n|.+", content))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for raw in reader:
            cells = list(map(str.strip, raw))
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (cells[0].startswith("#") and (len(cells) == 1 or cells[0].startswith("# "))):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path}, line {line}: a quoted cell does not end properly ({error}). Close it, and write " in it as "".'
        ) from None
