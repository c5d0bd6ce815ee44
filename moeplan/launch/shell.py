"""Writes bash. Every string is quoted as text, unless it is marked as `Code`."""

import json
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


class Code(str):
    """Bash that we wrote ourselves, and that the shell is to expand."""


# What common.sh sets: the first for every script, the rest for the instance that a pool's script starts.
MODEL = Code('"$MODEL"')
RANK = Code('"$rank"')
HEAD = Code('"$head"')
PORT = Code('"$port"')
RENDEZVOUS_PORT = Code('"$rendezvous_port"')

Options = dict[str, Any]  # by flag. True gives the flag alone; False and None leave it out; a dict becomes JSON.


@dataclass(frozen=True)
class Command:
    program: Sequence[str]
    options: Options
    env: Mapping[str, object] = field(default_factory=dict)
    setup: Sequence[str] = ()  # lines of bash that run first

    def bash(self) -> str:
        """The script's own arguments come last, so that they override."""
        lines = ["exec " + " ".join(map(word, self.program))]
        for flag, value in self.options.items():
            if value is not None and value is not False:
                lines.append(flag if value is True else f"{flag} {word(value)}")
        exports = [f"export {name}={word(value)}" for name, value in self.env.items()]
        return "\n".join([*self.setup, *exports, " \\\n  ".join([*lines, '"$@"'])])


def word(value: object) -> str:
    if isinstance(value, Code):
        return value
    return shlex.quote(json.dumps(value, separators=(",", ":")) if isinstance(value, dict) else str(value))


def beside(name: str) -> Code:
    """The path of a file in the scripts' folder."""
    return Code(f'"$here"/{word(name)}')


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def comment(*paragraphs: str) -> str:
    """For bash or YAML. No character in it can end the comment."""
    lines = (line for text in paragraphs for line in textwrap.wrap(one_line(text), 116, break_on_hyphens=False))
    return "\n".join(f"# {line}" for line in lines)
