"""Finds the header of a table of loads, and reads from it which columns are labels and which are counts."""

import re
import warnings
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from costmodel.errors import InputError, InputWarning
from moeplan.files.keys import fold
from moeplan.files.sheets import Row, Sheet, find_sheet

Axis = Literal["window", "layer", "expert", "rank", "local"]
FORMS = "Use the header layer,e0,e1,… or expert,layer_0,layer_1,… or layer,expert,count; each may have a step column."

_WORDS: dict[Axis, str] = {
    "layer": "layer|lyr|block|l",
    "expert": "expert|exp|e",
    "window": "window|step|iteration|iter|pass|batch|sample|snapshot|interval|timestamp|timestep|time|date",
    "rank": "(ep|dp|tp)?rank|gpu|device",
    "local": "local(expert|exp|slot)?|expertlocal",
}
_FILLER = "(moe|model|decoder|logical|routed|global|forward|decode|id|idx|index|no|nr|num|number|name)*"
_COUNT = re.compile(r"(num|n|total|sum|expert|logical|routed|of)*(token|count|load|hit|freq|frequency|value|n|s)+")
_INDEX = re.compile(r"|index|idx|id|no|row|rowlabels|unnamed0")
_NUMBER = re.compile(r"'?[+\-−]?[.,]?\d[\d.,'’\s_]*(e[+-]?\d+)?", re.IGNORECASE)


class Header(NamedTuple):
    line: int  # the line of the first row of counts
    names: list[str]  # [column], blank where it has none
    labels: dict[int, Axis | None]  # by position; None where the header does not say what they label
    counts: list[int]  # the positions of the columns that hold counts
    across: Axis | None  # the axis that runs across those columns, as their names say
    numbers: list[int] | None  # the number in each of those names


@lru_cache(maxsize=256)
def axis_named(name: str) -> Axis | None:
    """The axis that a name such as `layer_id` stands for. A corner such as `layer/expert` names the rows first."""
    name = fold(re.split(r"[/\\]", name)[0])
    return next((axis for axis, words in _WORDS.items() if re.fullmatch(f"{_FILLER}({words})s?{_FILLER}", name)), None)


def numbered(name: str, axis: Axis | None = None) -> tuple[str, int] | None:
    """A number in a name, with the word before it: `model.layers.3.mlp` gives `layers` and 3.

    Of several numbers, it takes the one whose word names `axis`, or else the first.
    """
    if re.fullmatch(r"\d(\.\d+)?e\+?0?\d", name, re.IGNORECASE):  # as numpy.savetxt writes it
        return "", round(float(name))
    found = [(word.lower(), int(digits)) for word, digits in re.findall(r"([^\W\d_]*)[\W_]*(\d{1,18})", name[:100])]
    if not found or name.startswith("-"):
        return None
    return next((pair for pair in found if axis_named(pair[0]) == (axis or "layer")), found[0])


def find_header(text: str, path: Path) -> tuple[Sheet, Header]:
    text = re.sub(r"\A# ?(?=.*\d[,;\s]+[^\W\d]+\d+\n|layer\w*[,;\t])", "", text)  # numpy.savetxt's header
    sheet = find_sheet(text, path, _numeric_cells)
    rows = [row for row in sheet.top if not sheet.delimiter.join(row.cells).startswith("# ")]
    first = next((index for index, row in enumerate(rows) if _is_data(row.cells)), None)
    if first is None:
        raise InputError(f"{path} has no rows of numbers.")
    if first + 1 < len(rows) and _numbers_the_columns(rows[first].cells, rows[first + 1].cells):
        first = next((index for index in range(first + 1, len(rows)) if len(rows[index].cells) > 1), first + 1)
    width = Counter(len(row.cells) for row in rows[first:]).most_common(1)[0][0]
    above = [row for row in rows[:first] if len(row.cells) >= max(2, width - 1)]
    if named := [row for row in above if _names_loads(row.cells)]:
        names = named[-1].cells
        for row in rows[:first]:
            if row.line > named[-1].line and len(row.cells) == 1 and axis_named(row.cells[0]):
                names = [*row.cells, *names[1:]]  # pandas names a pivot table's columns above, and its rows below
        below = (row.line for row in rows if row.line > named[-1].line and re.search(r"\d", "".join(row.cells)))
        return sheet, _read(Row(next(below), names), rows[first].cells, width, path)  # past a row of units
    if above and len(above[-1].cells) == width and above[-1].line == rows[first].line - 1 and sheet.delimiter != " ":
        raise InputError(f"{path} has the columns {', '.join(above[-1].cells):.200}, which name no experts. {FORMS}")
    labels: dict[int, Axis | None] = {} if _NUMBER.fullmatch(rows[first].cells[0]) else {0: None}
    return sheet, Header(rows[first].line, [""] * width, labels, list(range(len(labels), width)), None, None)


