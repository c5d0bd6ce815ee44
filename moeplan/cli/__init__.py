"""The command line. It only parses and prints; each command imports its work when it runs, so --help is quick."""

import atexit
import gc
import importlib
import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import click

from costmodel.errors import Infeasible, InputError, InputWarning
from moeplan.cli.common import WIDTH, tell, warn
from moeplan.version import __version__

TOPICS = {
    "From a question to a launch": ("optimize", "tune", "export", "pick"),
    "For a deployment that already runs": ("audit", "place"),
    "Further questions": ("compare", "schedule", "replay", "estimate"),
    "Checking the predictions": ("validate", "calibrate", "reproduce"),
    "Other commands": ("report", "list"),
}
COMMANDS = [name for names in TOPICS.values() for name in names]


class Commands(click.Group):
    """Finds each command as `command` in the module of its name, and turns our errors into exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _command(cmd_name) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name_width = max(map(len, COMMANDS))
        for heading, names in TOPICS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(name.ljust(name_width), _command(name).get_short_help_str(WIDTH)) for name in names]
                )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _exit_codes(ctx):  # --help and --version print here
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _exit_codes(ctx), warnings.catch_warnings():
            warnings.simplefilter("always", InputWarning)
            warn_once = cache(warn)
            warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
            return super().invoke(ctx)


def _command(name: str) -> click.Command:
    command: click.Command = importlib.import_module(f"moeplan.cli.{name}").command
    return command


@contextmanager
def _exit_codes(ctx: click.Context) -> Iterator[None]:
    try:
        yield
    except (InputError, Infeasible) as error:
        tell(f"Error: {error}")
        ctx.exit(1 if isinstance(error, Infeasible) else 2)
    except OSError as error:
        sys.stdout = io.StringIO()  # or Python would try to flush it again at the exit
        if isinstance(error, BrokenPipeError):  # the reader has seen enough, as `head` does
            ctx.exit(141)
        fix = "Check the path." if error.filename else "Send it elsewhere; files for --out were written."
        tell(f"Error: {error.filename or 'cannot write to standard output'}: {error.strerror}. {fix}")
        ctx.exit(2)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": WIDTH})
@click.version_option(__version__, prog_name="moeplan")
def main() -> None:
    """Plan how to serve a Mixture-of-Experts model.

    \b
    Example:
      moeplan optimize --slo 20tps --gpus 226

    `moeplan COMMAND --help` shows a command's options, with examples.
    """
    gc.set_threshold(500_000)  # imports make many lasting objects, and scanning them again and again takes time
    atexit.register(gc.freeze)  # likewise at the exit
    bytes(16 << 20)  # once glibc has freed a block so large, it reuses numpy's temporaries instead of mapping each anew
