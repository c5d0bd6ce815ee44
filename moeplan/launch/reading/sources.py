"""The files that were given, those that they name, and the commands that were found in them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from costmodel.errors import InputError
from moeplan.files.syntax import yaml_documents
from moeplan.files.text import read_text
from moeplan.launch.reading import unknown
from moeplan.launch.reading.words import interpolated


class Source(NamedTuple):
    path: Path  # or a name for a text that lies within another file
    text: str

    def table(self) -> dict[Any, Any]:
        document = next(iter(yaml_documents(self.text, self.path)), None) or {}
        if not isinstance(document, dict):
            raise InputError(f"{self.path} does not hold keys with values. Is it the right file?")
        return document


class Choice(NamedTuple):
    """One branch of a condition that the files do not decide."""

    condition: str  # where it is
    branch: int
    depends_on: str


@dataclass(frozen=True)
class Context:
    """What surrounds a command."""

    where: str
    folder: Path  # the folder of the file that it is in
    in_script: bool = False  # `where` then follows the lines
    image: str = ""
    version: str = ""  # what the script's header says of the engine
    role: str = ""  # from a label
    names: tuple[str, ...] = ()  # the names of its files, objects and functions, the innermost first
    copies: int = 1
    copies_are_pods: bool = False  # several of them may then be one instance
    pod_gpus: int | None = None
    group_pods: int = 1  # the pods of one copy
    choices: tuple[Choice, ...] = ()
    repeats: str = ""  # the marks of a loop of unknown length
    mounts: tuple[tuple[str, str], ...] = ()  # a path in the container, and the same outside it


@dataclass(frozen=True)
class Command:
    program: str  # an engine's name, or "router"
    module: str  # such as "dynamo.vllm"
    words: tuple[str, ...]  # after the program
    env: Mapping[str, str]
    context: Context
    written: Mapping[str, Source]  # files that exist only where it runs
    config: Mapping[str, Any] | None = None  # settings that come without a command


@dataclass
class Sources:
    variables: Mapping[str, str]
    files: list[Path] = field(default_factory=list)
    config_maps: dict[str, dict[str, Source]] = field(default_factory=dict)
    used: set[Path] = field(default_factory=set)  # the files that another file reads or starts
    commands: list[Command] = field(default_factory=list)
    applied: list[Source] = field(default_factory=list)  # manifests within scripts
    notes: list[str] = field(default_factory=list)
    _texts: dict[Path, str] = field(default_factory=dict)

    def read(self, path: Path) -> Source:
        if path not in self._texts:
            self._texts[path] = read_text(path).replace("\N{NO-BREAK SPACE}", " ")
        return Source(path, self._texts[path])

    def find(self, name: str, context: Context, written: Mapping[str, Source], nearby: bool = False) -> Source | None:
        """The file that a name stands for, if any.

        A path on the nodes is looked for by ever shorter endings. `nearby` keeps to the files' own folders.
        """
        if name in written:
            return written[name]
        for inside, outside in context.mounts:
            if (name + "/").startswith(inside.rstrip("/") + "/"):
                name = outside + name[len(inside.rstrip("/")) :]
                break
        parts = PurePosixPath(name).parts
        if not parts:
            return None
        for written_name, source in reversed(list(written.items())):
            if PurePosixPath(written_name).name == parts[-1]:
                return source
        first = 1 if nearby and name.startswith("/") else 0
        paths = [context.folder.joinpath(*parts[start:]) for start in range(first, len(parts))]
        for path in paths + [path for path in self.files if path.name == parts[-1]]:
            if is_file(path):
                self.used.add(path.resolve())
                return self.read(path) if path.stat().st_size else Source(path, "")
        return next((data[parts[-1]] for data in self.config_maps.values() if parts[-1] in data), None)

    def count(self, value: Any, what: str, where: str, default: int = 1) -> int:
        text = interpolated(str(default if value is None else value), self.variables)
        if not unknown.is_known(text):
            raise unknown.needed(what, text, where)
        if not re.fullmatch(r"[0-9]{1,7}", text):
            raise InputError(f"{where}: {what} is not a whole number. Correct it.")
        return int(text)


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  # this one takes any name without raising


def env_file(source: Source | None, known: Mapping[str, str]) -> dict[str, str]:
    values: dict[str, str] = {}
    pattern = r"""^[ \t]*(?:export +)?(\w+)[ \t]*=[ \t]*(?:'([^']*)'|"((?:[^"\\]|\\.)*)"|(.*?)(?:[ \t]+#.*)?[ \t]*$)"""
    for name, literal, quoted, plain in re.findall(pattern, source.text if source else "", re.MULTILINE):
        values[name] = literal or interpolated(quoted.replace('\\"', '"') or plain, {**values, **known})
    return values


def role_in(*names: str) -> str:
    """The role in the first name that holds exactly one, or an empty text."""
    for name in names:
        words = set(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
        found = {
            role for role, pattern in _ROLE_WORDS.items() if any(re.fullmatch(pattern, word.lower()) for word in words)
        }
        if len(found) == 1:
            return found.pop()
    return ""


_ROLE_WORDS = {"prefill": r"\w*prefill\w*|ctx|context", "decode": r"\w*decod\w+|gen|generation"}
