"""Reads tables as spreadsheets and people write them, and writes CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from costmodel.errors import InputError, InputWarning
from costmodel.limits import MAX_REQUESTS
from moeplan.files.text import BLANKS, fold, read_text

if TYPE_CHECKING:
    import numpy as np
    import polars as pl
    from numpy.typing import NDArray

_DELIMITERS = "\t;|, "  # by rising chance of also being part of a cell
_HEADER_LINES = 100  # the header is looked for among this many
_NUMBER = re.compile(r"[+\-−]?[.,]?\d[\d.,'’\s_]*(e[+-]?\d+)?|nan|-?inf", re.IGNORECASE)
_LABEL_HEADERS = {"", "layer", "layers", "layerid", "layeridx", "layerindex", "index", "id", "row", "unnamed0"}
_TOTALS = {"total", "totals", "grandtotal", "sum", "mean", "average"}


class _Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, without trailing blanks


@dataclass(frozen=True)
class Table:
    """The known columns of a file, with null for a blank or unreadable cell."""

    path: Path
    frame: pl.DataFrame
    lines: pl.Series  # where each row starts
    faults: pl.Series  # per row: null, or a message that names the place, the value and the fix
    ignored: list[str]  # the header's other names

    def check(self, required: Iterable[str] = ()) -> None:
        """Raise the first fault, or the first gap in a `required` column."""
        if len(faults := self.faults.drop_nulls()):
            raise InputError(faults[0])
        for name in required:
            if name not in self.frame:
                raise InputError(f"{self.path}: the column {name!r} is missing. Add it to the header.")
            for line in self.lines.filter(self.frame[name].is_null()).head(1):
                raise InputError(f"{self.path}, line {line}: {name} has no value. Fill it in, or remove the row.")


class Grid(NamedTuple):
    values: NDArray[np.float64]  # [row, column]
    lines: list[int]  # [row]
    labels: list[str] | None  # [row]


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

    content, delimiters = _take_sep_line(content or read_text(path))
    known = {fold(name): name for name in (*text, *numbers, *whole, *flags)}
    delimiter, header = _find_header(content, delimiters, known, path)
    positions: dict[str, int] = {}
    for position, cell in enumerate(header.cells):
        if (name := known.get(fold(cell))) and positions.setdefault(name, position) != position:
            raise InputError(f"{path}, line {header.line}: the column {name!r} appears twice. Keep one.")

    rows = (r for r in _rows(content, delimiter, path) if r.line > header.line and r.cells != header.cells)
    cells, lines, widths = _columns(rows, positions, path)
    numeric = {name: cells[name] for name in positions if name in numbers or name in whole}
    parsed = parse_numbers(numeric, numeric.keys() & set(whole), delimiter)
    parsed |= {name: parse_flags(cells[name]) for name in positions if name in flags}
    too_wide = f"the row has more cells than the header's {len(header.cells)}. Quote cells that hold {delimiter!r}."
    fault = pl.coalesce(
        pl.when(widths > len(header.cells)).then(pl.lit(too_wide)),
        *(pl.lit(f"{name} is '") + cells[name].str.head(40) + "', " + why for name, (_, why) in parsed.items()),
    )
    faults = pl.select(pl.lit(f"{path}, line ") + lines.cast(pl.String) + ": " + fault).to_series()
    frame = cells.with_columns(**{name: values for name, (values, _) in parsed.items()})
    return Table(path, frame, lines, faults, [cell for cell in header.cells if cell and fold(cell) not in known])


def read_grid(path: Path, whole: bool = False) -> Grid:
    """A rectangle of finite numbers; a title, a header row and a column of labels are optional.

    Columns that the header numbers come in that order. With `whole` the numbers are counts, so `1,234` is 1234.
    """
    import polars as pl

    from moeplan.files.numbers import parse_numbers

    content, delimiters = _take_sep_line(read_text(path))
    sample = [line for line in content.split("\n", _HEADER_LINES)[:_HEADER_LINES] if line.strip()]
    delimiter = next((d for d in delimiters if 2 * sum(d in line for line in sample) >= len(sample)), ",")
    header, body = _split_grid(list(_rows(content, delimiter, path)), path)
    remarks = None
    if header and all(len(row.cells) > 1 and _is_remark(row.cells[-1]) for row in body):
        remarks, body = [row.cells[-1] for row in body], [_Row(line, cells[:-1]) for line, cells in body]
        header = header[: len(body[0].cells)]
        warnings.warn(f"{path}: the last column holds text, so it is not read as data.", InputWarning, stacklevel=2)
    skip = int(_has_labels(header, body))
    width = Counter(len(row.cells) for row in body).most_common(1)[0][0] - skip
    for row in body:
        if len(row.cells) - skip != width:
            raise InputError(
                f"{path}, line {row.line}: the row has {len(row.cells) - skip} values where others have {width}. "
                "Give every row the same number."
            )
    cells = pl.Series([cell or None for row in body for cell in row.cells[skip:]], dtype=pl.String)
    values, faults = parse_numbers({"grid": cells}, ["grid"] if whole else [], delimiter)["grid"]
    for index in values.is_null().arg_true().head(1):
        line, row_cells = body[index // width]
        column = index % width + skip
        why = faults[index] or "which is not a number. Write 0 where there is nothing."
        raise InputError(f"{path}, line {line}: column {column + 1} is {row_cells[column]!r:.40}, {why}")
    labels = [row.cells[0] for row in body] if skip else remarks
    grid = values.to_numpy().reshape(len(body), width)[:, _column_order(header[-width:], width)]
    return Grid(grid, [row.line for row in body], labels)


def csv_text(table: pl.DataFrame | Iterable[Mapping[str, Any]]) -> str:
    """CSV of a frame, or of rows by column name. Text that a spreadsheet would run gets a leading apostrophe."""
    if hasattr(table, "iter_rows") and hasattr(table, "columns"):  # a frame, told without importing polars
        names, rows = list(table.columns), list(table.iter_rows(named=True))
    else:
        rows = list(table)
        names = list(dict.fromkeys(name for row in rows for name in row))
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_inert, names))
    writer.writerows([_inert(row.get(name)) for name in names] for row in rows)
    return out.getvalue()


def _inert(cell: Any) -> Any:
    """Also guards what follows a semicolon or a tab, where another country's spreadsheet would start a cell."""
    return re.sub(r"(^|[;\t\n])(?=[\s\"]*[=+\-@])", r"\1'", cell.replace("\r", "\n")) if isinstance(cell, str) else cell


