"""Throughput against speed per user, for one plan or several."""

from collections.abc import Sequence
from typing import Any

from moeplan.documents.plan import PlanDocument
from moeplan.documents.wording import figure_text, pool_text, speed_text
from moeplan.report.colours import BLUE, GREY, INK, colours, translucent
from moeplan.report.figures import PLAN_MARKER, Figure, Trace, area, axis, figure, label, trace
from studies.pools import FrontPoint, PoolSummary


def front_figure(plan: PlanDocument) -> Figure:
    traces = [
        _band(plan, BLUE, 1) | {"name": "80% interval"},
        _line(plan, BLUE, 1) | {"name": "Best fleet at each speed"},
        _star(plan, INK, 1) | {"name": "Chosen plan"},
    ]
    return _figure(traces, [plan], "Output of the fleet (tok/s)")


def fronts_figure(plans: Sequence[PlanDocument], names: Sequence[str]) -> Figure:
    """Throughput is divided by each plan's GPU budget, so that fleets of different sizes can be compared."""
    traces = []
    for index, (plan, name, colour) in enumerate(zip(plans, names, colours(len(plans)), strict=True)):
        group = {"legendgroup": str(index), "name": label(name)}
        gpus = plan.gpus.budget
        traces += [
            _band(plan, colour, gpus) | group | {"showlegend": False},
            _line(plan, colour, gpus, name) | group,
            _star(plan, colour, gpus, name) | group | {"showlegend": False},
        ]
    return _figure(traces, plans, "Output per GPU of the budget (tok/s)")


def settings(pool: PoolSummary) -> str:
    """The settings of a pool that `pool_text` leaves out."""
    shown = [
        (pool.batch_per_gpu, f"batch {pool.batch_per_gpu or 0:g} per GPU"),
        (not pool.role.decodes, f"{pool.tokens_per_gpu or 0:,g} tokens per GPU"),
        (pool.microbatches > 1, f"{pool.microbatches} microbatches" if pool.expert_gpus else "two-batch overlap"),
        (pool.redundant_experts, f"{pool.redundant_experts} redundant experts"),
        (pool.comm_sms, f"{pool.comm_sms} communication SMs"),
        (pool.draft_tokens, f"MTP {pool.draft_tokens}"),
    ]
    return ", ".join(text for applies, text in shown if applies)


def _figure(traces: list[Trace], plans: Sequence[PlanDocument], y_title: str) -> Figure:
    slos = sorted({1 / plan.problem.tpot_s for plan in plans} - {0})
    full_height = {"yref": "paper", "y0": 0, "y1": 1}
    too_slow = {
        "type": "rect",
        "x0": 0,
        "x1": min(slos, default=0),
        "fillcolor": translucent(GREY, 0.1),
        "line": {"width": 0},
    }
    lines = [{"type": "line", "x0": slo, "x1": slo, "line": {"color": INK, "width": 1, "dash": "dash"}} for slo in slos]
    slo_label: dict[str, Any] = {"yref": "paper", "y": 1, "xanchor": "left", "xshift": 4, "showarrow": False}
    return figure(
        traces,
        axis("Speed per user (tok/s)", rangemode="tozero"),
        axis(y_title, rangemode="tozero", tickformat=",~r"),
        height=430,
        shapes=[shape | full_height for shape in (too_slow, *lines)],
        annotations=[slo_label | {"x": slo, "text": f"SLO: {slo:.4g} tok/s"} for slo in slos],
    )


def _band(plan: PlanDocument, colour: str, gpus: int) -> Trace:
    out, back = plan.points, plan.points[::-1]
    edges = [p.tok_s_high / gpus for p in out] + [p.tok_s_low / gpus for p in back]
    return area([p.tok_s_per_user for p in (*out, *back)], edges, translucent(colour, 0.14))


def _line(plan: PlanDocument, colour: str, gpus: int, *heading: str) -> Trace:
    look = {"mode": "lines+markers", "line": {"color": colour, "width": 2}, "marker": {"size": 7}, "cliponaxis": False}
    return _points(plan.points, gpus, heading) | look


def _star(plan: PlanDocument, colour: str, gpus: int, *heading: str) -> Trace:
    return _points([plan], gpus, heading) | {"mode": "markers", "marker": PLAN_MARKER | {"color": colour}}


def _points(points: Sequence[FrontPoint | PlanDocument], gpus: int, heading: Sequence[str]) -> Trace:
    texts = [
        label(
            *heading,
            *([f"Point {number}"] if isinstance(p, FrontPoint) else []),
            f"{p.tok_s:,.0f} tok/s ({p.tok_s_low:,.0f} to {p.tok_s_high:,.0f})",
            f"{speed_text(p.tok_s_per_user)} tok/s per user, {figure_text(p.tok_s_per_gpu)} per GPU",
            *(f"{pool.phase} {pool.instances:,} x {pool_text(pool)}: {settings(pool)}" for pool in p.pools),
        )
        for number, p in enumerate(points)
    ]
    return trace([p.tok_s_per_user for p in points], [p.tok_s / gpus for p in points], texts)
