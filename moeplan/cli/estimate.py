"""`moeplan estimate`."""

from pathlib import Path
from typing import Any

import click

from costmodel.errors import InputError
from moeplan.cli.common import WIDTH, echo_json, json_option, table, warn, wrapped
from moeplan.cli.help import Command
from moeplan.cli.options import (
    INSTANCE_TOPICS,
    calibration_option,
    instance_options,
    layout_option,
    length_options,
    number,
)

FILE = click.Path(path_type=Path)


@click.command(
    "estimate",
    cls=Command,
    first=("model", "gpu", "gpus", "phase", "batch_per_gpu"),
    topics={"Many instances at once": ("points", "fleets", "plan"), **INSTANCE_TOPICS},
)
@instance_options
@layout_option("batch_per_gpu")
@length_options
@number("--context", "TOKENS", "In decode, the mean tokens in a request's KV cache. In prefill, the cached prefix.")
@click.option("--points", type=FILE, help="A CSV file with an instance in each row. The options fill its blank cells.")
@click.option("--fleets", type=FILE, help="A CSV file with a whole fleet and its concurrency in each row.")
@click.option("--plan", type=FILE, help="A plan, to predict its pools, or that of --phase. You may change the batch.")
@calibration_option
@json_option
def command(
    points: Path | None, fleets: Path | None, plan: Path | None, calibration: str | None, as_json: bool, **options: Any
) -> None:
    """Predict the speed and memory of a layout that you give.

    It shows the time of each operator and what fills the memory. What is not given takes the engine's usual value.

    \b
    Examples:
      moeplan estimate --phase decode --gpus 72 --ep 72 --batch-per-gpu 256 --context 2000
      moeplan estimate --points rows.csv --json
      moeplan estimate --fleets fleets.csv
      moeplan estimate --plan moeplan-out --phase decode --batch-per-gpu 64
    """
    from moeplan.api.estimate import detailed, detailed_pools
    from moeplan.api.plan import load_plan
    from moeplan.api.rows import checked_layout

    given = checked_layout(options)
    if sum(map(bool, (points, fleets, plan))) > 1:
        raise InputError("--points, --fleets and --plan give different instances. Run estimate once for each.")
    path = points or fleets
    if path:
        _many(path, bool(fleets), given, calibration, as_json)
        return
    if plan:
        rows = detailed_pools(load_plan(plan), given, calibration)
        document: dict[str, Any] = {"rows": rows}
        text = "\n\n".join(f"Pool {row['id']}\n{_description(row)}" for row in rows)
    else:
        document = detailed(given, calibration)
        text = _description(document)
    if as_json:
        echo_json({"format_version": 1} | document)
    else:
        click.echo(text)


def _many(path: Path, of_fleets: bool, given: dict[str, Any], calibration: str | None, as_json: bool) -> None:
    from moeplan.api.estimate import scored_fleets, scored_rows
    from moeplan.api.rows import rows_with_a_cache
    from moeplan.documents.versions import json_by_rows
    from moeplan.files.points import FLEETS, POINTS

    scored, columns = (scored_fleets, FLEETS) if of_fleets else (scored_rows, POINTS)
    rows = scored(rows_with_a_cache(path, given, columns), calibration)
    failed = [row for row in rows if "error" in row]
    if failed:
        first = failed[0]
        message = f"{len(failed):,} of {len(rows):,} rows could not be scored. Row {first['id']}: {first['error']}"
        if len(failed) == len(rows):
            raise InputError(message)
        warn(message)
    if as_json:
        click.echo(json_by_rows({"format_version": 1, "rows": rows}), nl=False)
        return
    header = ["id", "tok/s" if of_fleets else "tok/s/GPU", "80% interval", "TPOT ms"]
    if of_fleets:
        header.append("TTFT ms")
    lines = table([header, *(_cells(row)[: len(header)] for row in rows)]).splitlines()
    remarks = ["", *(row.get("error") or row["reason"] or "" for row in rows)]
    click.echo("\n".join(f"{line}  {remark}".rstrip() for line, remark in zip(lines, remarks, strict=True)))


def _cells(row: dict[str, Any]) -> list[str | None]:
    if "error" in row:
        return [row["id"], None, None, None, None]
    tpot = f"{row['tpot_ms']:.1f}" if row["tpot_ms"] else None
    ttft = f"{row['ttft_ms']:,.0f}" if row["ttft_ms"] else None
    return [row["id"], f"{row.get('output_tok_s') or row['tok_s_per_gpu']:,.0f}", _interval(row), tpot, ttft]


def _interval(row: dict[str, Any]) -> str:
    return f"{row['low']:,.0f} to {row['high']:,.0f}"


def _description(result: dict[str, Any]) -> str:
    times = [f"{name} {result[key]:,.1f} ms" for name, key in (("TPOT", "tpot_ms"), ("TTFT", "ttft_ms")) if result[key]]
    causes = ", ".join(
        f"{cause.replace('_', ' ')} {ms / result['step_ms']:.0%}" for cause, ms in result["causes_ms"].items()
    )
    operators = [
        [o["name"], o["bound"].replace("_", " "), f"{o['call_us']:,.1f}", f"{o['step_ms']:,.2f}"]
        for o in result["operators"]
    ]
    memory = [[part.replace("_", " "), f"{gib:.1f}"] for part, gib in result["memory_parts_gib"].items()]
    settings = ", ".join(
        f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in result["instance"].items()
    )
    speed = f"{result['tok_s_per_gpu']:,.0f} tok/s per GPU (80% interval {_interval(result)})"
    lines = [
        click.wrap_text(settings, WIDTH),
        f"\nPredicted: {speed}, {', '.join(times)}",
        f"A step takes {result['step_ms']:,.1f} ms: {causes}.",
        f"The busiest GPU's experts get {result['imbalance']:.2f} times the mean load.\n",
        table([["Operator", "Limited by", "us per call", "ms per step"], *operators], left=2),
        "",
        table([["Memory per GPU", "GiB"], *memory, ["total", f"{result['memory_gib']:.1f}"]]),
    ]
    if result["expert_gpu_gib"]:
        lines.append(f"An expert GPU uses {result['expert_gpu_gib']:.1f} GiB.")
    lines.append("\nIt fits." if result["fits"] else f"\nIt would not run as given: {result['reason']}.")
    if result["extrapolation"]:
        lines.append(wrapped(f"The interval is wider: {result['extrapolation']}."))
    return "\n".join([*lines, *map(wrapped, result["assumptions"])])
