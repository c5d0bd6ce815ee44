"""Parses a script, or a command as it was pasted from a terminal or a page."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from moeplan.launch.reading import unknown

_PROMPT = re.compile(r"^[ \t]*(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[\w.-]+[: ][^\n$#]*[$#]|[$%❯]) +", re.MULTILINE)
_TYPOGRAPHY = str.maketrans("“”‘’", "\"\"''")


class Script(NamedTuple):
    root: Node
    joined_lines: list[int]  # the lines of flags that bash itself would have taken for commands


@lru_cache(256)
def parse(text: str) -> Script:
    parser = Parser(Language(tree_sitter_bash.language()))
    data = _cleaned(text).encode()
    joined = []
    root = parser.parse(data).root_node
    if any(map(_is_stray, descendants(root))):
        tokens = [node for node in descendants(root) if not node.children and node.type != "comment"]
        for node in reversed(list(filter(_is_stray, descendants(root)))):
            start = max((token.end_byte for token in tokens if token.end_byte <= node.start_byte), default=0)
            data = data[:start] + b" \\\n" * data.count(b"\n", start, node.start_byte) + b" " + data[node.start_byte :]
            joined.append(node.start_point.row + 1)
        root = parser.parse(data).root_node
    return Script(root, joined[::-1])


def _is_stray(node: Node) -> bool:
    return node.type == "command_name" and re.match(r"--[a-z]", text_of(node)) is not None


def _cleaned(text: str) -> str:
    """The script without prompts, fences and typography. Every line keeps its number."""
    if re.search(r"^ExecStart=", text, re.MULTILINE):  # a systemd unit
        text = _from_unit(text)
    if re.search(r"^[ \t]*```", text, re.MULTILINE) and not text.startswith("#!"):
        parts = re.split(r"^[ \t]*```.*$", text, flags=re.MULTILINE)
        text = "".join(part if index % 2 else "\n" * part.count("\n") for index, part in enumerate(parts))
    if _PROMPT.search(text):
        text = re.sub(r"(?<=\\\n)> ", "", _PROMPT.sub("", text))
    if '"' not in text and "'" not in text:
        text = text.translate(_TYPOGRAPHY)
    text = re.sub(r"(?<=\s)[–—]-?(?=[a-z])", "--", text)
    text = re.sub(r"\\[ \t]+(#.*)?$", r"\\", re.sub(r"`#[^`\n]*`", "", text), flags=re.MULTILINE)
    text = re.sub(r"(?<!<)<([A-Za-z][\w./-]*)>", lambda name: unknown.unset(re.sub(r"\W", "_", name[1])), text)
    return re.sub(r"\\(?=\n[ \t]*(\n|\Z))|\\\Z", "", text) + "\n"


def _from_unit(text: str) -> str:
    """A systemd unit as a script. Its variables count wherever they stand, so they move to the first line."""
    settings = re.findall(r"^Environment(File)?=-?(.*)", text, re.MULTILINE)
    start = "".join(f"{'source' if is_file else 'export'} {value}; " for is_file, value in settings)
    return start + re.sub(r"^(ExecStart=|(\[|\w+=).*)", "", text, flags=re.MULTILINE)


def descendants(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from descendants(child)


def text_of(node: Node | None) -> str:
    return (node.text or b"").decode() if node else ""


def sources_of(nodes: list[Node]) -> list[str]:
    """The text of each word. The grammar splits some words in two."""
    words: list[str] = []
    end = -1
    for node in nodes:
        if node.start_byte == end:
            words[-1] += text_of(node)
        elif node.type != "comment":
            words.append(text_of(node))
        end = node.end_byte
    return words


def operands(node: Node) -> Iterator[Node]:
    """The words of a test, in order."""
    for child in node.children:
        if child.type.endswith("_expression") and child.type != "brace_expression":
            yield from operands(child)
        else:
            yield child
