"""Turns a piece of a large table into arrays of numbers."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

import numpy as np

from costmodel.arrays import Floats
from costmodel.errors import InputError

_MAY_PART_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")


def as_numbers(
    columns: Mapping[str, Sequence[str]], whole: Collection[str], delimiter: str, place: Callable[[str, int], str]
) -> dict[str, Floats]:
    """Each column's values, with NaN for a blank. `place` names a column's cell, for the error if it is unreadable.

    Plain digits, which is what programs write, are read without polars: it takes 900 MB of address space.
    """
    with suppress(ValueError, OverflowError):
        return {name: _plain(cells, name in whole, delimiter) for name, cells in columns.items()}
    import polars as pl

    from moeplan.files.numbers import parse_numbers

    series = {name: pl.Series([cell or None for cell in cells], dtype=pl.String) for name, cells in columns.items()}
    parsed = parse_numbers(series, whole, delimiter)
    for name, (_, faults) in parsed.items():
        for row in faults.is_not_null().arg_true().head(1):
            raise InputError(f"{place(name, row)} is {columns[name][row]!r:.40}, {faults[row]}")
    return {name: values.to_numpy() for name, (values, _) in parsed.items()}


def _plain(cells: Sequence[str], whole: bool, delimiter: str) -> Floats:
    """A point is surely decimal in a comma-separated file, or where it cannot be parting thousands."""
    values = np.array([cell or "nan" for cell in cells], np.float64)
    if np.isinf(values).any() or (whole and (values % 1 > 0).any()):
        raise ValueError
    points = [] if delimiter == "," else [cell for cell in cells if "." in cell]
    if points and all(_MAY_PART_THOUSANDS.fullmatch(cell) for cell in points):
        raise ValueError
    return values
