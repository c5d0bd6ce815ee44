"""What one command does to the shell that is followed: its builtins, and the few tools that scripts compute with."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from moeplan.launch.reading import programs, unknown
from moeplan.launch.reading.conditions import Status
from moeplan.launch.reading.sources import Source
from moeplan.launch.reading.words import MAX_ITEMS, array, interpolated

if TYPE_CHECKING:
    from moeplan.launch.reading.shell import Shell

SILENT = {":", "true", "cd", "set", "trap", "wait", "sleep", "mkdir"}


class Leave(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, word: str, succeeds: bool = True) -> None:
        self.word = word
        self.succeeds = succeeds


def run(shell: Shell, words: list[str]) -> Status:
    arguments = list(shell.variables.get("@", {}).values())
    match words:
        case [name, *rest] if name in shell.functions:
            return _call(shell, name, rest)
        case ["exit", code] if code != "0":  # a deployment that runs has passed its checks
            pass
        case ["exit" | "return" | "break" | "continue" as word, *rest]:
            raise Leave(word, rest in ([], ["0"]))
        case ["exec", _, *_]:
            programs.start(shell, words[1:])
            raise Leave("exit")
        case ["source" | ".", name, *rest]:
            _source(shell, name, rest)
        case ["eval", *rest]:
            shell.run_text(" ".join(rest))
        case ["shift", *rest]:
            shell.variables["@"] = array(arguments[int(rest[0]) if rest and rest[0].isdecimal() else 1 :])
        case ["set", "--", *rest]:
            shell.variables["@"] = array(rest)
        case ["let", *rest]:
            for expression in rest:
                shell.words.number(expression)
        case ["test", *rest] | ["[", *rest, "]"]:
            return shell.holds(rest)
        case ["read" | "mapfile" | "readarray" as word, *rest]:
            return _read(shell, rest, word != "read")
        case ["getopts" | "false", *_]:
            return False
        case ["tee", *_, name] | ["sudo", "tee", *_, name] if shell.input is not None:
            shell.write(name, shell.input, "-a" in words)
        case ["kubectl" | "oc", "apply" | "create", *_] if shell.input and "kind:" in shell.input:
            shell.sources.applied.append(Source(Path(shell.context.where), shell.input))
        case [name, *_] if name not in SILENT:
            return _program(shell, words)
    return True


def declare(shell: Shell, words: list[str], assigned: list[str]) -> None:
    """Runs `export`, `local`, `unset` and the like, without their assignments."""
    if words[0] == "local" and shell.locals:
        for name in (*words[1:], *assigned):
            shell.locals[-1].setdefault(name, shell.variables.get(name, {}))
    for word in words[1:]:
        name, is_assignment, value = word.partition("=")
        if is_assignment:
            shell.words.set(name, value)
        elif words[0] in ("unset", "local"):
            shell.variables[name] = {}


def _call(shell: Shell, name: str, arguments: list[str]) -> Status:
    body, defined = shell.functions[name]
    shell.locals.append({"@": shell.variables.get("@", {})})
    shell.variables["@"] = array(arguments)
    try:
        with shell.within(where=defined.where, in_script=defined.in_script, names=(name, *shell.context.names)):
            return shell.call(body)
    except Leave as leave:
        if leave.word == "exit":
            raise
        return leave.succeeds
    finally:
        shell.restore(shell.locals.pop())


def _source(shell: Shell, name: str, arguments: list[str]) -> None:
    source = programs.script_named(shell, name)
    if not source:
        return
    hidden = {}
    if arguments:
        hidden["@"] = shell.variables.get("@", {})
        shell.variables["@"] = array(arguments)
    try:
        shell.run_file(source)
    except Leave as leave:
        if leave.word == "exit":
            raise
    shell.restore(hidden)


def _read(shell: Shell, words: list[str], by_line: bool) -> Status:
    names = [word for word in words if word.isidentifier()]
    text = shell.input
    if text is None or not unknown.is_known(text):
        for name in names:
            shell.words.set(name, shell.named(name, unknown.marks(text or "")))
        return unknown.opaque()
    separator = shell.variables.get("IFS", {}).get("0", " ")
    if by_line:
        fields = text.splitlines()
    elif separator:
        fields = text.split(separator.strip() or None)
    else:
        fields = [text]
    if names and (by_line or any(re.fullmatch(r"-\w*a", word) for word in words)):
        shell.variables[names[-1]] = array(fields)
    else:
        for index, name in enumerate(names):
            shell.words.set(name, " ".join(fields[index : None if name == names[-1] else index + 1]))
    return True


def _program(shell: Shell, words: list[str]) -> Status:
    output = _printed(shell, words)
    if output is not None:
        shell.output.append(output)
        return True
    programs.start(shell, words)
    shell.output.append(unknown.opaque())
    return unknown.opaque() if shell.testing or words[0] == "grep" else True


def _printed(shell: Shell, words: list[str]) -> str | None:
    match words:
        case ["echo", "-e", *rest]:
            return " ".join(rest).replace("\\n", "\n") + "\n"
        case ["echo", "-n", *rest]:
            return " ".join(rest)
        case ["echo", *rest]:
            return " ".join(rest) + "\n"
        case ["printf", form, *rest] if form != "-v":
            pieces = re.split(r"%[sd]", form.replace("\\n", "\n"))
            slots = max(len(pieces) - 1, 1)
            rounds = [rest[start : start + slots] + [""] * len(pieces) for start in range(0, len(rest) or 1, slots)]
            return "".join(piece + value for values in rounds for piece, value in zip(pieces, values, strict=False))
        case ["cat"] | ["cat", "-"]:
            return shell.input
        case ["cat", name]:
            source = shell.sources.find(name, shell.context, shell.written, nearby=True)
            return source.text if source else None
        case ["envsubst"] if shell.input:
            return interpolated(shell.input, programs.environment(shell))
        case ["bc"] if shell.input:
            return shell.words.number(shell.input)
        case ["expr", *rest]:
            return shell.words.number(" ".join(rest))
        case ["seq", "-s", separator, *rest]:
            return _sequence(rest, separator)
        case ["seq", first, *rest]:
            return _sequence(rest, first[2:]) if first.startswith("-s") else _sequence([first, *rest], "\n")
    return None


def _sequence(bounds: list[str], separator: str) -> str:
    if not (bounds and all(re.fullmatch(r"-?[0-9]{1,9}", bound) for bound in bounds)):
        return unknown.marks("".join(bounds))
    first = int(bounds[0]) if bounds[1:] else 1
    step = int(bounds[1]) if bounds[2:] else 1
    return separator.join(map(str, range(first, int(bounds[-1]) + (1 if step > 0 else -1), step or 1)[:MAX_ITEMS]))
