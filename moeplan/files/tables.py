"""Reads tables with named columns, and writes CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from costmodel.errors import InputError
from costmodel.limits import MAX_REQUESTS
from moeplan.files.rows import HEADER_LINES, Row, check_rows, read_rows, without_totals
from moeplan.files.text import fold, read_lines, split_lines

if TYPE_CHECKING:
    import polars as pl


class NoHeader(InputError):
    """No row of a table names a column that was looked for."""


@dataclass(frozen=True)
class Table:
    """The known columns of a file, with null for a blank or unreadable cell."""

    path: Path
    frame: pl.DataFrame
    lines: pl.Series  # where each row starts
    faults: pl.Series  # per row: null, or a message that names the place, the value and the fix
    ignored: list[str]  # the header's other names

    def check(self, required: Iterable[str] = ()) -> None:
        """Raise the first fault, or the first empty cell in a `required` column."""
        if len(faults := self.faults.drop_nulls()):
            raise InputError(faults[0])
        for name in required:
            if name not in self.frame:
                raise InputError(f"{self.path}: the column {name!r} is missing. Add it to the header.")
            for line in self.lines.filter(self.frame[name].is_null()).head(1):
                raise InputError(f"{self.path}, line {line}: {name} has no value. Fill it in, or remove the row.")


def read_table(
    path: Path,
    text: Collection[str] = (),
    numbers: Collection[str] = (),
    whole: Collection[str] = (),
    *,
    flags: Collection[str] = (),
    content: str | None = None,
) -> Table:
    """The columns named in `text` (String), `numbers`, `whole` and `flags` (Float64) that the file has.

    `content` is the file's text, where the caller has read it already.
    """
    import polars as pl

    from moeplan.files.numbers import parse_flags, parse_numbers

    source = split_lines(content) if content else read_lines(path)
    delimiter, header, positions, body = find_columns(source, path, (*text, *numbers, *whole, *flags))
    cells = _columns(body, positions)
    lines, widths = cells.drop_in_place("_line"), cells.drop_in_place("_width")
    numeric = {name: cells[name] for name in positions if name in numbers or name in whole}
    parsed = parse_numbers(numeric, numeric.keys() & set(whole), delimiter)
    parsed |= {name: parse_flags(cells[name]) for name in positions if name in flags}
    fault = pl.coalesce(
        pl.when(widths > len(header)).then(pl.lit(too_wide(header, delimiter))),
        *(pl.lit(f"{name} is '") + cells[name].str.head(40) + "', " + why for name, (_, why) in parsed.items()),
    )
    faults = pl.select(pl.lit(f"{path}, line ") + lines.cast(pl.String) + ": " + fault).to_series()
    frame = cells.with_columns(**{name: values for name, (values, _) in parsed.items()})
    ignored = [cell for at, cell in enumerate(header) if cell and at not in positions.values()]
    return Table(path, frame, lines, faults, ignored)


class FoundColumns(NamedTuple):
    delimiter: str
    header: list[str]
    positions: dict[str, int]  # of the known names that the header has
    body: Iterator[Row]


def find_columns(lines: Iterable[str], path: Path, names: Iterable[str]) -> FoundColumns:
    """The header is the row with most of the known `names`."""
    known = {fold(name): name for name in names}
    delimiter, rows = read_rows(lines, path, known.keys())
    top = list(islice(rows, HEADER_LINES))
    header_line, header = max(top, key=lambda row: len(known.keys() & map(fold, row[1])), default=(0, []))
    positions: dict[str, int] = {}
    for position, cell in enumerate(header):
        if (name := known.get(fold(cell))) and positions.setdefault(name, position) != position:
            raise InputError(f"{path}, line {header_line}: the column {name!r} appears twice. Keep one.")
    # With spaces as the delimiter, an unknown word may be part of a title, or of a name such as "Batch per GPU".
    if not positions or (delimiter == " " and len(positions) < len(header)):
        raise NoHeader(f"{path} has no header row that names a known column. Known: {', '.join(known.values())}.")
    check_rows(
        lines, header_line, MAX_REQUESTS, f"{path} is past the limit of {MAX_REQUESTS:,} rows. Use a part of it."
    )
    body = without_totals((row for row in chain(top, rows) if row[0] > header_line and row[1] != header), path)
    if not (first := next(body, None)):
        raise InputError(f"{path} has a header but no rows.")
    return FoundColumns(delimiter, header, positions, chain([first], body))


def too_wide(header: Sequence[str], delimiter: str) -> str:
    return f"the row has more cells than the header's {len(header)}. Quote cells that hold {delimiter!r}."


def _columns(rows: Iterator[Row], positions: Mapping[str, int]) -> pl.DataFrame:
    """The cells at `positions`, and each row's `_line` and `_width`. Works in chunks, to save memory."""
    import polars as pl

    frames = []
    while chunk := list(islice(rows, 4096)):
        columns = {name: [cells[at] if at < len(cells) else "" for _, cells in chunk] for name, at in positions.items()}
        places = {"_line": [line for line, _ in chunk], "_width": [len(cells) for _, cells in chunk]}
        frames.append(pl.DataFrame({**columns, **places}))
    return pl.concat(frames, rechunk=True).with_columns(pl.col(pl.String).replace("", None))


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Text that a spreadsheet would run gets a leading apostrophe."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_escape_formula, names))
    writer.writerows([_escape_formula(row.get(name)) for name in names] for row in rows)
    return out.getvalue()


def _escape_formula(cell: Any) -> Any:
    """Also escapes what follows a semicolon or a tab, where some spreadsheets start a new cell."""
    return re.sub(r"(^|[;\t\n])(?=[\s\"]*[=+\-@])", r"\1'", cell.replace("\r", "\n")) if isinstance(cell, str) else cell
