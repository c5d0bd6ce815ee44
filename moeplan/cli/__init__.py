"""The command line. It only parses and prints; each command imports its work when it runs, so --help is quick."""

import atexit
import gc
import importlib
import warnings
from functools import cache
from typing import Any

import click

from costmodel.errors import Infeasible, InputError, InputWarning
from moeplan.cli.common import warn
from moeplan.version import __version__

COMMANDS = [
    "optimize",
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

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", InputWarning)
                warn_once = cache(warn)
                warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
                return super().invoke(ctx)
        except (InputError, Infeasible) as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(1 if isinstance(error, Infeasible) else 2)
        except KeyboardInterrupt:
            click.echo("Interrupted; earlier output is untouched.", err=True)
            ctx.exit(130)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="moeplan")
def main() -> None:
    """Plan how to serve a Mixture-of-Experts model.

    \b
    Example:
      moeplan optimize --slo 20tps --gpus 226
    """
    gc.set_threshold(100_000)  # imports make many lasting objects, and scanning them again and again takes time
    atexit.register(gc.freeze)  # likewise at the exit
