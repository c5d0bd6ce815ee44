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
from moeplan.cli.common import tell, warn
from moeplan.version import __version__

COMMANDS = [
    "optimize",
    "tune",
    "audit",
    "pick",
    "estimate",
    "place",
    "compare",
    "replay",
    "schedule",
    "export",
    "report",
    "validate",
    "calibrate",
    "reproduce",
    "list",
]


class Commands(click.Group):
    """Finds each command as `command` in the module of its name, and turns our errors into exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"moeplan.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _exit_codes(ctx):  # --help and --version print here
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _exit_codes(ctx), warnings.catch_warnings():
            warnings.simplefilter("always", InputWarning)
            warn_once = cache(warn)
            warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
            return super().invoke(ctx)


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


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="moeplan")
def main() -> None:
    """Plan how to serve a Mixture-of-Experts model.

    \b
    Example:
      moeplan optimize --slo 20tps --gpus 226
    """
    gc.set_threshold(500_000)  # imports make many lasting objects, and scanning them again and again takes time
    atexit.register(gc.freeze)  # likewise at the exit
    bytes(16 << 20)  # once glibc has freed a block so large, it reuses numpy's temporaries instead of mapping each anew
