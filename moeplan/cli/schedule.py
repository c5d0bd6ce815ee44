"""`moeplan schedule`."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from moeplan.cli.common import json_option, out_option, progress_bar, table
from moeplan.cli.options import problem_options
from moeplan.documents.schedule_options import CHANGE_COST, REFUSED, START_MINUTES, refusal

if TYPE_CHECKING:
    from moeplan.api.schedule import Schedule

SHOWN_PERIODS = 8
REWORDED = {
    "headroom": "Capacity to spare over every window's rate, such as 0.2.  [default: what serving it takes]",
    "trace": "Recorded requests, for the cache hits, the bursts and the spread of the lengths.",
    "input_len": "Mean prompt tokens, if the table has none.  [default: 4383]",
    "output_len": "Mean output tokens, if the table has none.  [default: 1210]",
}


def without_the_refused(command: click.Command) -> click.Command:
    """They stay as hidden options, so that their error can say what to do instead."""
    for option in (option for option in command.params if isinstance(option, click.Option)):
        option.hidden = option.name in REFUSED
        option.help = REWORDED.get(str(option.name), option.help)
    return command


@without_the_refused
@click.command("schedule")
@click.argument("day", metavar="DAY.csv", type=click.Path(path_type=Path))
@click.option("--peak", type=float, help="Scale the curve to this many requests per second at its highest.")
@click.option(
    "--start-minutes",
    type=float,
    help=f"An instance is paid for this long before it serves.  [default: {START_MINUTES:g}]",
)
@click.option(
    "--change-cost",
    type=float,
    help=f"GPU-hours that starting or stopping an instance must save.  [default: {CHANGE_COST}]",
)
@click.option("--price", type=float, help="Price of one GPU for an hour; shows the cost.")
@problem_options
@click.option("--storage")
@click.option("--study")
@out_option
@json_option
def command(day: Path, config: str | None, out: Path, as_json: bool, **flags: Any) -> None:
    """Follow a day's traffic with the fewest GPU-hours.

    DAY.csv has a row for each window, with start_s and requests, and may have mean_input_tokens and
    mean_output_tokens. Writes schedule.json, schedule.csv, schedule.html and the plan of the peak fleet.

    \b
    Examples:
      moeplan schedule day.csv --peak 500 --slo 20tps --ttft 5s --price 2
      moeplan schedule week.csv --slo 25ms --input-len 2000 --output-len 400 --start-minutes 5 --headroom 0.2
    """
    from costmodel.errors import InputError
    from moeplan.api.schedule import schedule

    if refused := [name for name in REFUSED if flags[name] is not None]:
        raise InputError(refusal(refused[0]))
    with progress_bar("replays") as progress:
        result = schedule(day, config=config, progress=progress, **flags)
    result.save(out)
    wrote = f"Wrote schedule.json, schedule.csv, schedule.html and the peak fleet's plan to {out}"
    click.echo(result.to_json().rstrip() if as_json else f"{_summary(result)}\n\n{wrote}")


def _summary(s: Schedule) -> str:
    from moeplan.cli.summary import WIDTH
    from moeplan.documents.wording import headline

    figures = [
        headline(s.plan),
        f"{s.hours:,.4g} h in {len(s.window_rows):,} windows, peaking at {s.peak_requests_per_s:,.6g} requests/s",
        f"{s.gpu_hours:,.0f} GPU-hours, {s.saving:.0%} fewer than the static fleet's {s.static_gpu_hours:,.0f}"
        + (f"; cost {s.cost:,.0f} against {s.static_cost:,.0f}" if s.cost else ""),
        f"Headroom: the tightest window has {s.least_headroom:,.0%} more capacity than demand",
    ]
    pools = [
        [
            p.phase,
            p.layout,
            p.gpus,
            p.min_replicas,
            p.max_replicas,
            f"{p.max_load:.0%}",
            p.starts,
            f"{p.gpu_hours:,.0f}",
        ]
        for p in s.pool_rows
    ]
    header = ["Pool", "Layout", "GPUs each", "Min replicas", "Max replicas", "Max load", "Starts", "GPU-hours"]
    lines = [*s.assumptions, *(f"Less certain: {reason}." for reason in s.extrapolations)]
    notes = (
        textwrap.fill(line, WIDTH, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
        for line in lines
    )
    parts = "\n".join(figures), table([header, *pools], left=2), _periods(s), "\n".join(["Assumptions", *notes])
    return "\n\n".join(parts)


def _periods(s: Schedule) -> str:
    """The range of each figure in a few stretches of the day."""
    from moeplan.documents.schedule import clock

    def span(values: list[float]) -> str:
        return " to ".join(dict.fromkeys(f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in (min(values), max(values))))

    rows, size = [], -(-len(s.window_rows) // SHOWN_PERIODS)
    for own in (s.window_rows[start : start + size] for start in range(0, len(s.window_rows), size)):
        figures = ([w.requests_per_s, *(pool.instances for pool in w.pools), w.gpus] for w in own)
        rows.append([clock(own[0].start_s), *(span(list(column)) for column in zip(*figures, strict=True))])
    return table([["From", "Requests/s", *(pool.phase.capitalize() for pool in s.pool_rows), "GPUs"], *rows])