def _numeric_cells(rows: list[Row]) -> tuple[int, int]:
    """Scores a delimiter. The right one leaves the most rows of numbers, and the fewest words in them."""
    data = [row.cells for row in rows if _is_data(row.cells)]
    return len(data), -sum(not _NUMBER.fullmatch(cell) for cells in data for cell in cells[:20])


def _is_data(cells: list[str]) -> bool:
    """Whether a row holds counts. Its labels may be words, as in `L0,e7,1200`."""
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells[:20])
    labels = sum(bool(name and axis_named(name[0])) for name in map(numbered, cells[:20]))
    needed = len(cells[:20]) + (1 if len(cells) > 2 else 0)
    return len(cells) > 1 and numbers > 0 and 2 * (numbers + labels) >= needed


def _numbers_the_columns(cells: list[str], below: list[str]) -> bool:
    """Whether a row is a header that numbers the columns, as in `layer,0,1,2`, `,0,1,2` or `0,1,2,3,4,5,6,7`."""
    if len(cells[0]) > 1 and axis_named(cells[0]):
        return cells[0] != below[0]
    numbers = sorted(int(cell) for cell in cells if cell.isdecimal() and len(cell) < 10)
    if len(numbers) < 2 or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        return False
    if _NUMBER.fullmatch(cells[0]):
        return len(cells) >= 8 and numbers[0] <= 1 and cells == list(map(str, numbers)) and cells != below
    return bool(_INDEX.fullmatch(fold(cells[0])))


def _names_loads(names: list[str]) -> bool:
    words = Counter(name[0] for name in map(numbered, names) if name)
    return max(words.values(), default=0) > 1 or any(axis_named(name) in ("layer", "expert") for name in names)


def _read(header: Row, first_row: list[str], width: int, path: Path) -> Header:
    names = header.cells
    if width > len(names):  # the first column has no name, or else the last holds notes
        names = ["", *names] if _NUMBER.fullmatch(first_row[-1]) else [*names, ""]
    if slots := [name for name in names if re.fullmatch(r"(slot|physical)\D*", fold(name))]:
        raise InputError(f"{path}: the column {slots[0]!r} is of slots. Add up the counts of each expert's replicas.")
    labels: dict[int, Axis | None] = {}
    series = {}  # the word and the number in the name of each numbered column
    for column, cell in enumerate(names):
        if axis := axis_named(cell):
            labels[column] = axis
        elif word_and_number := numbered(cell):
            series[column] = word_and_number
    axes = set(labels.values())
    is_long = "layer" in axes and bool(axes & {"expert", "local"})
    if is_long:
        series = {column: name for column, name in series.items() if axis_named(name[0]) in ("window", "rank")}
    if series:
        word = Counter(word for word, _ in series.values()).most_common(1)[0][0]
        counts = [column for column in series if series[column][0] == word]
        across = axis_named(word)
        numbers = [series[column][1] for column in counts]
        if len(set(numbers)) < len(numbers):
            twice = next(column for count, column in enumerate(counts) if numbers[count] in numbers[:count])
            raise InputError(f"{path}: the column {names[twice]!r} appears twice. {FORMS}")
    elif is_long:
        counts = _count_column(names, labels, path)
        across = numbers = None
    else:
        raise InputError(f"{path} has the columns {', '.join(names):.200}, which name no experts. {FORMS}")

    is_index = bool(_INDEX.fullmatch(fold(names[0]))) or not _NUMBER.fullmatch(first_row[0])
    if is_index and 0 not in (*labels, *counts) and not axes & {"layer", "expert"}:
        labels[0] = None
    first_column = 1 if is_index else 0
    if ignored := sorted(set(range(first_column, len(names))) - {*labels, *counts}):
        listed = ", ".join(repr(names[column]) if names[column] else f"column {column + 1}" for column in ignored)
        warnings.warn(f"{path}: not read as counts: {listed:.200}.", InputWarning, stacklevel=2)
    return Header(header.line, names, labels, counts, across, numbers)


def _count_column(names: list[str], labels: dict[int, Axis | None], path: Path) -> list[int]:
    """The position of the counts, in a table with a row for each layer and expert."""
    others = [column for column, name in enumerate(names) if column not in labels and not _INDEX.fullmatch(fold(name))]
    counts = others if len(others) == 1 else [column for column in others if _COUNT.fullmatch(fold(names[column]))]
    if len(counts) != 1:
        raise InputError(f"{path}: any of {', '.join(names):.200} could be the counts. Keep one, named count.")
    return counts
