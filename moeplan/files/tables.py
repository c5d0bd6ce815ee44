"""Reads tables with named columns."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import polars as pl

from costmodel.arrays import Flags
from costmodel.errors import InputError
from moeplan.files.keys import fold
from moeplan.files.numbers import parse_flags, parse_numbers
from moeplan.files.sheets import Row, find_sheet
from moeplan.files.syntax import Place


class NoHeader(InputError):
    """No row of a table names a column that was looked for."""


@dataclass(frozen=True)
class Table:
    """The known columns of a file. They hold text until they are parsed, and null for a blank or unreadable cell."""

    path: Path
    frame: pl.DataFrame
    lines: pl.Series  # where each row starts
    faults: pl.Series  # per row: null, or what is wrong with it and the fix
    delimiter: str = ","
    ignored: Sequence[str] = ()  # the header's other names
    items: pl.Series | None = None  # where each row is in a JSON array

    def place(self, row: int) -> Place:
        return Place(self.path, self.lines[row], None if self.items is None else self.items[row])

    def parsed(self, numbers: Collection[str] = (), whole: Collection[str] = (), flags: Collection[str] = ()) -> Self:
        """The table with these columns parsed as Float64, as far as it has them."""
        numeric = {name: self.frame[name] for name in self.frame.columns if name in numbers or name in whole}
        parsed = parse_numbers(numeric, numeric.keys() & set(whole), self.delimiter)
        parsed |= {name: parse_flags(self.frame[name]) for name in flags if name in self.frame}
        faults = self.faults
        for name, (_, why) in parsed.items():
            if why.count():
                faults = faults.fill_null(f"{name} is '" + self.frame[name].str.head(40) + "', " + why.cast(pl.String))
        frame = self.frame.with_columns(values.alias(name) for name, (values, _) in parsed.items())
        return replace(self, frame=frame, faults=faults)

    def refuse(self, name: str, wrong: Flags | pl.Series, fix: str) -> None:
        """Raise an error for the first row that is `wrong` in this column, if any is."""
        if wrong.any():
            row = pl.Series(wrong).arg_true()[0]
            value = self.frame[name][row]
            shown = f"{value:.15g}" if isinstance(value, float) else f"{value!r:.60}"
            found = "has no value" if value is None else f"is {shown}"
            raise InputError(f"{self.place(row)}: {name} {found}. {fix}")

    def check(self, required: Iterable[str] = ()) -> None:
        """Raise the first fault, or the first empty cell in a `required` column."""
        if self.faults.count():
            row = self.faults.is_not_null().arg_true()[0]
            raise InputError(f"{self.place(row)}: {self.faults[row]}")
        for name in required:
            if name not in self.frame:
                raise InputError(f"{self.path}: the column {name!r} is missing. Add it to the header.")
            self.refuse(name, self.frame[name].is_null(), "Fill it in, or remove the row.")


def read_whole_table(text: str, path: Path, names: Sequence[str]) -> Table:
    """As `read_table`, with all of its other columns too."""
    return read_table(text, path, [*read_table(text, path, names).ignored, *names])


def read_table(text: str, path: Path, names: Iterable[str]) -> Table:
    """The columns that have these `names`, as text. The header is the row with most of them."""
    known = {fold(name): name for name in names}

    def known_names(row: Row) -> int:
        return len(known.keys() & map(fold, row.cells))

    def score(rows: list[Row]) -> tuple[int, int]:
        """A table with one known column still needs the delimiter that parts it from the others."""
        return max(((known_names(row), -max(map(len, row.cells))) for row in rows), default=(0, 0))

    sheet = find_sheet(text, path, score)
    line, header = max(sheet.top, key=known_names, default=Row(1, []))
    positions: dict[str, int] = {}
    for position, cell in enumerate(header):
        name = known.get(fold(cell))
        if name and positions.setdefault(name, position) != position:
            raise InputError(f"{path}, line {line}: the column {name!r} appears twice. Keep one.")
    # With spaces as the delimiter, an unknown word may be part of a title, or of a name such as "Batch per GPU".
    if not positions or (sheet.delimiter == " " and len(positions) < len(header)):
        raise NoHeader(f"{path} has no header row that names a known column. Known: {', '.join(known.values())}.")

    body = sheet.body(line + 1 + "".join(header).count("\n"), header, positions)
    if body.is_empty():
        raise InputError(f"{path} has a header but no rows.")
    too_wide = f"the row has more cells than the header's {len(header)}. Quote cells that hold {sheet.delimiter!r}."
    faults = body.select(pl.when("_too_wide").then(pl.lit(too_wide))).to_series()
    ignored = [cell for position, cell in enumerate(header) if cell and position not in positions.values()]
    return Table(path, body.select(list(positions)), body["_line"], faults, sheet.delimiter, ignored)
