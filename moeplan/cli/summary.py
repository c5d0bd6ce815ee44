"""A plan on one screen."""

import textwrap
from pathlib import Path

import click

from moeplan.api.plan import Plan
from moeplan.cli.common import table
from moeplan.documents.wording import (
    advice_rows,
    figure_text,
    fleet_text,
    goodput_text,
    headline,
    layout_labels,
    remarks,
    shortlist_rows,
    slow_end_warning,
    speed_text,
)
from studies.pools import FrontPoint, PlannedPool

WIDTH = 110
SHOWN_POINTS = 5


def show(plan: Plan, out: Path, as_json: bool) -> None:
    """Of a plan that was just saved."""
    wrote = f"Wrote the plan, placements and report.html to {out}"
    click.echo(plan.to_json().rstrip() if as_json else f"{summary(plan)}\n\n{wrote}")


def summary(plan: Plan) -> str:
    figures = (
        f"{plan.tok_s:,.0f} tok/s (80% interval {plan.tok_s_low:,.0f} to {plan.tok_s_high:,.0f}), "
        f"{figure_text(plan.tok_s_per_gpu)} per GPU, {figure_text(plan.requests_per_s)} requests/s"
        f"{f' of up to {plan.max_context:,} tokens' if plan.max_context else ''}\n"
        f"{speed_text(plan.tok_s_per_user)} tok/s per user, TPOT {plan.tpot_ms:.1f} ms, TTFT {plan.ttft_ms:,.0f} ms"
    )
    if goodput := goodput_text(plan):
        figures = f"{wrapped(goodput)}\n{figures}"
    else:
        figures += f"; optimality gap {plan.optimality_gap:.1%} to the peak"
    assumed = "\n".join(wrapped(note, "  ") for note in plan.assumptions)
    parts = [f"{headline(plan)}\n{figures}", _pools(plan), "\n".join(map(wrapped, remarks(plan)))]
    parts += [table(shortlist_rows(plan), left=2), _front(plan)]
    if plan.advice:
        parts.append(_advice(plan))
    if warning := slow_end_warning(plan):
        parts.insert(0, wrapped(warning))
    return "\n\n".join([*parts, f"Assumptions\n{assumed}"])


def _advice(plan: Plan) -> str:
    """Each note follows its row."""
    rows = advice_rows(plan)
    heading, *lines = table([[options, *figures] for options, _, *figures in rows]).splitlines()
    return "\n".join(
        [heading, *(f"{line}\n{wrapped(own.note, '  ')}" for line, own in zip(lines, plan.advice, strict=True))]
    )


def wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, WIDTH, initial_indent=indent, subsequent_indent=indent + "  ")


def _pools(plan: Plan) -> str:
    def batch(pool: PlannedPool) -> str:
        return f"{pool.batch_per_gpu:g} req" if pool.batch_per_gpu else f"{pool.tokens_per_gpu:g} tok"

    labels = layout_labels(plan.pools)
    layout = [["Pool", "Instances", "EP", "DP x TP", *labels.values(), "Batch/GPU", "Nodes"]]
    result = [["Pool", "tok/s/GPU", "Used", "Imbalance", "Memory GiB", "Most time in", "Batch limited by"]]
    for p in plan.pools:
        layout.append(
            [
                *(p.phase, f"{p.instances:,} x {p.gpus}", str(p.ep), f"{p.dp} x {p.attention_tp}"),
                *(str(getattr(p, name) or "-") for name in labels),
                *(batch(p), _ranges(sorted({node for nodes in p.nodes for node in nodes}))),
            ]
        )
        result.append(
            [
                *(p.phase, f"{p.tok_s_per_gpu:,.0f}", f"{p.utilization:.0%}", f"{p.imbalance:.2f}"),
                *(f"{p.memory_gib:.1f} / {p.memory_limit_gib:.1f}", p.bottleneck.replace("_", " "), p.batch_limited_by),
            ]
        )
    return f"{table(layout)}\n\n{table(result)}"


def _ranges(nodes: list[int]) -> str:
    """Such as 0-3,8-11, cut short where there are many."""
    present = set(nodes)
    starts, ends = [n for n in nodes if n - 1 not in present], [n for n in nodes if n + 1 not in present]
    runs = [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]
    return ",".join(runs[:2]) + ",..." * (len(runs) > 2)


def _front(plan: Plan) -> str:
    def is_plan(point: FrontPoint) -> bool:
        return (point.tok_s, point.tok_s_per_user) == (plan.tok_s, plan.tok_s_per_user)

    picks = {round(i * (len(plan.points) - 1) / (SHOWN_POINTS - 1)) for i in range(SHOWN_POINTS)}
    rows = [
        [
            str(i),
            fleet_text(p.pools) + "  <- plan" * is_plan(p),
            speed_text(p.tok_s_per_user),
            f"{p.tok_s:,.0f}",
            figure_text(p.tok_s_per_gpu),
        ]
        for i, p in enumerate(plan.points)
        if i in picks or is_plan(p)
    ]
    title = f"Front ({len(rows)} of {len(plan.points)} points; see `moeplan pick`)"
    return table([["Point", title, "tok/s/user", "tok/s", "tok/s/GPU"], *rows], left=2)
