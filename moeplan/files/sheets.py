"""Splits a table's text into cells. Its top shows the delimiter and the header, and polars reads the rest."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import polars as pl

from costmodel.errors import InputError, InputWarning
from costmodel.limits import MAX_FILE_BYTES, MAX_REQUESTS

MAX_CELLS = 2**28
_TOP = re.compile(r"(?:.*\n){0,100}.*")  # the lines among which the header is looked for
_TOTAL = r"(?i)^\W*(grand\W*|sub\W*)?(totals?|sum)\W*$"
_NO_DATA = re.compile(r"\n(?!\d)(?=#|\W*(?:total|sum)|[^\d\n]*$)", re.IGNORECASE | re.MULTILINE)
_QUOTED = r'"[^"]*(?:""[^"]*)*"'


class Row(NamedTuple):
    line: int  # on which it starts
    cells: list[str]  # stripped, and without trailing blanks


class Sheet(NamedTuple):
    path: Path
    text: str
    delimiter: str
    top: list[Row]  # the first rows that are not empty

    def check_rows(self, first_line: int, most: int, fault: str) -> None:
        """Refuses a table that is too long before it is parsed. Only lines with a digit count."""
        lines = self.text.count("\n") + 2 - first_line
        if lines > most and lines - sum(1 for _ in _NO_DATA.finditer(self.text)) > most:
            raise InputError(f"{self.path} {fault}")

    def body(self, first_line: int, header: list[str], columns: Mapping[str, int]) -> pl.DataFrame:
        """The `columns` at their positions, with null for a blank; and each row's `_line` and if it is `_too_wide`.

        Empty rows, comments, totals and the header again are left out.
        """
        most = min(MAX_REQUESTS, MAX_CELLS // len(header))
        self.check_rows(first_line, most, f"is past the limit of {most:,} rows. Use a part of it.")
        data, delimiter = self._plain_csv(first_line)
        schema = {f"cell {position}": pl.String() for position in range(len(header) + 1)}
        cells = pl.col("^cell .*$")
        newlines = pl.sum_horizontal(cells.str.count_matches("\n", literal=True)) if b'"' in data else pl.lit(0)
        label = pl.coalesce(list(schema)[:8])
        is_comment = pl.col("cell 0").str.contains("^# ") | label.str.contains("^#[^!?]*$") & pl.col("cell 1").is_null()
        if 0 not in columns.values():  # such as a prompt, which may start with a heading
            is_comment &= ~pl.any_horizontal(
                pl.col(f"cell {position}").str.contains(r"^\d") for position in columns.values()
            )
        is_header = pl.all_horizontal(
            pl.col(f"cell {position}").eq_missing(name or None) for position, name in enumerate(header)
        )
        frame = (
            pl.scan_csv(
                data,
                separator=delimiter,
                has_header=False,
                schema=schema,
                truncate_ragged_lines=True,
                missing_columns="insert",
                extra_columns="ignore",
                raise_if_empty=False,
            )
            .with_row_index("line", first_line)
            .with_columns(newlines=newlines)
            .with_columns(pl.col("line") + pl.col("newlines").cum_sum() - pl.col("newlines"))
            .with_columns(cells.str.strip_chars().replace("", None))
            .filter(pl.any_horizontal(cells.is_not_null()), ~is_comment.fill_null(False), ~is_header)
            .select(
                _line="line",
                _too_wide=pl.col(f"cell {len(header)}").is_not_null(),
                _total=pl.when(label.str.contains(_TOTAL)).then(label),
                **{name: f"cell {position}" for name, position in columns.items()},
            )
            .collect(engine="streaming")
        )
        return without_rows_named(frame, frame.drop_in_place("_total"), self.path)

    def _plain_csv(self, first_line: int) -> tuple[bytes, str]:
        """The text from a line on, and its delimiter. polars takes neither loose quotes nor runs of spaces."""
        text = "".join(self.text.split("\n", first_line - 1)[first_line - 1 :])
        delimiter = self.delimiter
        if delimiter == " ":
            delimiter = "\t"
            spaces = rf"(?m)({_QUOTED})|^ +|^#.*|( +)"
            text = re.sub(spaces, lambda match: "\t" if match[2] else match[1] or "", text)
        inside = rf"[^{re.escape(delimiter)}\n]"  # a cell

        def quoted(match: re.Match[str]) -> str:
            if match["whole"]:
                return match["whole"]
            if match[0].lstrip().startswith('"') and match[0].count('"') % 2:
                line = first_line + text.count("\n", 0, match.start())
                raise InputError(f'{self.path}, line {line}: a quoted cell does not end. Close it, and write " as "".')
            return '"' + match[0].replace('"', '""') + '"'

        cell_with_quotes = rf'(?<!{inside})(?: *(?P<whole>{_QUOTED}) *(?!{inside})|{inside}*"{inside}*)'
        return (re.sub(cell_with_quotes, quoted, text) if '"' in text else text).encode(), delimiter


def find_sheet(text: str, path: Path, score: Callable[[list[Row]], tuple[int, ...]]) -> Sheet:
    """Splits a text at the delimiter that a `sep=;` line names, or else the first whose top rows `score` best."""
    hint = re.match(r'"?sep=([^\n"])', text, re.IGNORECASE)
    top = "".join(_TOP.findall(text, endpos=2**24)[:1])
    sheets = [Sheet(path, text, delimiter, split(top, delimiter)) for delimiter in (hint[1] if hint else "\t;|, ")]
    return max(sheets, key=lambda sheet: score(sheet.top))


def split(text: str, delimiter: str) -> list[Row]:
    """The rows that are not empty, of a short text whose rows may differ in width."""
    csv.field_size_limit(MAX_FILE_BYTES)  # a cell may hold a prompt, or its ids
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    line = 1
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Row(line, cells))
        line = reader.line_num + 1
    return rows


def without_rows_named(frame: pl.DataFrame, names: pl.Series, path: Path) -> pl.DataFrame:
    """Drops the rows that have a name in `names`, with a warning. `names` is null for the rows to keep."""
    for name in names.drop_nulls().unique(maintain_order=True).head(5):
        warnings.warn(f"{path}: rows named {name!r} are not read as data.", InputWarning, stacklevel=2)
    return frame.filter(names.is_null())