def _take_sep_line(content: str) -> tuple[str, str]:
    """Excel's first line `sep=;` names the delimiter. Returns the text without it, and the delimiters to try."""
    if named := re.match(r'"?sep=([^\n"])"?.*', content, re.IGNORECASE):
        return content[named.end() :], named[1]
    return content, _DELIMITERS


def _rows(content: str, delimiter: str, path: Path, strict: bool = True) -> Iterator[_Row]:
    """The rows that hold something, without comments."""
    content = re.sub(rf'" +(?=\n|{re.escape(delimiter)})', '"', content) if delimiter != " " else content
    lines = (match[0] for match in re.finditer(r".*\n|.+", content))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for raw in reader:
            cells = list(map(str.strip, raw))
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (cells[0].startswith("#") and (len(cells) == 1 or cells[0].startswith("# "))):
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path}, line {line}: a quoted cell does not end properly ({error}). Close it, and write " in it as "".'
        ) from None


def _find_header(content: str, delimiters: str, known: Mapping[str, str], path: Path) -> tuple[str, _Row]:
    """The delimiter and the row that give the most known column names."""
    top = "\n".join(content[: 2**17].split("\n")[:_HEADER_LINES])
    order = sorted(delimiters, key=lambda delimiter: delimiter != ",")
    candidates = [(d, row) for d in order for row in _rows(top, d, path, strict=False)]

    def score(candidate: tuple[str, _Row]) -> int:
        delimiter, row = candidate
        hits = len(known.keys() & map(fold, row.cells))
        return hits if delimiter != " " or hits == len(row.cells) else 0  # a title's words are not columns

    best = max(candidates, key=score, default=None)
    if best is None or not score(best):
        raise InputError(f"{path} has no header row that names a known column. Known: {', '.join(known.values())}.")
    return best


