"""Tells from a table's header which columns hold expert loads, and what the others say about them."""

import re
import warnings
from collections import Counter
from typing import NamedTuple

from costmodel.errors import InputError, InputWarning
from moeplan.files.axes import Axis, axis_named, numbers_in, pattern_of
from moeplan.files.grids import SUMMARY, Grid
from moeplan.files.text import fold

_INDEX = re.compile(r"|index|idx|id|no|row|rowlabels|unnamed0")
_COUNT = re.compile(r"(num|n|total|sum|expert|logical|routed|of)*(token|count|load|hit|freq|frequency|value|n|s)+")
_SLOT = re.compile(r"(slot|physical|localexpert)\D*")
FORMS = "Use the header layer,e0,e1,… or expert,layer_0,layer_1,… or layer,expert,count; each may have a step column."


class Columns(NamedTuple):
    labels: dict[int, Axis | None]  # by position; None where the header does not say what they label
    counts: list[int]
    numbers: dict[Axis | None, list[int]]  # in the names of `counts`, by the axis that those say


def find_roles(grid: Grid) -> Columns:
    header, path = grid.header, grid.path
    for name in (name for name in header if _SLOT.fullmatch(fold(name))):
        raise InputError(f"{path}: the column {name!r} is of slots. Add up the counts of each expert's replicas.")
    labels: dict[int, Axis | None] = {at: axis for at, name in enumerate(header) if (axis := _label_axis(name, at))}
    has_index = grid.holds_text[0] or (any(header) and _INDEX.fullmatch(fold(header[0])))
    rest = [at for at in range(bool(has_index), len(header)) if at not in labels and not grid.holds_text[at]]
    named = {"layer", "expert"} & set(labels.values())
    counts = _count_column(grid, rest) if len(named) == 2 else _series(grid, rest, is_of_loads=bool(named))
    if not counts:
        raise InputError(f"{path} has no column of counts. {FORMS}")

    if 0 not in (*labels, *counts) and not named:
        labels[0] = None
    if ignored := sorted(set(range(bool(has_index), len(header))) - {*labels, *counts}):
        names = ", ".join(repr(header[at]) if header[at] else f"column {at + 1}" for at in ignored)
        warnings.warn(f"{path}: not read as counts: {names:.200}.", InputWarning, stacklevel=2)
    return Columns(labels, counts, _numbers([header[at] for at in counts], grid))


def _label_axis(name: str, position: int) -> Axis | None:
    """Further on, a lone letter is a spreadsheet's name for a column."""
    return axis_named(name) if len(name) > 1 or position < 3 else None


def _count_column(grid: Grid, rest: list[int]) -> list[int]:
    """Of a long table, which has a row for each layer and expert; or else its columns of steps."""
    names = [grid.header[at] for at in rest]
    if len(rest) <= 1:
        return rest
    if steps := [at for at in rest if [axis for axis, _ in numbers_in(grid.header[at])] in (["window"], ["rank"])]:
        return steps
    if len(named := [at for at in rest if _COUNT.fullmatch(fold(grid.header[at]))]) != 1:
        raise InputError(f"{grid.path}: any of {', '.join(names):.200} could be the counts. Keep one, named count.")
    return named


def _series(grid: Grid, rest: list[int], is_of_loads: bool) -> list[int]:
    """The columns that are named alike, such as `e0` to `e255`, or that have no names."""
    header = grid.header
    rest = [at for at in rest if pattern_of(header[at]) or not SUMMARY.search(header[at])]
    patterns = Counter(pattern_of(header[at]) for at in rest)
    for usual, count in patterns.most_common():
        if usual and (count > 1 or len(rest) == 1):
            return [at for at in rest if pattern_of(header[at]) == usual]
    if not is_of_loads and any(len(header[at]) > 2 for at in rest):
        raise InputError(f"{grid.path} has the columns {', '.join(header):.200}, which name no experts. {FORMS}")
    return rest


def _numbers(names: list[str], grid: Grid) -> dict[Axis | None, list[int]]:
    """Nothing, unless each name has its own number, or numbers for named axes as in `layer3_expert7`."""
    found = [numbers_in(name) for name in names]
    axes = [axis for axis, _ in found[0]]
    if not axes or any(len(own) != len(axes) for own in found) or (len(axes) > 1 and None in axes):
        return {}
    for own, count in Counter(map(tuple, found)).most_common(1):
        if count > 1:
            raise InputError(f"{grid.path}: the column {names[found.index(list(own))]!r} appears twice. Keep one.")
    return {axis: [own[at][1] for own in found] for at, axis in enumerate(axes)}
