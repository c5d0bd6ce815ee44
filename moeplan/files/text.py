"""Opens users' files. Every reader starts here, so encodings, limits and syntax errors are handled once."""

import io
import json
import math
import os
import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from costmodel.errors import InputError
from costmodel.limits import MAX_FILE_BYTES, MAX_NESTING

BLANKS = ("na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—")  # ways to write a missing value
LARGE_BYTES = 2**22  # past which text is worked through in pieces

_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
}
_NOT_ASCII = bytes(range(128, 256))
_SPACE = re.compile(r"\s*")


def named_path(text: str) -> Path | None:
    """The path that an option names, or None if no such file exists and the text does not look like a path."""
    if not (os.path.lexists(text) or re.search(r"[/\\]|\.(json|toml)$", text, re.IGNORECASE)):
        return None
    return Path(text).expanduser() if text.startswith("~/") else Path(text)


def read_bytes(path: Path) -> bytes:
    with opened(path) as file:
        data = io.BytesIO()
        while data.tell() <= MAX_FILE_BYTES and (piece := file.read(2**20)):  # a pipe does not tell its size
            data.write(piece)
    _check_file_size(data.tell(), path)
    return data.getvalue()


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name the file to read.")
        _check_file_size(path.stat().st_size, path)
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def _check_file_size(size: int, path: Path) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_FILE_BYTES / 2**20:,.0f} MiB. Use a part of it.")


def _decoded(data: bytes, path: Path) -> tuple[str, str]:
    """The text and its encoding."""
    from charset_normalizer import from_bytes

    for magic, what in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InputError(f"{path} is {what}.")
    # Unrestricted, the library takes some short files for UTF-16, and some valid UTF-8 for Windows-1252.
    many_zero_bytes = data.count(0) > len(data) / 10
    encodings, max_noise = (_WIDE_ENCODINGS, 1.0) if many_zero_bytes else (["utf_8", "cp1252"], math.inf)
    matches = from_bytes(data, cp_isolation=encodings, threshold=max_noise, preemptive_behaviour=False)
    best = max(matches, key=lambda match: match.encoding == "utf_8", default=None)
    if best is None or "\0" in str(best) or str(best).startswith("ï»¿"):  # a UTF-8 byte-order mark before other bytes
        raise InputError(f"{path} is not text, or is damaged. Save it as UTF-8.")
    return str(best), best.encoding


def read_text(path: Path) -> str:
    """The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, with plain newlines and no byte-order mark."""
    text, _ = _decoded(read_bytes(path), path)
    text = text.replace("\ufeff", "").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.removesuffix("\x1a")  # DOS's end of file
    if fenced := re.fullmatch(r"\s*```\w*(\n.*)```\s*", text, re.DOTALL):  # pasted from a chat or a README
        text = fenced[1]
    if not text or text.isspace():
        raise InputError(f"{path} is empty.")
    return text


def read_lines(path: Path) -> Iterable[str]:
    """The lines with their ends, to go through more than once. A large file stays on the disk."""
    with suppress(OSError):  # read_text names the fault
        if path.stat().st_size > LARGE_BYTES:
            return _LinesOnDisk(path)
    return split_lines(read_text(path))


def split_lines(text: str) -> list[str]:
    return re.findall(r".*\n|.+", text)


@dataclass(frozen=True)
class _LinesOnDisk:
    path: Path

    def __iter__(self) -> Iterator[str]:
        with opened(self.path) as file:
            _, encoding = _decoded(file.read(2**16).rstrip(_NOT_ASCII), self.path)  # no half of a character
            file.seek(0)
            with io.TextIOWrapper(file, encoding, errors="replace") as lines:
                yield lines.readline().removeprefix("\ufeff")
                yield from lines


@contextmanager
def within_memory(path: object) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(f"{path} does not fit in the memory that is left. Use a part of it.") from None


def read_json(path: Path, content: str | None = None) -> Any:
    """The one JSON document in a file. `content` is the file's text, where the caller has read it already."""
    documents = _json_documents(content or read_text(path), path)
    _, document = next(documents)
    for line, _ in documents:
        raise InputError(f"{path}, line {line}: a second JSON document starts here. Keep one in the file.")
    return document


