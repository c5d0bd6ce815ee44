"""The charts of one instance: a layer in time, its operators, its memory, its balance, and what binds its experts."""

from moeplan.report.figures import (
    BLUE,
    GREEN,
    GREY,
    GRID,
    ORANGE,
    PLAN_MARKER,
    PURPLE,
    Figure,
    Trace,
    axis,
    duration,
    figure,
    hover,
    label,
    translucent,
)
from studies.explain.breakdown import Breakdown
from studies.explain.explanation import Balance
from studies.explain.regimes import REGIMES, RegimeMap
from studies.explain.timeline import Lane, Timeline
from studies.pools import Cause

CAUSES: dict[Cause, str] = {"compute": BLUE, "memory_bandwidth": GREEN, "communication": ORANGE, "overhead": GREY}
LANES: dict[Lane, str] = {
    "compute": "Compute",
    "all-to-all": "Communication<br>(all-to-all)",
    "all-reduce": "Communication<br>(all-reduce)",
}
PARTS = {"kv_cache": "KV cache", "buffers": "all-to-all buffers", "reserve": "engine's reserve"}
BARS = {"type": "bar", "orientation": "h"}


def timeline_figure(timeline: Timeline) -> Figure:
    traces = []
    for microbatch, (letter, colour) in enumerate([("A", "#3d4f73"), ("B", PURPLE)][: timeline.microbatches]):
        spans = [span for span in timeline.spans if span.microbatch == microbatch]
        names = [s.lane if s.lane == "all-reduce" else s.stage.replace("qkv", "QKV") for s in spans]
        traces.append(
            BARS
            | hover([f"{name}: {duration(s.length_us)}" for name, s in zip(names, spans, strict=True)])
            | {
                "name": f"Microbatch {letter}",
                "y": [LANES[s.lane] for s in spans],
                "base": [s.start_us for s in spans],
                "x": [s.length_us for s in spans],
                "text": names,
                "textposition": "inside",
                "insidetextanchor": "middle",
                "textangle": 0,
                "textfont": {"color": "white"},
                "marker": {"color": colour, "line": {"color": "white", "width": 1.5}},
            }
        )
    lanes = [name for lane, name in LANES.items() if any(span.lane == lane for span in timeline.spans)]
    return figure(
        traces,
        axis(range=[0, timeline.layer_us], tickformat=",~r", ticksuffix=" µs"),
        axis(categoryorder="array", categoryarray=lanes[::-1], showgrid=False),
        height=60 + 48 * len(lanes),
        barmode="overlay",
        bargap=0.15,
        showlegend=timeline.microbatches > 1,
        uniformtext={"mode": "hide", "minsize": 11},
    )


def operators_figure(breakdown: Breakdown) -> Figure:
    ordered = sorted(breakdown.operators, key=lambda op: op.step_ms)
    traces = [
        _bars([op.name for op in ops], [op.step_ms for op in ops], colour)
        | hover([label(op.name, f"{op.step_ms:,.2f} ms in all, {duration(op.call_us)} a call") for op in ops])
        | {"name": cause.replace("_", " ")}
        for cause, colour in CAUSES.items()
        if (ops := [op for op in ordered if op.bound == cause])
    ]
    y = axis(categoryorder="array", categoryarray=[label(op.name) for op in ordered], dtick=1, showgrid=False)
    x = axis("ms", range=[0, 1.12 * ordered[-1].step_ms])
    return figure(traces, x, y, _height(breakdown), barmode="overlay")


def memory_figure(breakdown: Breakdown, limit_gib: float) -> Figure:
    """Each part starts where the last one ends, up to the GPU's capacity."""
    parts = {PARTS.get(part, part.replace("_", " ")): gib for part, gib in breakdown.memory_gib.items() if gib}
    parts["free"] = max(limit_gib - sum(parts.values()), 0.0)
    sizes = list(parts.values())
    trace = _bars(list(parts), sizes, [BLUE] * (len(sizes) - 1) + [GRID]) | {
        "base": [sum(sizes[:i]) for i in range(len(sizes))],
        **hover([label(f"{part}: {gib:.2f} GiB") for part, gib in parts.items()]),
    }
    y = axis(autorange="reversed", showgrid=False)
    x = axis("GiB", range=[0, 1.1 * limit_gib])
    return figure([trace], x, y, _height(breakdown), showlegend=False, bargap=0.4)


def balance_figure(balance: Balance) -> Figure:
    traces = [
        hover([f"{name}: {load:.3f} times the mean" for load in loads])
        | {
            "name": f"{name} (busiest {loads[0]:.2f})",
            "x": list(range(1, len(loads) + 1)),
            "y": loads,
            "type": "bar",
            "marker": {"color": colour},
        }
        for name, loads, colour in (("Checkpoint order", balance.before, GREY), ("Placed", balance.after, BLUE))
    ]
    traces[1] |= {"type": "scatter", "mode": "lines+markers", "marker": {"color": BLUE, "size": 4}}
    x = axis("GPUs, busiest first", showgrid=False, **({"dtick": 1} if len(balance.after) <= 16 else {}))
    return figure(traces, x, axis("Load over the mean", rangemode="tozero"), height=340, bargap=0.15)


def regimes_figure(regimes: RegimeMap, ep: int) -> Figure:
    shades = [translucent(colour, 0.6) for colour in (BLUE, GREEN, ORANGE)]
    cells = {
        "type": "heatmap",
        "x": list(map(str, regimes.eps)),
        "y": regimes.tokens,
        "z": list(zip(*regimes.binds, strict=True)),
        "zmin": 0,
        "zmax": 2,
        "colorscale": [[index / 2, shade] for index, shade in enumerate(shades)],
        "showscale": False,
        "xgap": 1,
        "hovertemplate": "EP%{x}, %{y:,.3~r} tokens<extra></extra>",
    }
    key = [
        {
            "name": name,
            "x": [None],
            "y": [None],
            "mode": "markers",
            "marker": {"symbol": "square", "size": 13, "color": c},
        }
        for name, c in zip(REGIMES, shades, strict=True)
    ]
    own = {"showlegend": False, "x": [str(ep)], "y": [regimes.own_tokens], "mode": "markers", "marker": PLAN_MARKER}
    return figure(
        [cells, *key, own | hover([f"EP{ep}, {regimes.own_tokens:,.4g} tokens"]) | {"cliponaxis": False}],
        axis("EP", type="category", showgrid=False, tickangle=0),
        axis("Tokens per GPU and microbatch", type="log", dtick=1, tickformat=",~r", showgrid=False),
        height=340,
    )


def _bars(names: list[str], sizes: list[float], colour: str | list[str]) -> Trace:
    return BARS | {
        "y": [label(name) for name in names],
        "x": sizes,
        "text": [f"{size:,.{0 if size >= 100 else 1 if size >= 1 else 2}f}" for size in sizes],
        "textposition": "outside",
        "constraintext": "none",
        "cliponaxis": False,
        "marker": {"color": colour},
    }


def _height(breakdown: Breakdown) -> int:
    return 90 + 18 * len(breakdown.operators)
