"""Writes CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any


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
