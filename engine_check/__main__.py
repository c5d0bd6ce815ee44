"""The command line of the check."""

import shlex
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

import moeplan
from costmodel import catalog
from engine_check import printing
from engine_check.cases import DEFAULTS, SAMPLE, Case, cases
from engine_check.checking import Node, Result, ask
from engine_check.checkpoints import NoCheckpoint, checkpoint
from engine_check.engines import WORK, Engines, NoEngine
from engine_check.exports import Checker, Variant
from engine_check.generated import generated_results
from engine_check.manifests import Started
from moeplan.api.export import FOLDER, TARGETS
from moeplan.cli.options import problem_options
from moeplan.documents.problem_file import merged_options

FOLDER_TYPE = click.Path(exists=True, file_okay=False, path_type=Path, resolve_path=True)
SHARED_OPTIONS = [
    click.option("--target", type=click.Choice(TARGETS), default="shell", help="As for `moeplan export`."),
    click.option("--add", default="", metavar="FLAGS", help="Flags to put last on the engine's command line."),
    click.option("--drop", multiple=True, metavar="FLAG", help="A flag to take out, with its value."),
    click.option("--env", multiple=True, metavar="NAME=VALUE", help="A variable to set."),
    click.option("--pool", help="The pool that --add, --drop and --env change.  [default: all]"),
    click.option("--configs", type=FOLDER_TYPE, help="Published configs, in a folder ORG--NAME for each model."),
    click.option("--jobs", type=click.IntRange(1), default=2, show_default=True, help="Engines that work at once."),
    click.option("--fresh", is_flag=True, help="Ask again what an earlier run has asked."),
    click.option("--verbose", is_flag=True, help="Show the engines' logs and tracebacks."),
]


def shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(SHARED_OPTIONS):
        command = option(command)
    return command


@contextmanager
def checker(options: dict[str, Any]) -> Iterator[Checker]:
    """Takes the shared options out of `options`."""
    take = options.pop
    env = {name: value for name, _, value in (pair.partition("=") for pair in take("env"))}
    variant = Variant(take("pool"), tuple(shlex.split(take("add"))), take("drop"), env)
    try:
        with TemporaryDirectory() as work, Engines(take("jobs"), take("fresh"), take("verbose")) as engines:
            yield Checker(engines, Path(work), take("configs"), take("target"), variant)
    except (moeplan.InputError, NoCheckpoint, NoEngine) as error:
        raise click.UsageError(str(error)) from None


def report(results: Iterable[Result], details: bool = True) -> None:
    """Prints results in order, as their answers come, and exits with 1 if any failed."""
    waiting = deque[Result]()
    shown = []

    def show_next() -> None:
        shown.append(waiting.popleft())
        click.echo("\n".join(printing.rows(shown[-1], details)))

    for result in results:
        waiting.append(result)
        while waiting and waiting[0].done:
            show_next()
    while waiting:
        show_next()
    click.echo(f"\n{printing.counts(shown)}")
    sys.exit(any(result.verdict == "failed" for result in shown))


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
def main() -> None:
    """Put exported plans through SGLang's and vLLM's own code, without a GPU."""


@main.command()
@click.argument("names", nargs=-1)
@click.option("--model", multiple=True)
@click.option("--gpu", multiple=True)
@click.option("--engine", multiple=True)
@click.option("--mode", multiple=True)
@click.option("--engine-version", metavar="VERSION", help="Plan and export for this release; give --engine too.")
@click.option("--loads/--no-loads", default=None, help="Only the cases with, or without, recorded loads.")
@click.option("--sample", is_flag=True, help="Only the few cases that CI runs.")
@click.option("--details", is_flag=True, help="Show each pool's command, the engine's choices, weights and caches.")
@shared_options
def matrix(names: tuple[str, ...], loads: bool | None, sample: bool, details: bool, **options: Any) -> None:
    """Check every preset model on each GPU and engine, in both modes, and some special problems.

    With NAMES, only the cases whose name contains one of them.
    """
    filters = {key: options.pop(key) for key in ("model", "gpu", "engine", "mode")}
    wanted = {key: values for key, values in filters.items() if values}
    version = {"engine_version": options.pop("engine_version")}
    chosen = [
        replace(case, options=case.options | version)
        for case in cases()
        if all(case.options[key] in values for key, values in wanted.items())
        and (not names or any(name in case.name for name in names))
        and loads in (None, case.recorded)
        and (not sample or case.name in SAMPLE)
    ]
    if not chosen:
        raise click.UsageError("no case matches.")
    with checker(options) as check:
        report(map(check.case, chosen), details)


@main.command()
@click.option("--plans", type=click.IntRange(1), default=100, show_default=True, help="Refused problems do not count.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--first", type=click.IntRange(0), default=0, show_default=True, help="The first problem's number.")
@click.option("--details", is_flag=True, help="Show each pool's command, weights and caches.")
@shared_options
def generated(plans: int, seed: int, first: int, details: bool, **options: Any) -> None:
    """Check the plans for random problems, which take the preset models and the engines in turn."""
    with checker(options) as check:
        report(generated_results(check, plans, seed, first), details)


@main.command()
@problem_options
@shared_options
def problem(config: str | None, **options: Any) -> None:
    """Plan, export and check one problem, given as to `moeplan optimize`."""
    with checker(options) as check:
        if not config:
            options |= {name: options[name] or DEFAULTS[name] for name in ("slo", "search")}
        report([check.case(Case("problem", merged_options(config, options)))])


@main.command()
@click.argument("out", type=FOLDER_TYPE)
@shared_options
def folder(out: Path, **options: Any) -> None:
    """Check OUT/plan.json with the files in OUT/launch as they are, or with a new export if there are none."""
    with checker(options) as check:
        launch = out / FOLDER
        report([check.plan(out.name, moeplan.load_plan(out), launch if launch.is_dir() else None)])


@main.command()
@click.option("--model", default="deepseek-v3", show_default=True)
@click.option("--gpu", default="h200", show_default=True)
@click.option("--expert-dtype")
@click.argument("argv", nargs=-1, required=True)
@shared_options
def command(model: str, gpu: str, expert_dtype: str | None, argv: tuple[str, ...], **options: Any) -> None:
    """Check one command line, with the preset's checkpoint in place of the one that it names.

    \b
    Example:
      python -m engine_check command --gpu b200 -- sglang serve --model-path MODEL --tp-size 8
    """
    with checker(options) as check:
        spec = catalog.model(model)
        stand_in = checkpoint(spec, expert_dtype or spec.precision.experts, WORK / "checkpoints", check.configs)
        words = [str(Path(word).resolve()) if word.endswith(".json") else word for word in argv]
        started = check.variant.of(Started("server", 0, words, {}))
        report([Result(model, [Node(started, None, ask(check.engines, started, catalog.gpu(gpu), stand_in))])])


main(prog_name="python -m engine_check")
