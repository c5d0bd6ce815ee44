"""Reads tables with one serving instance to a row (points), or one whole deployment (fleets)."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from costmodel.errors import InputWarning
from costmodel.layout import BATCH_FIELDS, FIELDS, SWITCHES
from costmodel.roles import DECODE, PREFILL
from moeplan.files.keys import BLANKS, fold
from moeplan.files.text import read_text

if TYPE_CHECKING:
    import polars as pl


class Columns(NamedTuple):
    keywords: tuple[str, ...]  # read in any letter case
    counts: tuple[str, ...]
    means: tuple[str, ...]
    flags: tuple[str, ...]
    measured: tuple[str, ...]


POOLS = (PREFILL.phase, DECODE.phase)
_FREE_TEXT = ("id", "model", "draft_model", "gpu", "expert_gpu", "source", "notes", "origin", "pair")
_SYSTEM = ("group", "engine", "expert_dtype", "kv_dtype", "combine_dtype", "network", "a2a_library")
_LAYOUT = tuple(name for name, declared in FIELDS.items() if declared.type is int)
_TRAFFIC = ("accept_length", "input_len", "output_len", "cache_hit", "host_cache_gib")
_OTHER_NAMES = {  # spelled as `fold` gives them
    "gpu": ("hardware", "hw", "device", "gputype", "system"),
    "engine": ("backend", "framework"),
    "expert_dtype": ("precision", "dtype", "quantization"),
    "kv_dtype": ("kvcachedtype",),
    "attention_tp": ("tp", "tpsize", "tensorparallelsize", "dp", "dpsize"),
    "ep": ("epsize", "moeep"),
    "pp": ("ppsize",),
    "draft_tokens": ("mtp", "numspeculativetokens"),
    "input_len": ("isl", "inputtokens", "prompttokens", "promptlen"),
    "output_len": ("osl", "outputtokens"),
    "context": ("decodecontext", "contextlen", "seqlen"),
}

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


def warn_of_near_misses(where: str, header: Sequence[str], measured: bool, columns: Columns) -> None:
    """A column that is misspelt, or named as other programs name it, would leave ours at its usual value."""
    known = (*_FREE_TEXT, *chain(*columns))
    unread = set() if measured else set(map(fold, columns.measured))
    wanted = [name for name in known if name not in header and fold(name) not in unread]
    for name in header:
        if name in known or fold(name) in unread:
            continue
        meant = [ours for ours in wanted if fold(name) in (fold(ours), *_OTHER_NAMES.get(ours, ()))]
        meant = meant or difflib.get_close_matches(name.lower(), wanted, n=1, cutoff=0.8)
        if meant:
            message = f"{where}: ignored the column {name!r}. Did you mean {meant[0]!r}?"
            warnings.warn(message, InputWarning, stacklevel=2)


def read_points(path: Path, measured: bool = True, columns: Columns = POINTS) -> pl.DataFrame:
    """Every known column, null where the file has no value; then `error`, set where a row has an unreadable cell.

    Without `measured`, the measured columns are not read, so nothing in them is an error. `kv_dtype` is there only if
    the file has it, since a blank cell and a missing column mean different caches.
    """
    import polars as pl

    from moeplan.files.tables import read_table

    text = (*_FREE_TEXT, *columns.keywords)
    numbers = (*columns.means, *columns.measured) if measured else columns.means
    table = read_table(read_text(path), path, [*text, *numbers, *columns.counts, *columns.flags])
    table = table.parsed(numbers, columns.counts, columns.flags)
    errors = f"{path}, line " + table.lines.cast(pl.String) + ": " + table.faults
    numeric = (*columns.counts, *columns.means, *columns.flags, *columns.measured)
    schema = dict.fromkeys(text, pl.String()) | dict.fromkeys(numeric, pl.Float64())
    missing = [name for name in schema if name not in table.frame]
    warn_of_near_misses(str(path), [*table.frame.columns, *table.ignored], measured, columns)
    words = pl.col(columns.keywords).str.normalize("NFKC").str.to_lowercase().str.strip_suffix(".")
    frame = table.frame.with_columns(pl.lit(None, schema[name]).alias(name) for name in missing)
    blanks = pl.col([name for name in columns.keywords if name != "a2a_library"]).replace(dict.fromkeys(BLANKS))
    no_library = pl.col("a2a_library").replace(dict.fromkeys(set(BLANKS) - {"none"}))  # `none` is one of its values
    frame = frame.with_columns(words).with_columns(blanks, no_library).select(*schema, error=errors)
    return frame.drop("kv_dtype") if "kv_dtype" in missing else frame
