"""Gathers the pieces of a trace into arrays, as the file has them: in its order, and by its clock."""

import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.errors import InputError
from costmodel.limits import MAX_REQUESTS, MAX_TOKENS
from moeplan.files.cells import as_numbers
from moeplan.files.text import BLANKS
from moeplan.files.timestamps import Moments, is_date
from moeplan.files.traces.pieces import Piece

TOKEN_BLOCK = 16  # tokens to a block, where the file has each prompt's token ids
NO_SESSION = 0
_NO_NAME = {"", "-1", *BLANKS}
_LENGTHS = ("input", "output")


@dataclass
class Recording:
    """Arrays are [request], but for `ids`. Those of columns that the file lacks are None."""

    names: dict[str, str]  # of the columns, by role
    input_len: Ints
    output_len: Ints
    time: Floats | None  # NaN where blank
    is_dated: bool  # times were dates, and are now seconds
    delay: Floats | None  # NaN where blank
    session: Ints | None
    ids: Ints | None  # every prompt's block ids in a row
    id_counts: Ints | None
    block_tokens: int | None  # where the file states it


def gather(pieces: Iterable[Piece], path: Path, block_tokens: int | None) -> Recording:
    """`block_tokens` is the size of the blocks to make, where the file has token ids."""
    gatherer = _Gatherer(path, block_tokens or TOKEN_BLOCK)
    for piece in pieces:
        gatherer.add(piece)
    return gatherer.recording()


class _Gatherer:
    def __init__(self, path: Path, token_block: int) -> None:
        self.path, self.token_block = path, token_block
        self.rows = 0
        self.names: dict[str, str] = {}
        self.columns: dict[str, array[Any]] = {}
        self.ids = array("Q")
        self.block_sizes: set[int] = set()
        self.moments: Moments | None = None
        self.first_turns: dict[str, str] = {}  # of each request, where it names its parent

    def add(self, piece: Piece) -> None:
        self.names |= piece.names
        if not self.rows and "time" in piece.columns and any(map(is_date, piece.text("time")[:2])):
            self.moments = Moments(piece.names["time"])
        self._add_numbers(piece)
        self._add_blocks(piece)
        self._add_sessions(piece)
        self.rows += len(piece.places)
        if self.rows > MAX_REQUESTS:
            raise InputError(f"{self.path} is past the limit of {MAX_REQUESTS:,} requests. Use a part of it.")

    def recording(self) -> Recording:
        time, counts = self._column("time"), self._column("id_counts")
        if self.moments and time is not None:
            time[~np.isnan(time)] += self.moments.midnights_s()
        if len(self.block_sizes) > 1:
            raise InputError(f"{self.path} has blocks of {sorted(self.block_sizes)} tokens. Use a part with one size.")
        return Recording(
            names=self.names,
            input_len=self._column("input"),
            output_len=self._column("output"),
            time=time,
            is_dated=self.moments is not None,
            delay=self._column("delay"),
            session=self._column("session"),
            ids=None if counts is None else np.frombuffer(self.ids, np.int64),
            id_counts=counts,
            block_tokens=min(self.block_sizes, default=None),
        )

    def _add_numbers(self, piece: Piece) -> None:
        roles = [*_LENGTHS, "delay", "block_size", *([] if self.moments else ["time"])]
        cells = {role: piece.text(role) for role in roles if role in piece.columns}
        numbers = as_numbers(cells, cells.keys() - {"time", "delay"}, piece.delimiter, piece.cell)
        if self.moments and "time" in piece.columns:
            dated = zip(piece.text("time"), piece.places, strict=True)
            numbers["time"] = np.array([self.moments.since_midnight_s(*at) if at[0] else np.nan for at in dated])
        for role, values in numbers.items():
            for row in np.flatnonzero(np.isnan(values))[: role in _LENGTHS]:
                raise InputError(f"{piece.cell(role, row)} has no value. Fill it in, or remove the row.")
            for row in np.flatnonzero((values < 0) | (values > MAX_TOKENS))[: role != "time"]:
                raise InputError(f"{piece.cell(role, row)} is {values[row]:.0f}. Write 0 to {MAX_TOKENS:,}.")
            if role == "block_size":
                self.block_sizes.update(map(int, values[values > 0]))
            elif not np.isnan(values).all():
                self._extend(role, values.astype(np.int64) if role in _LENGTHS else values)

    def _add_blocks(self, piece: Piece) -> None:
        if not (role := next((role for role in ("blocks", "tokens") if role in piece.columns), None)):
            return
        prompts = [_ids(piece, role, row) for row in range(len(piece.places))]
        if role == "tokens" and any(prompts):
            prompts = [_hashed_blocks(tokens, self.token_block) for tokens in prompts]
            self.block_sizes.add(self.token_block)
        if any(prompts):
            self.ids.extend([block % 2**64 for ids in prompts for block in ids])
            self._extend("id_counts", np.array([len(ids) for ids in prompts]))

    def _add_sessions(self, piece: Piece) -> None:
        if "session" in piece.columns:
            names = piece.text("session")
        elif {"id", "parent"} <= piece.columns.keys() and not self.ids:
            turns = zip(piece.text("id"), piece.text("parent"), strict=True)
            names = [self.first_turns.setdefault(own, self.first_turns.get(parent, own)) for own, parent in turns]
        else:
            return
        sessions = np.array([NO_SESSION if name.lower() in _NO_NAME else hash(name) for name in names])
        if sessions.any():
            self._extend("session", sessions)

    def _extend(self, name: str, values: Ints | Floats) -> None:
        self.columns.setdefault(name, array("d" if values.dtype.kind == "f" else "q"))
        self._padded(name).frombytes(values.tobytes())

    def _padded(self, name: str) -> "array[Any]":
        """A column, with blanks for the pieces so far that lacked it."""
        column = self.columns[name]
        column.extend(array(column.typecode, [np.nan if column.typecode == "d" else 0]) * (self.rows - len(column)))
        return column

    def _column(self, name: str) -> Any:
        return np.asarray(self._padded(name)) if name in self.columns else None


def _ids(piece: Piece, role: str, row: int) -> list[int]:
    """From a JSON list, or from a cell such as `[1, 2]` or `1 2`."""
    value = piece.columns[role][row]
    if isinstance(value, list) and set(map(type, value)) <= {int}:
        return value
    words = map(str, value) if isinstance(value, list) else re.findall(r"[^\s,;|\[\]()'\"]+", str(value))
    try:
        return [int(word.removesuffix(".0")) for word in words if word.lower() not in BLANKS]
    except ValueError:
        raise InputError(f"{piece.cell(role, row)} is {value!r:.60}. Write a list of whole numbers.") from None


def _hashed_blocks(tokens: Sequence[int], size: int) -> list[int]:
    """Each block's id covers all the tokens up to its end."""
    ids = [0]
    for start in range(0, len(tokens), size):
        ids.append(hash((ids[-1], *tokens[start : start + size])))
    return ids[1:]
