"""`moeplan schedule`."""

from pathlib import Path
from typing import Any

import click

from moeplan.cli.common import json_option, out_option, progress_bar, verbose_option
from moeplan.cli.help import Command
from moeplan.cli.options import PROBLEM_TOPICS, number, price_option, problem_options, storage_options
from moeplan.documents.schedule_options import CHANGE_COST, REFUSED, START_MINUTES, refusal

REWORDED = {
    "headroom": "Spare capacity over every window's rate, such as 0.2.  [default: as much as the SLOs need]",
    "trace": "Recorded requests, for the cache hits, the bursts and the spread of the lengths.",
    "input_len": "The mean length of a prompt, if the table has none.  [default: 4383]",
    "output_len": "The mean length of an answer, if the table has none.  [default: 1210]",
    "prefill_gpu": "Another kind of GPU for prefill. --gpu is then for decode.",
}


@click.command(
    "schedule",
    cls=Command,
    first=("slo", "peak", "model", "gpu", "price"),
    topics={"Starting and stopping instances": ("start_minutes", "change_cost"), **PROBLEM_TOPICS},
    hidden=REFUSED,  # they are still parsed, so that their error can say what to do instead
    reworded=REWORDED,
)
@click.argument("day", metavar="DAY.csv", type=click.Path(path_type=Path))
@number("--peak", "RATE", "Scale the table so that its busiest window has this many requests per second.")
@number(
    "--start-minutes", "MINUTES", f"How long an instance is paid for before it serves.  [default: {START_MINUTES:g}]"
)
@number(
    "--change-cost",
    "GPU_HOURS",
    f"Start or stop an instance only if that saves so many GPU-hours.  [default: {CHANGE_COST}]",
)
@price_option
@problem_options
@storage_options
@out_option
@json_option
@verbose_option
def command(day: Path, config: str | None, out: Path, as_json: bool, verbose: bool, **flags: Any) -> None:
    """Scale a fleet through a day, with the fewest GPU-hours.

    DAY.csv has a row for each window of time, with start_s and requests, and may have mean_input_tokens and
    mean_output_tokens. Writes schedule.json, schedule.csv, schedule.html and the plan of the peak fleet.

    \b
    Examples:
      moeplan schedule day.csv --peak 500 --slo 20tps --ttft 5s --price 2
      moeplan schedule week.csv --slo 25ms --input-len 2000 --output-len 400 --start-minutes 5 --headroom 0.2
    """
    from costmodel.errors import InputError
    from moeplan.api.schedule import schedule
    from moeplan.cli.schedule_summary import summary

    refused = [name for name in REFUSED if flags[name] is not None]
    if refused:
        raise InputError(refusal(refused[0]))
    with progress_bar("replays") as progress:
        result = schedule(day, config=config, progress=progress, **flags)
    result.save(out)
    click.echo(result.to_json().rstrip() if as_json else summary(result, out, verbose))
