"""Options and printing that every command shares."""

import io
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from optimizer.progress import Progress

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
out_option = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="moeplan-out",
    show_default=True,
    help="Folder for the files.",
)
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**31 - 1), default=0, show_default=True, help="The same seed repeats a run."
)


def echo_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


def tell(message: str) -> None:
    """On standard error. If that is full or closed, the work goes on and the exit code still says how it went."""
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
    return "\n".join(
        "  ".join(
            c.ljust(w) if i < left else c.rjust(w) for i, (c, w) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


@contextmanager
def progress_bar(label: str, delay_s: float = 1) -> Iterator[Progress]:
    """A callback that draws a bar on standard error, on a terminal only and once the work has taken `delay_s`."""
    from tqdm import tqdm

    with tqdm(desc=label, disable=None, leave=False, delay=delay_s) as bar:

        def update(done: int, total: int, /) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield update
