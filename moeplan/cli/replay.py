"""`moeplan replay`."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from moeplan.cli.common import json_option, out_option, seed_option, table
from moeplan.cli.options import trace_options

if TYPE_CHECKING:
    from moeplan.api.plan import Plan
    from moeplan.api.replay import Replay


@click.command("replay")
@click.argument("path", metavar="PLAN", type=click.Path(path_type=Path))
@click.option(
    "--trace",
    type=click.Path(path_type=Path),
    help="Recorded requests, as a table or JSON lines.  [default: the plan's own trace, or else its fixed lengths]",
)
@trace_options
@click.option("--requests", type=int, help="How many; a trace is cut or repeated.  [default: the trace's, or 100,000]")
@click.option(
    "--rate",
    type=float,
    help="Requests per second: Poisson arrivals, or the trace scaled to it.  "
    "[default: the times in --trace, or else the plan's demand or goodput, or else 80% of its capacity]",
)
@click.option(
    "--scale-trace",
    type=click.Choice(["rate", "clock"], case_sensitive=False),
    help="rate keeps the trace's clock and scales its arrivals; clock compresses time.  "
    "[default: rate, or as the plan had it]",
)
@click.option("--slo", help="Judge by this speed per user or time per token: 20tps, 50ms, none.  [default: the plan's]")
@click.option("--ttft", help="Judge by this time to first token: 2s.  [default: the plan's]")
@click.option("--search/--no-search", default=True, help="Find the highest rate that keeps 99% within the SLOs.")
@click.option("--calibration", metavar="FILE", help="A profile from `moeplan calibrate`.  [default: the plan's]")
@seed_option
@out_option
@json_option
def command(path: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Simulate traffic against a plan, with queues, for percentiles of TTFT and TPOT.

    PLAN is a plan.json or its folder. Writes replay.json.

    \b
    Examples:
      moeplan replay moeplan-out/plan.json
      moeplan replay moeplan-out --rate 120 --requests 50000 --ttft 3s
      moeplan replay moeplan-out --trace conversation.jsonl --no-search
    """
    from moeplan.api.plan import load_plan
    from moeplan.api.replay import replay

    plan = load_plan(path)
    result = replay(plan, **options)
    result._inputs = tuple(filter(None, [path, options["trace"]]))
    result.save(out)
    click.echo(result.to_json().rstrip() if as_json else f"{_summary(plan, result)}\n\nWrote replay.json to {out}")


def _summary(plan: Plan, r: Replay) -> str:
    from moeplan.api.replay import ATTAIN
    from moeplan.cli.summary import WIDTH
    from moeplan.documents.wording import fleet_text

    figures = (
        f"{fleet_text(plan.pools)}\n"
        f"{r.completed:,} of {r.requests:,} requests completed in {r.duration_s:,.0f} s, "
        f"{r.slo_attainment:.2%} within the SLOs\n"
        f"{r.tok_s:,.0f} tok/s steady, {r.whole_run_tok_s:,.0f} over the whole run; "
        f"the plan's capacity is {plan.tok_s:,.0f}"
    )
    if r.cache_hit or plan.workload.cache_hit:
        figures += (
            f"\n{r.cache_hit:.1%} of the prompt tokens were cached; the plan counts on {plan.workload.cache_hit:.1%}"
        )
    times = {"TTFT": (*dict(r.ttft_ms).values(), r.slo_ttft_ms), "TPOT": (*dict(r.tpot_ms).values(), r.slo_tpot_ms)}
    rows = [[name, *(None if ms is None else f"{ms:,.1f}" for ms in row)] for name, row in times.items()]
    rates = f"The fleet saturates at {r.saturated_rate:,.2f} requests/s."
    if r.max_rate:
        rates += f" The highest rate with {ATTAIN:.0%} within the SLOs is {r.max_rate:,.2f} requests/s."
    elif r.max_rate is not None:
        rates += f" Even a light load keeps less than {ATTAIN:.0%} within the SLOs."
        rates += "\nAt a low --rate, the p99 column shows the limits that the longest requests need."
    if r.stable is False and r.slo_ttft_ms is None:
        rates += "\nThe queue grows at this rate, so a first token later than twice the TTFT at full load is a miss."
    notes = (textwrap.fill(note, WIDTH, initial_indent="  ", subsequent_indent="    ") for note in r.assumptions)
    parts = (
        figures,
        table([["ms", "p50", "p90", "p99", "Mean", "SLO"], *rows]),
        rates,
        "\n".join(["Assumptions", *notes]),
    )
    return "\n\n".join(parts)
