"""A trace as one table with a row for each request, from a table or from JSON objects."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from costmodel.errors import InputError
from costmodel.limits import MAX_REQUESTS
from moeplan.files.keys import fold
from moeplan.files.syntax import json_objects
from moeplan.files.tables import NoHeader, Table, read_table
from moeplan.files.text import read_text
from moeplan.files.traces.schemas import SCOPE, Schema, known_names, not_a_trace, roles_of, schema_of

_TURNS = ("requests", "turns", "subrequests")  # folded keys under which a conversation lists its requests
_INHERITED = ("session", "block_size", "scope")
_ROWS_AT_ONCE = 2**12


class Columns(NamedTuple):
    schema: Schema
    table: Table
    names: dict[str, str]  # the name of the column that has each role

    def get(self, role: str) -> pl.Series | None:
        """The column that has this role, or None if the file lacks it or has no value in it."""
        column = self.table.frame[self.names[role]] if role in self.names else None
        return column if column is not None and column.count() else None


def read_columns(path: Path, given: Mapping[str, str]) -> Columns:
    """`given` are the columns that the user named, by role."""
    text = read_text(path)
    if re.match(r"((#|//).*\n)*[\[\s]*\{", text):
        return _of_objects(text, path, given)
    try:
        table = read_table(text, path, known_names(given))
    except NoHeader:
        raise not_a_trace(path, f" It starts with {text[:300].strip().splitlines()[:1]}.") from None
    schema = schema_of([*table.frame.columns, *table.ignored], given, path)
    spelled = {name: schema.time for name in table.frame.columns if fold(name) == fold(schema.time)}
    table = replace(table, frame=table.frame.rename(spelled))
    return Columns(schema, table, _names(table.frame.columns, roles_of(schema, given), path))


def _of_objects(text: str, path: Path, given: Mapping[str, str]) -> Columns:
    too_long = InputError(f"{path} is past the limit of {MAX_REQUESTS:,} requests. Use a part of it.")
    if text.count("\n{") >= MAX_REQUESTS:
        raise too_long
    objects = json_objects(text, path)
    top = list(islice(objects, 100))
    schema = schema_of(list(dict.fromkeys(key for _, item in top for key in _keys(item))), given, path)
    roles = roles_of(schema, given)
    names = {role: role for role in roles.values()} | {"input": schema.input, "output": schema.output}

    @lru_cache(maxsize=64)
    def names_in(keys: tuple[str, ...]) -> dict[str, str]:
        found = _names(keys, roles, path)
        names.update(found)
        return found

    def requests(item: dict[str, Any], outer: dict[str, Any]) -> list[dict[str, Any]]:
        """An item's requests, with their fields by role. It is a request, or a conversation or subagent with some."""
        fields = {role: item[key] for role, key in names_in(tuple(item)).items() if item[key] not in (None, "")}
        turns = _turns(item)
        if turns is None:
            return [outer | fields]
        outer = outer | {role: fields[role] for role in _INHERITED if role in fields}
        return _started([request for turn in turns for request in requests(turn, outer)], fields.get("time"))

    is_wrapper = len(top) == 1 and "id" not in top[0][1]  # one object around all requests is no conversation
    rows = (
        {role: str(value) for role, value in request.items()} | {"_line": place.line, "_item": place.item}
        for place, item in chain(top, objects)
        for request in requests(item, {} if is_wrapper or _turns(item) is None else {"session": place})
    )
    types = dict.fromkeys(names, pl.String()) | dict.fromkeys(("_line", "_item"), pl.UInt32())
    frames = [pl.DataFrame(schema=types)]
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        frames.append(pl.from_dicts(batch, schema=types))
    frame = pl.concat(frames)
    if len(frame) > MAX_REQUESTS:
        raise too_long
    cells = frame.select(pl.col(role).str.strip_chars().alias(name) for role, name in names.items())
    no_faults = pl.repeat(None, len(frame), dtype=pl.String, eager=True)
    return Columns(schema, Table(path, cells, frame["_line"], no_faults, items=frame["_item"]), names)


def _turns(item: dict[str, Any]) -> list[dict[str, Any]] | None:
    for key, value in item.items():
        if type(value) is list and fold(key) in _TURNS and all(isinstance(turn, dict) for turn in value):
            return value
    return None


def _keys(item: dict[str, Any]) -> Iterator[str]:
    """The keys of an item and of its requests. A conversation may leave the scope of its ids unsaid."""
    yield from item
    for turn in _turns(item) or ():
        yield SCOPE
        yield from _keys(turn)


def _started(requests: list[dict[str, Any]], start: Any) -> list[dict[str, Any]]:
    """The requests of a conversation that has a `start`. Times that begin before it are taken to count from it."""
    if start is None or not requests:
        return requests
    with suppress(TypeError, ValueError):  # dates stand as they are
        if float(requests[0].setdefault("time", start)) < float(start):
            return [
                request | {"time": float(request["time"]) + float(start)} if "time" in request else request
                for request in requests
            ]
    return requests


def _names(names: Iterable[str], roles: Mapping[str, str], path: Path) -> dict[str, str]:
    """The name that the file has for each role."""
    found: dict[str, str] = {}
    for name in names:
        role = roles.get(fold(name))
        if role and found.setdefault(role, name) != name:
            raise InputError(f"{path}: both {found[role]!r} and {name!r} could be its {role}. Keep one.")
    return found
