"""Follows a script as bash would, without running anything, to find the commands that it starts.

Where the files do not decide a condition, both branches are followed, and what they set differently is unknown.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from typing import Any

from tree_sitter import Node

from costmodel.errors import InputError
from moeplan.launch.reading import commands, programs, unknown
from moeplan.launch.reading.commands import Leave
from moeplan.launch.reading.conditions import Status, holds, joined, negated
from moeplan.launch.reading.sources import Choice, Context, Source, Sources, is_file
from moeplan.launch.reading.syntax import descendants, operands, parse, sources_of, text_of
from moeplan.launch.reading.words import MAX_ITEMS, Variables, Words, array, variables_of

MAX_STEPS, MAX_DEPTH, MAX_TEXT = 500_000, 24, 1_000_000
_HEADER = re.compile(r"^#.*\b((?:SGLang|vLLM|TensorRT-LLM) v?\d+\.\d[\w.]*\w|TensorRT-LLM \d\.\d)", re.MULTILINE)


class Shell:
    def __init__(self, sources: Sources, context: Context, env: Mapping[str, str]) -> None:
        self.sources, self.context = sources, context
        self.words = Words(variables_of(env), self._output_of)
        self.written: dict[str, Source] = {}
        self.functions: dict[str, tuple[Node, Context]] = {}
        self.locals: list[Variables] = []  # for each call, the values that it hides
        self.input: str | None = None
        self.output: list[str] = []
        self.testing = False  # elsewhere, a program is taken to succeed
        self._steps = self._depth = 0

    @property
    def variables(self) -> Variables:
        return self.words.variables

    @contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        before, self.context = self.context, replace(self.context, **changes)
        try:
            yield
        finally:
            self.context = before

    @contextmanager
    def subshell(self, env: Mapping[str, str] | None = None) -> Iterator[None]:
        before = self.variables
        self.words.variables = dict(before) if env is None else variables_of(env)
        try:
            with suppress(Leave):
                yield
        finally:
            self.words.variables = before

    def run_file(self, source: Source) -> None:
        header = _HEADER.search(source.text[:1000])
        folder = source.path.parent if is_file(source.path) else self.context.folder
        names, version = (source.path.name, *self.context.names), header[1] if header else self.context.version
        with self.within(where=str(source.path), folder=folder, in_script=True, names=names, version=version):
            self._run_script(source.text)

    def run_text(self, text: str) -> None:
        with self.within(in_script=False):
            self._run_script(text)

    def _run_script(self, text: str) -> None:
        script, found = parse(text), len(self.sources.commands)
        self.call(script.root)
        for node in descendants(script.root) if script.root.has_error else ():
            if (node.is_error or node.is_missing) and programs.MENTION.search(text_of(node.parent)):
                problem = f"{self._place(node)}: the shell's syntax is not understood"
                if len(self.sources.commands) == found or node.parent.type == "command":  # type: ignore[union-attr]
                    raise InputError(f"{problem}. Check its quotes and brackets, or give the launch command alone.")
                self.sources.notes.append(f"{problem}, so a part was skipped.")
        if script.joined_lines:
            self.sources.notes.append(
                f"{self.context.where}: the flags on line {script.joined_lines[0]} were read as part of the command "
                "above. Bash would drop them, since a backslash is missing or a comment comes between."
            )

    def call(self, body: Node) -> Status:
        self._depth += 1
        try:
            return self.run(body) if self._depth < MAX_DEPTH else unknown.opaque()
        finally:
            self._depth -= 1

    def _place(self, node: Node) -> str:
        where = self.context.where
        return f"{where.partition(', line ')[0]}, line {node.start_point.row + 1}" if self.context.in_script else where

    def run(self, node: Node, more: Sequence[Node] = ()) -> Status:
        """`more` are words that follow a redirection."""
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise InputError(f"{self.context.where} is too long to follow. Give the launch commands alone.")
        children = [child for child in node.named_children if child.type != "comment"]
        match node.type:
            case "command" | "declaration_command" | "unset_command":
                return self._command(node, more)
            case "variable_assignment":
                self._assign(node)
            case "function_definition":
                self.functions[text_of(children[0])] = children[1], self.context
            case "redirected_statement":
                return self._redirected(node)
            case "list":
                status, goes_on = self.run(children[0]), any(child.type == "&&" for child in node.children)
                rest = self._branch(node, status if goes_on else negated(status), partial(self.run, children[-1], more))
                return joined([status, rest], not goes_on)
            case "negated_command":
                return negated(self.run(children[0]))
            case "test_command":
                sources = sources_of(list(operands(node))[1:-1])
                return self.holds([text if text.startswith("^") else self.words.text(text) for text in sources])
            case "compound_statement" if text_of(node).startswith("(("):
                return self._is_true(text_of(node)[2:-2])
            case "subshell":
                with self.subshell():
                    return self._all(children)
            case "pipeline":
                return self._pipeline(children, more)
            case "if_statement":
                return self._if([node, *(child for child in children if child.type.endswith("_clause"))])
            case "case_statement":
                return self._case(self.words.text(text_of(children[0])), children[1:])
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._loop(node)
            case _:
                return self._all(children)
        return True

    def _all(self, nodes: Sequence[Node]) -> Status:
        status: Status = True
        for node in nodes:
            if node.next_sibling and node.next_sibling.type == "&":
                with self.subshell():
                    self.run(node)
            elif node.is_named and node.type != "comment":
                status = self.run(node)
        return status

    def holds(self, words: list[str]) -> Status:
        return holds(words, lambda name: self.sources.find(name, self.context, self.written, nearby=True) is not None)

    def _is_true(self, expression: str) -> Status:
        value = self.words.number(expression)
        return value != "0" if unknown.is_known(value) else value

    def _command(self, node: Node, more: Sequence[Node]) -> Status:
        assignments = [child for child in node.children if child.type == "variable_assignment"]
        parts = [child for child in node.children if child not in assignments and "redirect" not in child.type]
        words = [word for source in sources_of([*parts, *more]) for word in self.words.split(source)]
        if node.type != "command":
            commands.declare(self, words, [text_of(own).partition("=")[0] for own in assignments])
            return self._all(assignments)
        for child in node.children:
            if child.type == "herestring_redirect":
                self.input = self.words.text(text_of(child)[3:].strip())
        names = [text_of(own.child_by_field_name("name")) for own in assignments]
        hidden = {name: self.variables.get(name, {}) for name in names}
        self._all(assignments)
        try:
            with self.within(where=self._place(node)):
                return commands.run(self, words) if words else True
        finally:
            self.restore(hidden)
            self.input = None

    def restore(self, hidden: Variables) -> None:
        self.words.variables = {
            name: own for name, own in (self.variables | hidden).items() if own or name not in hidden
        }

    def _assign(self, node: Node) -> None:
        target, _, source = text_of(node).partition("=")
        name, _, index = target.rstrip("+").removesuffix("]").partition("[")
        before, value = self.variables.get(name, {}), node.child_by_field_name("value")
        if value and value.type == "array":
            items = [word for own in sources_of(value.named_children) for word in self.words.split(own)]
            pairs = [pair for item in items if (pair := re.fullmatch(r"\[(.+?)\]=(.*)", item, re.DOTALL))]
            kept = list(before.values()) * target.endswith("+")
            self.variables[name] = {pair[1]: pair[2] for pair in pairs} or array(kept + items)
        else:
            key = self.words.key(index or "0", before)
            text = before.get(key, "") * target.endswith("+") + self.words.text(source)
            self.variables[name] = before | {key: self.named(name, text)}
        if sum(map(len, self.variables[name].values())) > MAX_TEXT:
            raise InputError(f"{self._place(node)}: {name} grows too long to follow. Give the launch commands alone.")

    def named(self, name: str, value: str) -> str:
        """An argument or a command's output is asked for by the name of the variable that takes it."""
        if unknown.is_known(value):
            return value
        if name in self.sources.variables:
            return self.sources.variables[name]
        if unknown.is_unset(value) and unknown.names(value)[0].isdigit():
            return unknown.unset(name)
        return value.replace(unknown.opaque(), unknown.opaque(name))

    def _redirected(self, node: Node) -> Status:
        redirects = [child for child in node.children if child.type.endswith("_redirect")]
        target, appends, more, following = None, False, list[Node](), list[Node]()
        for redirect in redirects:
            parts = {child.type: child for child in redirect.children}
            if redirect.type == "heredoc_redirect":
                body, is_literal = (
                    text_of(parts.get("heredoc_body")),
                    re.search("['\"\\\\]", text_of(parts["heredoc_start"])),
                )
                indent = " " * parts["heredoc_body"].start_point.column if body and "<<-" not in parts else ""
                body = re.sub(r"(?m)^\t+", "", body) if "<<-" in parts else indent + body
                self.input = body if is_literal else self.words.document(body)
                redirects += redirect.children_by_field_name("redirect")
                more += redirect.children_by_field_name("argument")
                following += [parts["pipeline"]] if "pipeline" in parts else redirect.children_by_field_name("right")
            elif destinations := redirect.children_by_field_name("destination"):
                path = sources_of(destinations)[0]
                more += [
                    own for own in destinations if own.start_byte >= destinations[0].start_byte + len(path.encode())
                ]
                if (">" in parts or ">>" in parts) and "file_descriptor" not in parts:
                    target, appends = self.words.text(path), ">>" in parts
        body_node, start = node.child_by_field_name("body"), len(self.output)
        with self.within(names=(*self.context.names, *filter(None, [target]))):
            status = self.run(body_node, more) if body_node else True
        if target:
            self.write(target, self._taken(start), appends)
        if following and following[0].type == "pipeline":
            self.input = self._taken(start)
        return self._all(following) if following else status

    def write(self, name: str, text: str, appends: bool) -> None:
        before = self.written[name].text if appends and name in self.written else ""
        if self.context.choices and appends and not programs.is_per_node(self.context.choices[-1].depends_on):
            text = re.sub(r"(?m)(?<=[^:\n])$", self.context.choices[-1].depends_on, text)
        self.written = self.written | {name: Source(self.context.folder / unknown.unmarked(name), before + text)}

    def _taken(self, start: int) -> str:
        text = "".join(self.output[start:])
        del self.output[start:]
        return text

    def _pipeline(self, stages: list[Node], more: Sequence[Node]) -> Status:
        status: Status = True
        for stage in stages:
            start = len(self.output)
            with self.subshell():
                status = self.run(stage, more if stage == stages[-1] else ())
            self.input = None if stage == stages[-1] else self._taken(start)
        return status

    def _output_of(self, text: str) -> str:
        start, held = len(self.output), self.input
        with self.subshell(), self.within(in_script=False):
            self.call(parse(text).root)
        self.input = held
        return self._taken(start).rstrip("\n")

    def _tested(self, nodes: Sequence[Node]) -> Status:
        before, self.testing = self.testing, True
        try:
            return self._all(nodes)
        finally:
            self.testing = before

    def _if(self, clauses: list[Node]) -> Status:
        if not clauses:
            return True
        parts = [child for child in clauses[0].children if not child.type.endswith("_clause")]
        if clauses[0].type == "else_clause":
            return self._all(parts)
        condition = list(takewhile(lambda part: part.type != "then", parts))
        body = partial(self._all, parts[len(condition) :])
        return self._branch(clauses[0], self._tested(condition), body, partial(self._if, clauses[1:]))

    def _case(self, value: str, items: list[Node]) -> Status:
        """A loop and not a chain of branches, since there may be an item for each of many nodes."""
        bodies = []
        for item in items:
            patterns = item.children_by_field_name("value")
            body = partial(self._all, [child for child in item.children if child not in patterns])
            if unknown.is_known(value) and any(fnmatchcase(value, self.words.text(text_of(own))) for own in patterns):
                return body()
            bodies.append(body)
        return True if unknown.is_known(value) or not items else self._each(items[0], unknown.marks(value), bodies)

    def _branch(
        self, node: Node, status: Status, then: Callable[[], Status], otherwise: Callable[[], Status] = lambda: True
    ) -> Status:
        if isinstance(status, str):
            return self._each(node, status, [then, otherwise])
        return then() if status else otherwise()

    def _each(self, node: Node, depends_on: str, bodies: Sequence[Callable[[], Status]]) -> Status:
        before, outcomes = self.variables, []
        for index, body in enumerate(bodies):
            self.words.variables, start = dict(before), len(self.output)
            choice = Choice(f"{self._place(node)}:{node.start_byte}", index, depends_on)
            with self.within(choices=(*self.context.choices, choice)), suppress(Leave):
                body()
                outcomes.append(self.variables)
            if len(self.output) > start:
                self.output[-1] = re.sub(r"(?=\n?\Z)", depends_on, self.output[-1], count=1)
        self.words.variables = before
        for name in {name for outcome in outcomes for name in outcome}:
            values = [outcome.get(name, {}) for outcome in outcomes]
            if all(value == values[0] for value in values):
                before[name] = values[0]
            else:
                before[name] = {key: self.named(name, own) for key, own in _either(values, depends_on).items()}
        return depends_on

    def _loop(self, node: Node) -> None:
        body = node.named_children[-1]
        for count, status in enumerate(self._rounds(node)):
            if status is False:
                return
            try:
                with self.within(repeats=self.context.repeats + (status if isinstance(status, str) else "")):
                    self.run(body)
            except Leave as leave:
                if leave.word not in ("break", "continue"):
                    raise
                if leave.word == "break":
                    return
            if status is not True or count == MAX_ITEMS:
                return

    def _rounds(self, node: Node) -> Iterator[Status]:
        """Before each round, whether it runs. A loop that waits or restarts is followed once."""
        fields = node.children_by_field_name
        if node.type == "for_statement":
            for item in [
                word for source in sources_of(fields("value")) or ['"$@"'] for word in self.words.split(source)
            ]:
                self.words.set(text_of(fields("variable")[0]), item)
                yield item if unknown.is_mark(item) and len(fields("value")) == 1 else True
        elif node.type == "c_style_for_statement":
            for step in fields("initializer"):
                self.words.number(text_of(step))
            while fields("condition"):
                yield self._is_true(text_of(fields("condition")[0]))
                for step in fields("update"):
                    self.words.number(text_of(step))
        else:
            before = None
            while before != self.variables:
                before, status = dict(self.variables), self._tested(fields("condition"))
                yield negated(status) if node.children[0].type == "until" else status
                if text_of(fields("condition")[0]) in ("true", ":"):
                    return


def _either(values: list[dict[str, str]], depends_on: str) -> dict[str, str]:
    """The words that all start with; and then the others, each marked, since most of those flags will not matter."""
    is_array = any(len(value) > 1 for value in values)
    lists = [list(value.values()) if is_array else "".join(value.values()).split() for value in values]
    shared = len(list(takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False))))
    rest = [word if depends_on in word else word + depends_on for own in lists for word in own[shared:]]
    words = lists[0][:shared] + list(dict.fromkeys(rest))
    return array(words if is_array else [" ".join(words)])
