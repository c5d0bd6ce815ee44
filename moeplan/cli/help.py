"""Lays out --help: a command's options under the headings of their topics."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import click

FIRST_TOPIC = "Start with these"
LAST_TOPIC = "Output and other options"
Topics = Mapping[str, Sequence[str]]  # the names of the options under each heading


class Command(click.Command):
    """An option is listed once: among the `first`, or else under the first of the `topics` that names it, or else last.

    `hidden` and `reworded` adapt options that several commands share. A hidden option is still parsed.
    """

    def __init__(
        self,
        *args: Any,
        first: Sequence[str],
        topics: Topics | None = None,
        hidden: Collection[str] = (),
        reworded: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.topics: Topics = {FIRST_TOPIC: first, **(topics or {})}
        options = {option.name: option for option in self.params if isinstance(option, click.Option)}
        for name in hidden:
            options[name].hidden = True
        for name, text in (reworded or {}).items():
            options[name].help = text

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        unlisted = {}
        for param in self.get_params(ctx):
            row = param.get_help_record(ctx)
            if row and isinstance(param, click.Option):
                unlisted[str(param.name)] = row
        for heading, names in {**self.topics, LAST_TOPIC: list(unlisted)}.items():
            rows = [unlisted.pop(name) for name in names if name in unlisted]
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)
