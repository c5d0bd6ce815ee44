"""A process to start, as plain data. What is known only at start time is a placeholder, which a renderer fills in."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Self


class Variable(Enum):
    MODEL = auto()  # the checkpoint's path or Hugging Face id
    NODE_RANK = auto()  # this node's rank within its instance
    HEAD_ADDRESS = auto()  # the address of the instance's first node
    OWN_ADDRESS = auto()  # the IP address at which its peers reach this node
    SERVER_ADDRESS = auto()  # the address that a server listens on
    ROUTER_ADDRESS = auto()  # the address that the router listens on
    ROUTER_URL = auto()
    API_KEY = auto()  # without one, the flag or the environment variable that has it as its value is left out


@dataclass(frozen=True)
class Tokenizer:
    """The checkpoint's Hugging Face id, or this file in its folder."""

    file: str


@dataclass(frozen=True)
class NodeAddress:
    node: int  # its number in the plan


@dataclass(frozen=True)
class Port:
    """`base + stride × the instance's first GPU`, so that instances on one node use different ports."""

    name: str
    base: int
    stride: int = 1

    def number(self, first_gpu: int) -> int:
        return self.base + self.stride * first_gpu


@dataclass(frozen=True)
class StartRank:
    """This node's first attention rank: `node rank × ranks_per_node`."""

    ranks_per_node: int


@dataclass(frozen=True)
class File:
    """Stands for the path of a file that the process reads. The renderer chooses the folder."""

    name: str
    content: str | dict[str, Any]  # a dict is YAML, and may hold placeholders


Placeholder = Variable | Tokenizer | NodeAddress | Port | StartRank | File


@dataclass(frozen=True)
class Text:
    """One string made of several parts, such as `http://ADDRESS:PORT`."""

    parts: tuple[str | int | Placeholder, ...]


Value = str | int | float | Placeholder | Text | dict[str, Any]  # a dict is JSON, and may hold placeholders
Argument = tuple[Value, ...]  # a flag with its values, or a positional argument
Options = dict[str, Value | Argument | None]  # by flag. True gives the flag alone; False and None leave it out.


@dataclass(frozen=True)
class Process:
    program: tuple[str, ...]
    arguments: tuple[Argument, ...]
    env: Mapping[str, Value] = field(default_factory=dict)
    mpi_wrapper: str | None = None  # set for one MPI task per GPU; across nodes, each task starts through this program
    program_with_key: tuple[str, ...] = ()  # starts in the program's place when there is an API key

    def value(self, flag: str) -> Value:
        return next(argument[1] for argument in self.arguments if argument[0] == flag)

    def without(self, *names: str) -> Self:
        """The process without these flags and their values, and without these environment variables."""
        arguments = tuple(argument for argument in self.arguments if argument[0] not in names)
        env = {name: value for name, value in self.env.items() if name not in names}
        return replace(self, arguments=arguments, env=env)

    def changed(self, options: Options, **env: Value) -> Self:
        """The process with these options and variables, which replace any of the same names."""
        rest = self.without(*options)
        return replace(rest, arguments=rest.arguments + flags(options), env={**rest.env, **env})

    @property
    def ports(self) -> list[Port]:
        return list(dict.fromkeys(piece for piece in self._placeholders() if isinstance(piece, Port)))

    @property
    def files(self) -> list[File]:
        return [piece for piece in self._placeholders() if isinstance(piece, File)]

    def _placeholders(self) -> list[Placeholder]:
        found = placeholders(*(value for argument in self.arguments for value in argument), *self.env.values())
        return found + placeholders(*(file.content for file in found if isinstance(file, File)))


def flags(options: Options) -> tuple[Argument, ...]:
    arguments: list[Argument] = []
    for flag, value in options.items():
        if value is True:
            arguments.append((flag,))
        elif isinstance(value, tuple):
            arguments.append((flag, *value))
        elif value is not None and value is not False:
            arguments.append((flag, value))
    return tuple(arguments)


def placeholders(*values: Value) -> list[Placeholder]:
    return [piece for value in values for piece in pieces(value) if not isinstance(piece, str)]


def pieces(value: Value) -> list[str | Placeholder]:
    """The value as literal strings and placeholders, in order."""
    if isinstance(value, Text):
        return [piece for part in value.parts for piece in pieces(part)]
    if isinstance(value, dict):
        return list(_json(value))
    return [value if isinstance(value, Placeholder) else str(value)]


def _json(value: Any) -> Iterator[str | Placeholder]:
    """A value as pieces of JSON. What fills a placeholder is not escaped, so use only numbers and addresses."""
    if isinstance(value, dict | list):
        is_object = isinstance(value, dict)
        yield "{" if is_object else "["
        for index, item in enumerate(value):
            if index > 0:
                yield ","
            if is_object:
                yield f"{json.dumps(str(item))}:"
            yield from _json(value[item] if is_object else item)
        yield "}" if is_object else "]"
    elif isinstance(value, Port | StartRank) or value is Variable.NODE_RANK:
        yield value
    elif isinstance(value, Text | Placeholder):
        yield '"'
        for piece in pieces(value):
            yield json.dumps(piece)[1:-1] if isinstance(piece, str) else piece
        yield '"'
    else:
        yield json.dumps(value)
