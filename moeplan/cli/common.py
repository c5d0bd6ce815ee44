"""Options and printing that every command shares."""

import io
import json
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from optimizer.progress import Progress

DEFAULT_OUT = "moeplan-out"
WIDTH = 110
LABEL_WIDTH = 11

verbose_option = click.option("--verbose", "-v", is_flag=True, help="Print every table and assumption.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
out_option = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=DEFAULT_OUT,
    metavar="FOLDER",
    show_default=True,
    help="The folder to write to.",
)
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**31 - 1), default=0, metavar="N", help="The same seed gives the same answer."
)


def echo_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


def tell(message: str) -> None:
    """Print on standard error. If that is full or closed, the work goes on and the exit code still says how it went."""
    try:
        click.echo(message, err=True)
    except OSError:
        sys.stderr = io.StringIO()


def warn(message: str) -> None:
    tell(f"Warning: {message}")


def table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Aligned columns; the first `left` of them are flush left, the rest flush right. None prints as a dash."""
    cells = [["-" if cell is None else " ".join(str(cell).splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = (cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def wrapped(text: str, indent: str = "") -> str:
    """Text that fits the screen, with its later lines indented further."""
    return textwrap.fill(text, WIDTH, initial_indent=indent, subsequent_indent=indent + "  ", break_on_hyphens=False)


def listed(title: str, notes: Iterable[str]) -> str:
    return "\n".join([title, *(wrapped(note, "  ") for note in dict.fromkeys(notes))])


def labelled(topics: Mapping[str, Sequence[str | None]], wrap: bool = True) -> str:
    """Each topic's texts, with its name in the margin. A topic without any text is left out."""
    lines = []
    for label, texts in topics.items():
        for number, text in enumerate(text for text in texts if text):
            margin = (label if number == 0 else "").ljust(LABEL_WIDTH)
            lines.append(margin + (wrapped(text, " " * LABEL_WIDTH).lstrip() if wrap else text))
    return "\n".join(lines)


def paragraphs(*texts: str) -> str:
    """The texts that are not empty, with a blank line between them."""
    return "\n\n".join(text for text in texts if text)


@contextmanager
def progress_bar(label: str, delay_s: float = 1) -> Iterator[Progress]:
    """A callback that draws a bar on standard error, on a terminal only and once the work has taken `delay_s`."""
    from tqdm import tqdm

    with tqdm(desc=label, disable=None, leave=False, delay=delay_s) as bar:

        def update(done: int, total: int, /) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield update
