"""Cuts a trace, which is a table or JSON objects, into pieces whose columns go by their roles."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain, islice
from operator import countOf, itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from costmodel.errors import InputError
from costmodel.limits import MAX_REQUESTS
from moeplan.files.rows import HEADER_LINES
from moeplan.files.tables import NoHeader, find_columns, too_wide
from moeplan.files.text import fold, read_json_lines, read_lines
from moeplan.files.traces.schemas import Schema, known_names, not_a_trace, roles_of, schema_of

ROWS_AT_ONCE = 2**12


class Piece(NamedTuple):
    places: list[str]  # [row]
    columns: dict[str, list[Any]]  # by role; a blank is ""
    names: dict[str, str]  # by role, as the file spells them
    delimiter: str = ","

    def text(self, role: str) -> list[str]:
        return list(map(str, self.columns[role]))

    def cell(self, role: str, row: int) -> str:
        return f"{self.places[row]}: {self.names[role]}"


def read_pieces(path: Path, given: Mapping[str, str]) -> tuple[Schema, Iterator[Piece]]:
    """`given` are the columns that the user named, by role."""
    lines = read_lines(path)
    is_json = any(re.match(r"[\[ \t]*\{", line) for line in islice(lines, HEADER_LINES))
    return (_of_objects if is_json else _of_table)(lines, path, given)


def _of_table(lines: Iterable[str], path: Path, given: Mapping[str, str]) -> tuple[Schema, Iterator[Piece]]:
    try:
        delimiter, header, _, body = find_columns(lines, path, known_names(given))
    except NoHeader:
        raise not_a_trace(path, f" It starts with {next(iter(lines)).strip()!r:.300}.") from None
    schema = schema_of(header, given, path)
    names = _names(header, roles_of(schema, given), path)
    positions, in_file = {role: header.index(name) for role, name in names.items()}, f"{path}, line "

    def pieces() -> Iterator[Piece]:
        while rows := list(islice(body, ROWS_AT_ONCE)):
            for line in (line for line, cells in rows if len(cells) > len(header)):
                raise InputError(f"{in_file}{line}: {too_wide(header, delimiter)}")
            columns = {role: [row[at] if at < len(row) else "" for _, row in rows] for role, at in positions.items()}
            yield Piece([f"{in_file}{line}" for line, _ in rows], columns, names, delimiter)

    return schema, pieces()


def _of_objects(lines: Iterable[str], path: Path, given: Mapping[str, str]) -> tuple[Schema, Iterator[Piece]]:
    if countOf(map(itemgetter(0), lines), "{") > MAX_REQUESTS:
        raise InputError(f"{path} is past the limit of {MAX_REQUESTS:,} requests. Use a part of it.")
    objects = read_json_lines(path, lines)
    top = list(islice(objects, HEADER_LINES))
    schema = schema_of(list(dict.fromkeys(key for _, item in top for key in item)), given, path)
    roles, objects = roles_of(schema, given), chain(top, objects)

    @lru_cache(maxsize=64)
    def names_in(keys: tuple[str, ...]) -> dict[str, str]:
        return _names(keys, roles, path)

    def pieces() -> Iterator[Piece]:
        while items := list(islice(objects, ROWS_AT_ONCE // 16)):  # an object may hold a whole prompt
            own = [(item, names_in(tuple(item))) for _, item in items]
            names = {"input": schema.input, "output": schema.output}
            names |= {role: name for _, keys in own for role, name in keys.items()}
            columns = {
                role: [_blank_if_null(item[keys[role]] if role in keys else None) for item, keys in own]
                for role in names
            }
            yield Piece([place for place, _ in items], columns, names)

    return schema, pieces()


def _names(names: Iterable[str], roles: Mapping[str, str], path: Path) -> dict[str, str]:
    """The name that the file has for each role."""
    found: dict[str, str] = {}
    for name in names:
        if (role := roles.get(fold(name))) and found.setdefault(role, name) != name:
            raise InputError(f"{path}: both {found[role]!r} and {name!r} could be its {role}. Keep one.")
    return found


def _blank_if_null(value: Any) -> Any:
    return "" if value is None else value
