"""Opens users' files. Every reader starts here, so encodings, limits and syntax errors are handled once."""

import json
import math
import os
import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from costmodel.errors import InputError
from costmodel.limits import MAX_FILE_BYTES, MAX_NESTING

BLANKS = ("na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—")  # ways to write a missing value

_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
}
_SPACE = re.compile(r"\s*")


def named_path(text: str) -> Path | None:
    """The path that an option names, or None if no such file exists and the text does not look like a path."""
    if not (os.path.lexists(text) or re.search(r"[/\\]|\.(json|toml)$", text, re.IGNORECASE)):
        return None
    return Path(text).expanduser() if text.startswith("~/") else Path(text)


def read_bytes(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name the file to read.")
        if path.stat().st_size <= MAX_FILE_BYTES:
            data = bytearray()
            with path.open("rb") as file:  # in pieces, since a pipe does not tell its size
                while len(data) <= MAX_FILE_BYTES and (piece := file.read(2**20)):
                    data += piece
            if len(data) <= MAX_FILE_BYTES:
                return bytes(data)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None
    raise InputError(f"{path} is past the limit of {MAX_FILE_BYTES / 2**20:,.0f} MiB. Use a part of it.")


def read_text(path: Path) -> str:
    """The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, with plain newlines and no byte-order mark."""
    from charset_normalizer import from_bytes

    data = read_bytes(path)
    for magic, what in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InputError(f"{path} is {what}.")
    # Unrestricted, the library takes some short files for UTF-16, and some valid UTF-8 for Windows-1252.
    many_zero_bytes = data.count(0) > len(data) / 10
    encodings, max_noise = (_WIDE_ENCODINGS, 1.0) if many_zero_bytes else (["utf_8", "cp1252"], math.inf)
    matches = from_bytes(data, cp_isolation=encodings, threshold=max_noise, preemptive_behaviour=False)
    text = str(max(matches, key=lambda match: match.encoding == "utf_8", default=""))
    if not matches or "\0" in text or text.startswith("ï»¿"):  # a UTF-8 byte-order mark before other bytes
        raise InputError(f"{path} is not text, or is damaged. Save it as UTF-8.")
    text = text.replace("\ufeff", "").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.removesuffix("\x1a")  # DOS's end of file
    if fenced := re.fullmatch(r"\s*```\w*(\n.*)```\s*", text, re.DOTALL):  # pasted from a chat or a README
        text = fenced[1]
    if not text or text.isspace():
        raise InputError(f"{path} is empty.")
    return text


def read_json(path: Path) -> Any:
    """The one JSON document in a file."""
    documents = _json_documents(read_text(path), path)
    _, document = next(documents)
    for line, _ in documents:
        raise InputError(f"{path}, line {line}: a second JSON document starts here. Keep one in the file.")
    return document


def read_json_lines(path: Path, content: str | None = None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a file, with its file and line. Objects come one to a line, indented, or in an array.

    `content` is the file's text, where the caller has read it already.
    """
    for line, document in _json_documents(content or read_text(path), path):
        is_array = isinstance(document, list)
        for number, item in enumerate(document if is_array else [document], 1):
            place = f"{path}, item {number} of the array on line {line}" if is_array else f"{path}, line {line}"
            if not isinstance(item, dict):
                raise InputError(f"{place}: expected a JSON object in braces, found {item!r:.40}.")
            yield place, item


def _json_documents(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line on which it starts."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        if len(table) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise _repeated(key, f"{path}, in the document that starts on line {line}")
        return table

    decoder = json.JSONDecoder(object_pairs_hook=unique)
    start, end, line = 0, 0, 1
    with _parsing(path, "JSON"):
        while (space := _SPACE.match(text, end)) and space.end() < len(text):
            line += text.count("\n", start, space.end())
            start = space.end()
            document, end = decoder.raw_decode(text, start)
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
    level = [document]
    for _ in range(MAX_NESTING + 1):
        containers = {id(item): item for item in level if isinstance(item, dict | list)}  # YAML aliases count once
        if not containers:
            return
        level = [child for item in containers.values() for child in (item.values() if isinstance(item, dict) else item)]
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
