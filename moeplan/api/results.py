"""What the results of the Python functions share: their tables, and how a notebook shows one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from costmodel.specs import Spec

if TYPE_CHECKING:
    import polars as pl


def frame(rows: Iterable[Spec | Mapping[str, Any]]) -> pl.DataFrame:
    import polars as pl

    records = [row.model_dump() if isinstance(row, Spec) else row for row in rows]
    return pl.DataFrame(records, infer_schema_length=None)


def html_table(caption: str, rows: Sequence[Sequence[object]]) -> str:
    """The first row is the heading. None shows as a dash."""

    def line(tag: str, row: Sequence[object]) -> str:
        return "".join(f"<{tag}>{escape('-' if cell is None else str(cell))}</{tag}>" for cell in row)

    body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows[1:])
    return f"<p>{escape(caption)}</p><table><thead><tr>{line('th', rows[0])}</tr></thead><tbody>{body}</tbody></table>"
