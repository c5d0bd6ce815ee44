"""All that the screen says of a plan under --verbose."""

from moeplan.api.plan import Plan
from moeplan.cli.common import listed, paragraphs, table, wrapped
from moeplan.documents import remarks
from moeplan.documents.wording import (
    advice_rows,
    batch_limit_text,
    batch_size_text,
    figure_text,
    fleet_text,
    headline,
    layout_cell,
    layout_labels,
    shortlist_rows,
    speed_text,
)
from studies.pools import PlannedPool

SHOWN_POINTS = 5


def details(plan: Plan) -> str:
    return paragraphs(
        wrapped(remarks.slow_end_warning(plan) or ""),
        _figures(plan),
        _pools(plan),
        "\n".join(map(wrapped, remarks.remarks(plan))),
        table(shortlist_rows(plan), left=2),
        _front(plan),
        _advice(plan),
        listed("Assumptions", plan.assumptions),
    )


def _figures(plan: Plan) -> str:
    output = (
        f"{plan.tok_s:,.0f} tok/s (80% interval {plan.tok_s_low:,.0f} to {plan.tok_s_high:,.0f}), "
        f"{figure_text(plan.tok_s_per_gpu)} per GPU, {figure_text(plan.requests_per_s)} requests/s"
    )
    if plan.max_context:
        output += f" of up to {plan.max_context:,} tokens"
    speed = f"{speed_text(plan.tok_s_per_user)} tok/s per user, TPOT {plan.tpot_ms:.1f} ms, TTFT {plan.ttft_ms:,.0f} ms"
    if plan.goodput:
        lines = [f"Goodput: {remarks.goodput(plan)}", f"At full load: {output}", speed]
    else:
        lines = [output, f"{speed}; optimality gap {plan.optimality_gap:.1%} to the peak"]
    return "\n".join(map(wrapped, [headline(plan), *lines]))


def _pools(plan: Plan) -> str:
    """A column for each pool."""
    labels = layout_labels(plan.pools)
    columns = [_pool_cells(pool, labels) for pool in plan.pools]
    return table([[heading, *(cells[heading] for cells in columns)] for heading in columns[0]])


def _pool_cells(pool: PlannedPool, labels: dict[str, str]) -> dict[str, str | None]:
    return {
        "Pool": pool.phase,
        "Instances x GPUs": f"{pool.instances:,} x {pool.gpus}",
        "Nodes": _ranges(sorted({node for nodes in pool.nodes for node in nodes})),
        "EP": str(pool.ep),
        "DP attention x TP": f"{pool.dp} x {pool.attention_tp}",
        **{label: layout_cell(pool, field) for field, label in labels.items()},
        "Batch per GPU": batch_size_text(pool),
        "Batch limited by": batch_limit_text(pool),
        "tok/s per GPU": f"{pool.tok_s_per_gpu:,.0f}",
        "Capacity used": f"{pool.utilization:.0%}",
        "Expert imbalance": f"{pool.imbalance:.2f}",
        "Memory GiB": f"{pool.memory_gib:.1f} / {pool.memory_limit_gib:.1f}",
        "Most time in": pool.bottleneck.replace("_", " "),
    }


def _ranges(nodes: list[int]) -> str:
    """Node numbers as ranges, such as 0-3,8-11, cut short where there are many."""
    present = set(nodes)
    starts = [node for node in nodes if node - 1 not in present]
    ends = [node for node in nodes if node + 1 not in present]
    runs = [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]
    return ",".join(runs if len(runs) <= 2 else [*runs[:2], "..."])


def _front(plan: Plan) -> str:
    evenly_spaced = {round(i * (len(plan.points) - 1) / (SHOWN_POINTS - 1)) for i in range(SHOWN_POINTS)}
    rows = []
    for number, point in enumerate(plan.points):
        fleet = fleet_text(point.pools)
        if (point.tok_s, point.tok_s_per_user) == (plan.tok_s, plan.tok_s_per_user):
            fleet += "  <- plan"
        elif number not in evenly_spaced:
            continue
        speeds = [speed_text(point.tok_s_per_user), f"{point.tok_s:,.0f}", figure_text(point.tok_s_per_gpu)]
        rows.append([str(number), fleet, *speeds])
    title = f"Other speeds ({len(rows)} of {len(plan.points)} points; see `moeplan pick`)"
    return table([["Point", title, "tok/s/user", "tok/s", "tok/s/GPU"], *rows], left=2)


def _advice(plan: Plan) -> str:
    """A table of the advice, with each note under its row."""
    if not plan.advice:
        return ""
    heading, *rows = table([[options, *figures] for options, _, *figures in advice_rows(plan)]).splitlines()
    lines = [heading]
    for row, advice in zip(rows, plan.advice, strict=True):
        lines += [row, wrapped(advice.note, "  ")]
    return "\n".join(lines)
