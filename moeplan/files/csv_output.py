"""Writes CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """The rows as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_escape_formula, names))
    writer.writerows([_escape_formula(row.get(name)) for name in names] for row in rows)
    return out.getvalue()


def _escape_formula(cell: Any) -> Any:
    """Escapes a formula at the start, and after a semicolon or a tab, where some spreadsheets start a new cell."""
    if not isinstance(cell, str):
        return cell
    return re.sub(r"(^|[;\t\n])(?=[\s\"]*[=+\-@])", r"\1'", cell.replace("\r", "\n"))
