"""Follows a script as bash would, without running anything, to find the commands that it starts."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tree_sitter import Node

from costmodel.errors import InputError
from moeplan.launch.reading import commands, flow, programs, unknown
from moeplan.launch.reading.commands import Leave
from moeplan.launch.reading.conditions import Status, holds, joined, negated
from moeplan.launch.reading.sources import Context, Source, Sources, is_file
from moeplan.launch.reading.syntax import descendants, operands, parse, sources_of, text_of
from moeplan.launch.reading.words import Variables, Words, array, variables_of

MAX_STEPS = 500_000
MAX_DEPTH = 24
MAX_TEXT = 1_000_000
_HEADER = re.compile(r"^#.*\b((?:SGLang|vLLM|TensorRT-LLM) v?\d+\.\d[\w.]*\w|TensorRT-LLM \d\.\d)", re.MULTILINE)


class Shell:
    def __init__(self, sources: Sources, context: Context, env: Mapping[str, str]) -> None:
        self.sources = sources
        self.context = context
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
        before = self.context
        self.context = replace(before, **changes)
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
        names = (source.path.name, *self.context.names)
        version = header[1] if header else self.context.version
        with self.within(where=str(source.path), folder=folder, in_script=True, names=names, version=version):
            self._run_script(source.text)

    def run_text(self, text: str) -> None:
        with self.within(in_script=False):
            self._run_script(text)

    def _run_script(self, text: str) -> None:
        script = parse(text)
        found = len(self.sources.commands)
        self.call(script.root)
        if script.root.has_error:
            faults = (node for node in descendants(script.root) if node.is_error or node.is_missing)
            self._report_faults(faults, found)
        if script.joined_lines:
            self.sources.notes.append(
                f"{self.context.where}: the flags on line {script.joined_lines[0]} were read as part of the command "
                "above. Bash would drop them, since a backslash is missing or a comment comes between."
            )

    def _report_faults(self, faults: Iterable[Node], found: int) -> None:
        """Reports bad syntax that touches a launch command. `found` commands were known before the script ran."""
        for node in faults:
            before = node.parent if node.parent and node.parent.type == "command" else node.prev_sibling
            is_near = before and before.type == "command" and before.end_point.row >= node.start_point.row
            cuts_command = is_near and programs.MENTION.search(text_of(before))
            if cuts_command or programs.MENTION.search(text_of(node.parent if node.is_missing else node)):
                problem = f"{self.place(node)}: the shell's syntax is not understood"
                if len(self.sources.commands) == found or cuts_command:
                    raise InputError(f"{problem}. Check its quotes and brackets, or give the launch command alone.")
                self.sources.notes.append(f"{problem}, so a part was skipped.")

    def call(self, body: Node) -> Status:
        self._depth += 1
        try:
            return self.run(body) if self._depth < MAX_DEPTH else unknown.opaque()
        finally:
            self._depth -= 1

    def place(self, node: Node) -> str:
        where = self.context.where
        return f"{where.partition(', line ')[0]}, line {node.start_point.row + 1}" if self.context.in_script else where

    def run(self, node: Node, more: Sequence[Node] = ()) -> Status:
        """Runs one node of the script. `more` are words that follow a redirection."""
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
                status = self.run(children[0])
                goes_on = any(child.type == "&&" for child in node.children)
                rest = flow.branch(
                    self, node, status if goes_on else negated(status), partial(self.run, children[-1], more)
                )
                return joined([status, rest], not goes_on)
            case "negated_command":
                return negated(self.run(children[0]))
            case "test_command":
                sources = sources_of(list(operands(node))[1:-1])
                return self.holds([text if text.startswith("^") else self.words.text(text) for text in sources])
            case "compound_statement" if text_of(node).startswith("(("):
                return self.is_true(text_of(node)[2:-2])
            case "subshell":
                with self.subshell():
                    return self.run_all(children)
            case "pipeline":
                return self._pipeline(children, more)
            case "if_statement":
                return flow.run_if(self, [node, *(child for child in children if child.type.endswith("_clause"))])
            case "case_statement":
                return flow.run_case(self, self.words.text(text_of(children[0])), children[1:])
            case "for_statement" | "c_style_for_statement" | "while_statement":
                flow.run_loop(self, node)
            case _:
                return self.run_all(children)
        return True

    def run_all(self, nodes: Sequence[Node]) -> Status:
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

    def is_true(self, expression: str) -> Status:
        value = self.words.number(expression)
        return value != "0" if unknown.is_known(value) else value

    def _command(self, node: Node, more: Sequence[Node]) -> Status:
        assignments = [child for child in node.children if child.type == "variable_assignment"]
        parts = [child for child in node.children if child not in assignments and "redirect" not in child.type]
        words = [word for source in sources_of([*parts, *more]) for word in self.words.split(source)]
        if node.type != "command":
            commands.declare(self, words, [text_of(assignment).partition("=")[0] for assignment in assignments])
            return self.run_all(assignments)
        for child in node.children:
            if child.type == "herestring_redirect":
                self.input = self.words.text(text_of(child)[3:].strip())
        names = [text_of(assignment.child_by_field_name("name")) for assignment in assignments]
        hidden = {name: self.variables.get(name, {}) for name in names}
        self.run_all(assignments)
        try:
            with self.within(where=self.place(node)):
                return commands.run(self, words) if words else True
        finally:
            self.restore(hidden)
            self.input = None

    def restore(self, hidden: Variables) -> None:
        self.words.variables = {
            name: values for name, values in (self.variables | hidden).items() if values or name not in hidden
        }

    def _assign(self, node: Node) -> None:
        target, _, source = text_of(node).partition("=")
        name, _, index = target.rstrip("+").removesuffix("]").partition("[")
        before = self.variables.get(name, {})
        value = node.child_by_field_name("value")
        if value and value.type == "array":
            items = [word for element in sources_of(value.named_children) for word in self.words.split(element)]
            pairs = [re.fullmatch(r"\[(.+?)\]=(.*)", item, re.DOTALL) for item in items]
            kept = list(before.values()) if target.endswith("+") else []
            self.variables[name] = {pair[1]: pair[2] for pair in pairs if pair} or array(kept + items)
        else:
            key = self.words.key(index or "0", before)
            start = before.get(key, "") if target.endswith("+") else ""
            text = start + self.words.text(source)
            self.variables[name] = before | {key: self.named(name, text)}
        if sum(map(len, self.variables[name].values())) > MAX_TEXT:
            raise InputError(f"{self.place(node)}: {name} grows too long to follow. Give the launch commands alone.")

    def named(self, name: str, value: str) -> str:
        """The value that a variable takes. An unknown argument or output is then asked for by the variable's name."""
        if unknown.is_known(value):
            return value
        if name in self.sources.variables:
            return self.sources.variables[name]
        if unknown.is_unset(value) and unknown.names(value)[0].isdigit():
            return unknown.unset(name)
        return value.replace(unknown.opaque(), unknown.opaque(name))

    def _redirected(self, node: Node) -> Status:
        redirects = [child for child in node.children if child.type.endswith("_redirect")]
        target = None
        appends = False
        more: list[Node] = []
        following: list[Node] = []
        for redirect in redirects:
            parts = {child.type: child for child in redirect.children}
            if redirect.type == "heredoc_redirect":
                body = text_of(parts.get("heredoc_body"))
                is_literal = re.search("['\"\\\\]", text_of(parts["heredoc_start"]))
                indent = " " * parts["heredoc_body"].start_point.column if body and "<<-" not in parts else ""
                body = re.sub(r"(?m)^\t+", "", body) if "<<-" in parts else indent + body
                self.input = body if is_literal else self.words.document(body)
                redirects += redirect.children_by_field_name("redirect")
                more += redirect.children_by_field_name("argument")
                following += [parts["pipeline"]] if "pipeline" in parts else redirect.children_by_field_name("right")
            elif destinations := redirect.children_by_field_name("destination"):
                path = sources_of(destinations)[0]
                path_end = destinations[0].start_byte + len(path.encode())
                more += [word for word in destinations if word.start_byte >= path_end]
                if (">" in parts or ">>" in parts) and "file_descriptor" not in parts:
                    target = self.words.text(path)
                    appends = ">>" in parts
        body_node = node.child_by_field_name("body")
        start = len(self.output)
        names = (*self.context.names, target) if target else self.context.names
        with self.within(names=names):
            status = self.run(body_node, more) if body_node else True
        if target:
            self.write(target, self._taken(start), appends)
        if following and following[0].type == "pipeline":
            self.input = self._taken(start)
        return self.run_all(following) if following else status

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
        start = len(self.output)
        held = self.input
        with self.subshell(), self.within(in_script=False):
            self.call(parse(text).root)
        self.input = held
        return self._taken(start).rstrip("\n")
