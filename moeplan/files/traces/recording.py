"""A trace's columns as arrays, as the file has them: in its order, and by its clock."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from costmodel.arrays import Flags, Floats, Ints
from costmodel.errors import InputError
from costmodel.limits import MAX_TOKENS
from costmodel.specs import Blocks
from moeplan.files import times
from moeplan.files.keys import BLANKS
from moeplan.files.traces.columns import Columns
from moeplan.files.traces.conversations import NO_SESSION, Conversations
from moeplan.files.traces.schemas import Schema

TOKEN_BLOCK = 16  # tokens to a block, where the file has each prompt's token ids
_ROWS_AT_ONCE = 2**10  # of ids, whose words take far more memory than their numbers


@dataclass(frozen=True)
class Recording:
    """A trace's columns. Each array is [request], or None if the file lacks the column."""

    path: Path
    schema: Schema
    names: dict[str, str]  # the name of the column that has each role
    input_len: Ints
    output_len: Ints
    time: Floats | None  # NaN where blank
    is_dated: bool  # times were dates, and are now seconds
    delay: Floats | None  # NaN where blank
    session: Ints | None
    blocks: Blocks | None  # their `tokens` are 0 unless the file states them
    has_local_ids: Flags | None

    @cached_property
    def conversations(self) -> Conversations | None:
        """The conversations, with their turns in the order of `time`."""
        return None if self.session is None else Conversations(self.session, self.time)


def record(columns: Columns, token_block: int | None) -> Recording:
    """`token_block` is the size of the blocks to make, where the file has token ids."""
    names = columns.names
    cells = columns.get("time")
    is_dated = cells is not None and times.is_dated(cells)
    whole = [names[role] for role in ("input", "output", "block_size") if role in names]
    delay = [names["delay"]] if "delay" in names else []
    time = [names["time"]] if cells is not None and not is_dated else []
    table = columns.table.parsed([*time, *delay], whole)
    table.check(required=[names["input"], names["output"]])
    for name in (*whole, *delay):
        table.refuse(name, ~table.frame[name].is_between(0, MAX_TOKENS), f"Write 0 to {MAX_TOKENS:,}.")
    columns = columns._replace(table=table)

    def floats(role: str) -> Floats | None:
        column = columns.get(role)
        return None if column is None else column.to_numpy()

    if is_dated and cells is not None:
        table.refuse(names["time"], cells.str.contains(r"^\d+:\d+$"), "That may be hh:mm or mm:ss. Write hh:mm:ss.")
    return Recording(
        path=table.path,
        schema=columns.schema,
        names=names,
        input_len=table.frame[names["input"]].cast(pl.Int64).to_numpy(),
        output_len=table.frame[names["output"]].cast(pl.Int64).to_numpy(),
        time=times.read_moments(table, names["time"]) if is_dated else floats("time"),
        is_dated=is_dated,
        delay=floats("delay"),
        session=_sessions(columns),
        blocks=_blocks(columns, token_block or TOKEN_BLOCK),
        has_local_ids=_has_local_ids(columns),
    )


def _blocks(columns: Columns, token_block: int) -> Blocks | None:
    role = next((role for role in ("blocks", "tokens") if columns.get(role) is not None), None)
    if role is None:
        return None
    cells = columns.table.frame[columns.names[role]].fill_null("")
    cells = cells.str.replace_all(rf"(?i)^({'|'.join(BLANKS)})$|\.0\b", "")
    unreadable = cells.str.contains(r"""[^-\d\s,;|\[\]()'"]|-\D|-$|\d-""")
    columns.table.refuse(cells.name, unreadable, "Write a list of whole numbers.")
    ids, counts = [], []
    for start in range(0, len(cells), _ROWS_AT_ONCE):
        words = cells.slice(start, _ROWS_AT_ONCE).str.extract_all(r"-?[0-9]+")
        numbers = words.explode().drop_nulls().str.tail(18).cast(pl.Int64).to_numpy()  # ids may have any length
        lengths = words.list.len().to_numpy().astype(np.int64)
        ids.append(_hashed_blocks(numbers, lengths, token_block) if role == "tokens" else numbers)
        counts.append(-(-lengths // token_block) if role == "tokens" else lengths)
    blocks = Blocks.of(np.concatenate(ids), np.concatenate(counts), token_block)
    if role == "blocks":
        blocks = replace(blocks, tokens=_stated_block_size(columns))
    return blocks if len(blocks.ids) else None


def _stated_block_size(columns: Columns) -> int:
    column = columns.get("block_size")
    sizes = [] if column is None else sorted(column.filter(column > 0).unique().cast(pl.Int64))
    if len(sizes) > 1:
        raise InputError(f"{columns.table.path} has blocks of {sizes} tokens. Use a part with one size.")
    return sizes[0] if sizes else 0


def _hashed_blocks(tokens: Ints, lengths: Ints, size: int) -> Ints:
    """Each block's id covers all the tokens of its prompt up to its end."""
    ids = []
    for start, stop in pairwise([0, *np.cumsum(lengths)]):
        prompt = tokens[start:stop].tolist()
        block = 0
        for first in range(0, len(prompt), size):
            block = hash((block, *prompt[first : first + size]))
            ids.append(block)
    return np.array(ids, np.int64)


def _sessions(columns: Columns) -> Ints | None:
    names = columns.get("session")
    turn_ids, parents = columns.get("id"), columns.get("parent")
    if names is None and turn_ids is not None and parents is not None:
        first_turns: dict[str, str] = {}
        turns = zip(turn_ids, parents, strict=True)
        names = pl.Series([first_turns.setdefault(turn, first_turns.get(parent, turn)) for turn, parent in turns])
    if names is None:
        return None
    is_blank = names.fill_null("").str.to_lowercase().is_in(["", "-1", *BLANKS])
    return None if is_blank.all() else np.where(is_blank, NO_SESSION, names.hash().reinterpret(signed=True))


def _has_local_ids(columns: Columns) -> Flags | None:
    scope = columns.get("scope")
    if scope is None:
        return None
    scope = scope.str.to_lowercase()
    columns.table.refuse(scope.name, ~scope.is_in(["local", "global"]), "Write local or global.")
    return (scope == "local").fill_null(False).to_numpy()
