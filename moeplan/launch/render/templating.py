"""Loads the templates. Every value that a template prints is escaped for that template's language."""

import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from moeplan.launch.notes import one_line


class Escaped(str):
    """Text that a template prints as it is."""


def environment(escape: Callable[[Any], str]) -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        finalize=lambda value: value if isinstance(value, Escaped) else escape(value),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        comment_start_string="{##",  # bash has ${#array[@]}
    )
    templates.filters["comment"] = comment
    return templates


def comment(paragraphs: Iterable[str]) -> Escaped:
    """The paragraphs as a comment for bash or YAML. No character in the text can end it."""
    lines = (line for text in paragraphs for line in textwrap.wrap(one_line(text), 116, break_on_hyphens=False))
    return Escaped("\n".join(f"# {line}" for line in lines))
