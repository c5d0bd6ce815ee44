"""Branches and loops.

Where the files do not decide a condition, all its branches are followed, and what they set differently is unknown.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING

from tree_sitter import Node

from moeplan.launch.reading import unknown
from moeplan.launch.reading.commands import Leave
from moeplan.launch.reading.conditions import Status, negated
from moeplan.launch.reading.sources import Choice
from moeplan.launch.reading.syntax import sources_of, text_of
from moeplan.launch.reading.words import MAX_ITEMS, array

if TYPE_CHECKING:
    from moeplan.launch.reading.shell import Shell


def _tested(shell: Shell, nodes: Sequence[Node]) -> Status:
    before = shell.testing
    shell.testing = True
    try:
        return shell.run_all(nodes)
    finally:
        shell.testing = before


def run_if(shell: Shell, clauses: list[Node]) -> Status:
    if not clauses:
        return True
    parts = [child for child in clauses[0].children if not child.type.endswith("_clause")]
    if clauses[0].type == "else_clause":
        return shell.run_all(parts)
    condition = list(takewhile(lambda part: part.type != "then", parts))
    body = partial(shell.run_all, parts[len(condition) :])
    return branch(shell, clauses[0], _tested(shell, condition), body, partial(run_if, shell, clauses[1:]))


def run_case(shell: Shell, value: str, items: list[Node]) -> Status:
    """Runs a `case`. It loops rather than chains branches, since there may be an item for each of many nodes."""
    bodies = []
    for item in items:
        patterns = item.children_by_field_name("value")
        body = partial(shell.run_all, [child for child in item.children if child not in patterns])
        if unknown.is_known(value) and any(
            fnmatchcase(value, shell.words.text(text_of(pattern))) for pattern in patterns
        ):
            return body()
        bodies.append(body)
    return True if unknown.is_known(value) or not items else _each(shell, items[0], unknown.marks(value), bodies)


def branch(
    shell: Shell, node: Node, status: Status, then: Callable[[], Status], otherwise: Callable[[], Status] = lambda: True
) -> Status:
    if isinstance(status, str):
        return _each(shell, node, status, [then, otherwise])
    return then() if status else otherwise()


def _each(shell: Shell, node: Node, depends_on: str, bodies: Sequence[Callable[[], Status]]) -> Status:
    before = shell.variables
    outcomes = []
    for index, body in enumerate(bodies):
        shell.words.variables = dict(before)
        start = len(shell.output)
        choice = Choice(f"{shell.place(node)}:{node.start_byte}", index, depends_on)
        with shell.within(choices=(*shell.context.choices, choice)), suppress(Leave):
            body()
            outcomes.append(shell.variables)
        if len(shell.output) > start:
            shell.output[start:] = [re.sub(r"(?<=[^\s:])(?!\S)", depends_on, "".join(shell.output[start:]))]
    shell.words.variables = before
    for name in {name for outcome in outcomes for name in outcome}:
        values = [outcome.get(name, {}) for outcome in outcomes]
        if all(value == values[0] for value in values):
            before[name] = values[0]
        else:
            before[name] = {key: shell.named(name, word) for key, word in _either(values, depends_on).items()}
    return depends_on


def run_loop(shell: Shell, node: Node) -> None:
    body = node.named_children[-1]
    for count, status in enumerate(_rounds(shell, node)):
        if status is False:
            return
        try:
            with shell.within(repeats=shell.context.repeats + (status if isinstance(status, str) else "")):
                shell.run(body)
        except Leave as leave:
            if leave.word not in ("break", "continue"):
                raise
            if leave.word == "break":
                return
        if status is not True or count == MAX_ITEMS:
            return


def _rounds(shell: Shell, node: Node) -> Iterator[Status]:
    """Yields before each round whether it runs. A loop that waits or restarts is followed once."""
    fields = node.children_by_field_name
    if node.type == "for_statement":
        for item in [word for source in sources_of(fields("value")) or ['"$@"'] for word in shell.words.split(source)]:
            shell.words.set(text_of(fields("variable")[0]), item)
            yield item if unknown.is_mark(item) and len(fields("value")) == 1 else True
    elif node.type == "c_style_for_statement":
        for step in fields("initializer"):
            shell.words.number(text_of(step))
        while fields("condition"):
            yield shell.is_true(text_of(fields("condition")[0]))
            for step in fields("update"):
                shell.words.number(text_of(step))
    else:
        before = None
        while before != shell.variables:
            before = dict(shell.variables)
            status = _tested(shell, fields("condition"))
            yield negated(status) if node.children[0].type == "until" else status
            if text_of(fields("condition")[0]) in ("true", ":"):
                return


def _either(values: list[dict[str, str]], depends_on: str) -> dict[str, str]:
    """Merges the values that a variable has in several branches.

    It keeps the words that all start with, and then the others, each marked, since most of those flags will not matter.
    """
    is_array = any(len(value) > 1 for value in values)
    lists = [list(value.values()) if is_array else "".join(value.values()).split() for value in values]
    shared = len(list(takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False))))
    rest = [
        word if depends_on in word else word + depends_on for branch_words in lists for word in branch_words[shared:]
    ]
    words = lists[0][:shared] + list(dict.fromkeys(rest))
    return array(words if is_array else [" ".join(words)])
