"""AIPerf's summary as a table, which is put in the keys of its JSON."""

import re
from pathlib import Path
from typing import Any

import polars as pl

from costmodel.errors import InputError
from moeplan.files.keys import fold
from moeplan.files.numbers import parse_numbers
from moeplan.files.results.clients import AIPERF
from moeplan.files.sheets import find_sheet, split


def is_table(content: str) -> bool:
    return bool(re.search(r"^\W*metric\W+avg\b", content, re.IGNORECASE | re.MULTILINE))


def read_metrics(text: str, path: Path) -> dict[str, Any]:
    """The mean and the unit of each metric. Each section has a header, and names are like `Request Latency (ms)`."""
    delimiter = find_sheet(text, path, lambda rows: (sum(fold(row.cells[0]) == "metric" for row in rows),)).delimiter
    known = {fold(name): name for name in (path.partition(".")[0] for path in AIPERF.values())}
    column = 1
    found = {}
    for line, cells in split(text, delimiter):
        label, _, unit = cells[0].partition("(")
        if fold(label) == "metric":
            column = next((position for position, cell in enumerate(cells) if fold(cell) in ("avg", "value")), 1)
        elif (name := known.get(fold(label))) and column < len(cells):
            found[name] = line, cells[column], unit.rstrip(")")
    means = pl.Series([cell for _, cell, _ in found.values()], dtype=pl.String)
    values, faults = parse_numbers({"avg": means}, (), delimiter)["avg"]
    for (name, (line, cell, _)), fault in zip(found.items(), faults, strict=True):
        if fault:
            raise InputError(f"{path}, line {line}: {name} is {cell!r:.40}, {fault}")
    return {name: {"avg": avg, "unit": unit} for (name, (_, _, unit)), avg in zip(found.items(), values, strict=True)}