def read_json_lines(path: Path, lines: Iterable[str] | None = None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a file, with its file and line. Objects come one to a line, indented, or in an array.

    `lines` are the file's, where the caller has them already.
    """
    name = str(path)
    for first_line, text in _json_pieces(lines or read_lines(path), path):
        for line, document in _json_documents(text, path, first_line):
            is_array = isinstance(document, list)
            for number, item in enumerate(document if is_array else [document], 1):
                place = f"{name}, item {number} of the array on line {line}" if is_array else f"{name}, line {line}"
                if not isinstance(item, dict):
                    raise InputError(f"{place}: expected a JSON object in braces, found {item!r:.40}.")
                yield place, item


def _json_pieces(lines: Iterable[str], path: Path) -> Iterator[tuple[int, str]]:
    """The text in pieces, each with its first line. They are cut between `}` and `{`, which is inside no value."""
    piece: list[str] = []
    first_line, size = 1, 0
    for line in lines:
        if size > LARGE_BYTES and line.lstrip().startswith("{") and "".join(piece[-3:]).rstrip().endswith("}"):
            yield first_line, "".join(piece)
            piece, first_line, size = [], first_line + len(piece), 0
        piece.append(line)
        size += len(line)
    yield first_line, "".join(piece)


def _json_documents(text: str, path: Path, first_line: int = 1) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line on which it starts."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        if len(table) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise _repeated(key, f"{path}, in the document that starts on line {line}")
        return table

    decoder = json.JSONDecoder(object_pairs_hook=unique)
    start, end, line = 0, 0, first_line
    with _parsing(path, "JSON"):
        while (space := _SPACE.match(text, end)) and space.end() < len(text):
            line += text.count("\n", start, space.end())
            start = space.end()
            try:
                document, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                raise ValueError(f"{error.msg}: line {first_line - 1 + error.lineno} column {error.colno}") from None
            if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING:
                _check_nesting(document, path)
            yield line, document


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # what copying from a web page leaves
    with _parsing(path, "TOML"):
        document = tomllib.loads(text)
    _check_nesting(document, path)
    return document


def read_yaml(path: Path) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):  # PyYAML itself silently keeps the last of two equal keys
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        raise _repeated(key.value, f"{path}, line {key.start_mark.line + 1}")
                    seen.add(key.value)
            return super().construct_mapping(node, deep)

    text = read_text(path)
    with _parsing(path, "YAML", yaml.YAMLError):
        document = yaml.load(text, Loader)
    _check_nesting(document, path)
    return document


@contextmanager
def _parsing(path: Path, language: str, syntax_error: type[Exception] = ValueError) -> Iterator[None]:
    """Adds the file's name to a parser's error, which gives the line and the cause."""
    try:
        yield
    except RecursionError:
        raise _too_deep(path) from None
    except InputError:
        raise
    except (ValueError, syntax_error) as error:
        raise InputError(f"{path} is not valid {language}: {error}") from None


def _check_nesting(document: Any, path: Path) -> None:
    level: Iterable[Any] = [document]
    for _ in range(MAX_NESTING + 1):
        containers = {id(item): item for item in level if isinstance(item, (dict, list))}  # YAML aliases count once
        if not containers:
            return
        level = (child for item in containers.values() for child in (item.values() if isinstance(item, dict) else item))
    raise _too_deep(path)


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path} is nested past the limit of {MAX_NESTING} levels. Is it the right file?")


def _repeated(key: str, where: object) -> InputError:
    return InputError(f"{where}: the key {key!r} appears twice. Keep one.")


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A name without its letter case, spacing and punctuation: `Request tokens` equals `requestTokens`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).lower()


def fold_keys(table: Any, where: object, known: Iterable[str] = ()) -> dict[str, Any]:
    """The top level of `table`, each key spelled as in `known`, or else in lower case with underscores."""
    if not isinstance(table, Mapping):
        raise InputError(f"{where}: expected keys with values, found {table!r:.40}.")
    spellings = {fold(name): name for name in known}
    folded = {}
    for key, value in table.items():
        name = spellings.get(fold(str(key))) or re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", str(key).strip()).lower()
        if name in folded:
            raise _repeated(name, where)
        folded[name] = value
    return folded
