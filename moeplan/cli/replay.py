"""`moeplan replay`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from moeplan.cli.common import json_option, listed, out_option, paragraphs, seed_option, table, wrapped
from moeplan.cli.help import Command
from moeplan.cli.options import TRACE_FORMAT, count, text, trace_options

if TYPE_CHECKING:
    from moeplan.api.plan import Plan
    from moeplan.api.replay import Replay


@click.command(
    "replay",
    cls=Command,
    first=("rate", "trace", "requests", "slo", "ttft"),
    topics={"Reading and scaling a trace": ("scale_trace", *TRACE_FORMAT)},
)
@click.argument("path", metavar="PLAN", type=click.Path(path_type=Path))
@click.option(
    "--trace",
    type=click.Path(path_type=Path),
    help="Recorded requests, as a table or JSON lines.  [default: the plan's own trace, or else its fixed lengths]",
)
@trace_options
@count("--requests", "How many requests to send. A trace is cut or repeated.  [default: the trace's, or 100,000]")
@click.option(
    "--rate",
    type=float,
    metavar="RATE",
    help="Requests per second: Poisson arrivals, or the trace scaled to it.  "
    "[default: the times in --trace, or else the plan's demand or goodput, or else 80% of its capacity]",
)
@click.option(
    "--scale-trace",
    type=click.Choice(["rate", "clock"], case_sensitive=False),
    help="How to change a trace's load: rate adds or drops requests, and clock speeds up time.  "
    "[default: rate, or as the plan had it]",
)
@text("--slo", "SPEED", "Judge by this speed per user or time per token: 20tps, 50ms, none.  [default: the plan's]")
@text("--ttft", "TIME", "Judge by this time to first token: 2s.  [default: the plan's]")
@click.option("--search/--no-search", default=True, help="Find the highest rate that keeps 99% within the SLOs.")
@text("--calibration", "FILE", "A calibration.json from `moeplan tune` or `moeplan calibrate`.  [default: the plan's]")
@seed_option
@out_option
@json_option
def command(path: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Simulate traffic on a plan, for percentiles of TTFT and TPOT.

    PLAN is a plan.json or its folder. The simulation includes the queues. Writes replay.json.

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
    result._inputs = (path, options["trace"]) if options["trace"] else (path,)
    result.save(out)
    click.echo(result.to_json().rstrip() if as_json else f"{_summary(plan, result)}\n\nWrote replay.json to {out}")


def _summary(plan: Plan, result: Replay) -> str:
    return paragraphs(
        _figures(plan, result), _percentiles(result), _rates(result), listed("Assumptions", result.assumptions)
    )


def _figures(plan: Plan, result: Replay) -> str:
    from moeplan.documents.wording import fleet_text

    lines = [
        f"Simulated {fleet_text(plan.pools)}",
        f"{result.completed:,} of {result.requests:,} requests completed in {result.duration_s:,.0f} s, "
        f"{result.slo_attainment:.2%} within the SLOs",
        f"{result.tok_s:,.0f} tok/s in the steady state and {result.whole_run_tok_s:,.0f} over the whole run; "
        f"the plan's capacity is {plan.tok_s:,.0f}",
    ]
    if result.cache_hit or plan.workload.cache_hit:
        lines.append(
            f"{result.cache_hit:.1%} of the prompt tokens were cached; the plan counts on {plan.workload.cache_hit:.1%}"
        )
    return "\n".join(lines)


def _percentiles(result: Replay) -> str:
    times = {
        "TTFT": (*dict(result.ttft_ms).values(), result.slo_ttft_ms),
        "TPOT": (*dict(result.tpot_ms).values(), result.slo_tpot_ms),
    }
    rows = [[name, *(None if ms is None else f"{ms:,.1f}" for ms in row)] for name, row in times.items()]
    return table([["ms", "p50", "p90", "p99", "Mean", "SLO"], *rows])


def _rates(result: Replay) -> str:
    from moeplan.api.replay import ATTAIN

    lines = [f"The fleet saturates at {result.saturated_rate:,.2f} requests/s."]
    if result.max_rate:
        lines.append(f"The highest rate with {ATTAIN:.0%} within the SLOs is {result.max_rate:,.2f} requests/s.")
    elif result.max_rate is not None:
        lines.append(f"Even a light load keeps less than {ATTAIN:.0%} within the SLOs.")
        lines.append("At a low --rate, the p99 column shows the limits that the longest requests need.")
    if result.stable is False and result.slo_ttft_ms is None:
        lines.append("The queue grows at this rate, so a first token later than twice the TTFT at full load is a miss.")
    return "\n".join(map(wrapped, lines))
