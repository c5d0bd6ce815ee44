"""Reads tables with one serving instance to a row (points), or one whole deployment (fleets)."""

from __future__ import annotations

import difflib
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from costmodel.errors import InputWarning
from costmodel.layout import BATCH_FIELDS, FIELDS, SWITCHES
from costmodel.roles import DECODE, PREFILL
from moeplan.files.tables import read_table
from moeplan.files.text import BLANKS, fold

if TYPE_CHECKING:
    import polars as pl


class Columns(NamedTuple):
    keywords: tuple[str, ...]  # read in any letter case
    counts: tuple[str, ...]
    means: tuple[str, ...]
    flags: tuple[str, ...]
    measured: tuple[str, ...]


POOLS = (PREFILL.phase, DECODE.phase)
_FREE_TEXT = ("id", "model", "gpu", "source", "notes", "origin", "pair")
_SYSTEM = ("group", "engine", "expert_dtype", "kv_dtype", "combine_dtype", "network", "a2a_library")
_LAYOUT = tuple(name for name, declared in FIELDS.items() if declared.type is int)
_TRAFFIC = ("accept_length", "input_len", "output_len", "cache_hit")

POINTS = Columns(
    keywords=(*_SYSTEM, "phase", "arrivals"),
    counts=(*_LAYOUT, "shared_expert_gpus"),
    means=(*_TRAFFIC, *BATCH_FIELDS, "context", "packing"),
    flags=("balanced", "ratio_only", *SWITCHES),
    measured=("tok_s_per_gpu", "tpot_ms", "ttft_ms"),
)
FLEETS = Columns(
    keywords=_SYSTEM,
    counts=("draft_tokens", *(f"{pool}_{name}" for pool in POOLS for name in ("instances", *_LAYOUT))),
    means=(*_TRAFFIC, "concurrency", "prefill_tokens_per_gpu"),
    flags=("mtp",),
    measured=("output_tok_s", "tpot_ms", "ttft_ms"),
)


def holds_fleets(content: str) -> bool:
    """Whether a table's text has the columns of fleets."""
    return fold("decode_instances") in fold(content[: 2**14])


def read_points(path: Path, measured: bool = True, columns: Columns = POINTS) -> pl.DataFrame:
    """Every known column, null where the file has no value; then `error`, set where a row has an unreadable cell.

    Without `measured`, the measured columns are not read, so nothing in them is an error.
    """
    import polars as pl

    text, numbers = (*_FREE_TEXT, *columns.keywords), (*columns.means, *columns.measured * measured)
    table = read_table(path, text, numbers, columns.counts, flags=columns.flags)
    numeric = (*columns.counts, *columns.means, *columns.flags, *columns.measured)
    schema = dict.fromkeys(text, pl.String()) | dict.fromkeys(numeric, pl.Float64())
    missing = [name for name in schema if name not in table.frame]
    wanted = [name for name in missing if measured or name not in columns.measured]
    for name in (name for name in table.ignored if fold(name) not in map(fold, columns.measured)):
        for near in difflib.get_close_matches(name.lower(), wanted, n=1, cutoff=0.8):
            warnings.warn(f"{path}: ignored the column {name!r}. Did you mean {near!r}?", InputWarning, stacklevel=2)
    words = pl.col(columns.keywords).str.normalize("NFKC").str.to_lowercase().str.strip_suffix(".")
    frame = table.frame.with_columns(pl.lit(None, schema[name]).alias(name) for name in missing)
    blanks = pl.col([name for name in columns.keywords if name != "a2a_library"]).replace(dict.fromkeys(BLANKS))
    no_library = pl.col("a2a_library").replace(dict.fromkeys(set(BLANKS) - {"none"}))  # `none` is one of its values
    return frame.with_columns(words).with_columns(blanks, no_library).select(*schema, error=table.faults)