def _columns(
    rows: Iterator[_Row], positions: Mapping[str, int], path: Path
) -> tuple[pl.DataFrame, pl.Series, pl.Series]:
    """The cells at `positions`, and each row's line and width. Works in chunks, so that few strings live at once."""
    import polars as pl

    frames, lines, widths = [], pl.Series(dtype=pl.Int64), pl.Series(dtype=pl.Int64)
    while chunk := list(islice(rows, 4096)):
        columns = list(islice(zip_longest(*(row.cells for row in chunk), fillvalue=""), max(positions.values()) + 1))
        cells = {name: columns[at] if at < len(columns) else [""] * len(chunk) for name, at in positions.items()}
        frames.append(pl.DataFrame(cells, schema=dict.fromkeys(cells, pl.String)))
        lines.append(pl.Series([row.line for row in chunk]))
        widths.append(pl.Series([len(row.cells) for row in chunk]))
        if len(lines) > MAX_REQUESTS:
            raise InputError(f"{path} is past the limit of {MAX_REQUESTS:,} rows. Use a part of it.")
    if not frames:
        raise InputError(f"{path} has a header but no rows.")
    return pl.concat(frames, rechunk=True).select(pl.all().replace("", None)), lines.rechunk(), widths.rechunk()


def _split_grid(rows: list[_Row], path: Path) -> tuple[list[str], list[_Row]]:
    """The header's cells, if there is one, and the rows of numbers."""
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0] if rows else 0
    start = next((index for index, row in enumerate(rows) if not _is_heading(row.cells, width)), None)
    if start is None:
        raise InputError(f"{path} has no rows of numbers.")
    first = rows[start].cells
    names_corner = not any(map(str.isdigit, first[0])) and _counts_up(first[1:], 2)
    if start + 1 < len(rows) and (names_corner or _counts_up(first, 8)):  # columns named by their numbers
        start += 1
    header = rows[start - 1].cells if start and len(rows[start - 1].cells) >= max(2, width - 1) else []
    for name in [*header, *(row.cells[0] for row in rows[start:])]:
        if fold(name) in _TOTALS:
            raise InputError(f"{path}: the row or column {name!r} would be read as data. Remove it.")
    return header, rows[start:]


def _is_heading(cells: Sequence[str], width: int) -> bool:
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return numbers < len(cells) and 2 * numbers < width


def _column_order(names: Sequence[str], width: int) -> list[int]:
    """Positions by the number in each column's name, as in `ep_7`, if every one has its own; else as they come."""
    numbers = [re.findall(r"\d{1,9}", name) for name in names]
    positions = {int(found[0]): position for position, found in enumerate(numbers) if len(found) == 1}
    return [positions[number] for number in sorted(positions)] if len(positions) == width else list(range(width))


def _is_remark(cell: str) -> bool:
    return cell[0].isalpha() and cell.lower() not in BLANKS and not _NUMBER.fullmatch(cell)


def _has_labels(header: Sequence[str], body: Sequence[_Row]) -> bool:
    first = [row.cells[0] for row in body]
    if 2 * sum(not _NUMBER.fullmatch(cell) for cell in first) > len(first):
        return True
    if header:
        return fold(header[0]) in _LABEL_HEADERS or len(header) == len(body[0].cells) - 1 or _counts_up(first, 8)
    return _counts_up(first, 8)


def _counts_up(cells: Sequence[str], least: int) -> bool:
    """Whether the cells read 0, 1, 2... or 1, 2, 3..., and are enough of them for that to be no accident."""
    return len(cells) >= least and any(list(cells) == [str(s + i) for i in range(len(cells))] for s in (0, 1))
