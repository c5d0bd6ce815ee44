"""Reads points: a table with one serving instance to a row, and what was measured on it."""

from __future__ import annotations

import difflib
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from costmodel.errors import InputWarning
from costmodel.layout import BATCH_FIELDS, FIELDS, SWITCHES
from moeplan.files.tables import read_table
from moeplan.files.text import BLANKS

if TYPE_CHECKING:
    import polars as pl

_FREE_TEXT = ("id", "model", "gpu", "source", "notes")
_KEYWORDS = ("group", "engine", "phase", "expert_dtype", "kv_dtype", "combine_dtype")
_COUNTS = (*(name for name, declared in FIELDS.items() if declared.type is int), "shared_expert_gpus")
_MEANS = ("accept_length", *BATCH_FIELDS, "input_len", "output_len", "context")
_MEASURED = ("tok_s_per_gpu", "tpot_ms", "ttft_ms")
_FLAGS = ("balanced", *SWITCHES)

TEXT_COLUMNS = (*_FREE_TEXT, *_KEYWORDS)
NUMERIC_COLUMNS = (*_COUNTS, *_MEANS, *_FLAGS, *_MEASURED)


def read_points(path: Path, measured: bool = True) -> pl.DataFrame:
    """Every known column, null where the file has no value; then `error`, set where a row has an unreadable cell.

    Without `measured`, the measured columns are not read, so nothing in them is an error.
    """
    import polars as pl

    table = read_table(path, TEXT_COLUMNS, (*_MEANS, *_MEASURED * measured), _COUNTS, flags=_FLAGS)
    schema = dict.fromkeys(TEXT_COLUMNS, pl.String()) | dict.fromkeys(NUMERIC_COLUMNS, pl.Float64())
    missing = [name for name in schema if name not in table.frame]
    wanted = [name for name in missing if measured or name not in _MEASURED]
    for name in table.ignored:
        for near in difflib.get_close_matches(name.lower(), wanted, n=1, cutoff=0.8):
            warnings.warn(f"{path}: ignored the column {name!r}. Did you mean {near!r}?", InputWarning, stacklevel=2)
    return (
        table.frame.with_columns(pl.lit(None, schema[name]).alias(name) for name in missing)
        .with_columns(
            pl.col(_KEYWORDS)
            .str.normalize("NFKC")
            .str.to_lowercase()
            .str.strip_suffix(".")
            .replace(dict.fromkeys(BLANKS))
        )
        .select(*schema, error=table.faults)
    )
