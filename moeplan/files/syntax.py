"""Reads JSON, TOML and YAML. A key that appears twice is refused, and so is nesting past the limit."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from costmodel.errors import InputError
from costmodel.limits import MAX_NESTING
from moeplan.files.keys import repeated_key
from moeplan.files.text import read_text

_SPACE = re.compile(r"\s*")
_KEY_PART = r"""(?:[\w-]+|'[^'\n]*'|"(?:[^"\\\n]|\\.)*")"""
_DEEP_KEY = re.compile(rf"\.[ \t]*(?:{_KEY_PART}[ \t]*\.[ \t]*){{{MAX_NESTING}}}")


class Place(NamedTuple):
    path: Path
    line: int
    item: int | None = None  # in a JSON array, from 1

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}" + (f", item {self.item}" if self.item else "")


def read_json(path: Path, text: str | None = None) -> Any:
    """The one JSON document in a file. `text` is the file's, where the caller has read it already."""
    documents = _json_documents(text or read_text(path), path)
    _, document = next(documents)
    if second := next(documents, None):
        raise InputError(f"{path}, line {second[0]}: a second JSON document starts here. Keep one in the file.")
    return document


def json_objects(text: str, path: Path) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Each JSON object in a text, with its place. Objects may come one to a line, indented, or in an array."""
    for line, document in _json_documents(text, path):
        numbered: Iterable[tuple[int | None, Any]] = (
            enumerate(document, 1) if isinstance(document, list) else [(None, document)]
        )
        for number, item in numbered:
            place = Place(path, line, number)
            if not isinstance(item, dict):
                raise InputError(f"{place}: expected a JSON object in braces, found {item!r:.40}.")
            yield place, item


def _json_documents(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line on which it starts."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        if len(table) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise repeated_key(key, f"{path}, in the document that starts on line {line}")
        return table

    decoder = json.JSONDecoder(object_pairs_hook=unique)
    start = end = 0
    line = 1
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
    if _DEEP_KEY.search(text):  # tomllib's memory grows with the square of a key's parts
        raise _too_deep(path)
    with _parsing(path, "TOML"):
        document = tomllib.loads(text)
    _check_nesting(document, path)
    return document


def read_yaml(path: Path) -> Any:
    import yaml

    text = read_text(path)
    with _parsing(path, "YAML", yaml.YAMLError):
        document = yaml.load(text, _yaml_loader(path))
    _check_nesting(document, path)
    return document


def yaml_documents(text: str, path: Path) -> list[Any]:
    """The YAML documents in a text. It may hold secrets, so an error gives the line's number and quotes nothing."""
    import yaml

    try:
        documents = list(yaml.load_all(text, _yaml_loader(path)))
    except RecursionError:
        raise _too_deep(path) from None
    except InputError:
        raise
    except (ValueError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        fix = "Render a template first, as with `helm template`" if "{{" in text else "Check its indentation and quotes"
        raise InputError(f"{path}{line} is not valid YAML. {fix}.") from None
    _check_nesting(documents, path)
    return documents


def _yaml_loader(path: Path) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):  # PyYAML itself silently keeps the last of two equal keys
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        raise repeated_key(key.value, f"{path}, line {key.start_mark.line + 1}")
                    seen.add(key.value)
            return super().construct_mapping(node, deep)

    return Loader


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
