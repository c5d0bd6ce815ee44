"""The charts of one instance: a layer's timeline, operator times, memory, load balance and the experts' bottleneck."""

from moeplan.report.colours import BLUE, GREEN, GREY, GRID, ORANGE, PURPLE, translucent
from moeplan.report.figures import PLAN_MARKER, Figure, Trace, axis, duration, figure, label, trace
from studies.explain.breakdown import Breakdown
from studies.explain.explanation import Balance
from studies.explain.pipeline import Pipeline
from studies.explain.regimes import REGIMES, RegimeMap
from studies.explain.timeline import Timeline
from studies.pools import Cause

CAUSES: dict[Cause, str] = {"compute": BLUE, "memory_bandwidth": GREEN, "communication": ORANGE, "overhead": GREY}
LANES = {"compute": "Compute"} | {lane: f"Communication<br>({lane})" for lane in ("all-to-all", "all-reduce")}
LANES |= {"expert GPUs": "Expert GPUs"}
MICROBATCHES = {"A": "#3d4f73", "B": PURPLE, "C": GREEN, "D": ORANGE}
PARTS = {"kv_cache": "KV cache", "buffers": "all-to-all buffers", "reserve": "engine's reserve"}
BARS = {"type": "bar", "orientation": "h"}
TEXT_INSIDE = {"textposition": "inside", "insidetextanchor": "middle", "textangle": 0, "textfont": {"color": "white"}}
TEXT_OUTSIDE = {"textposition": "outside", "constraintext": "none", "cliponaxis": False}


def timeline_figure(timeline: Timeline) -> Figure:
    traces = []
    for microbatch, (letter, colour) in enumerate(list(MICROBATCHES.items())[: timeline.microbatches]):
        spans = [span for span in timeline.spans if span.microbatch == microbatch]
        names = [s.lane if s.lane == "all-reduce" else s.stage.replace("qkv", "QKV") for s in spans]
        hover = [f"{name}: {duration(s.length_us)}" for name, s in zip(names, spans, strict=True)]
        bars = trace([s.length_us for s in spans], [LANES[s.lane] for s in spans], hover, text=names, **TEXT_INSIDE)
        look = {"name": f"Microbatch {letter}", "marker": {"color": colour, "line": {"color": "white", "width": 1.5}}}
        traces.append(BARS | bars | look | {"base": [s.start_us for s in spans]})
    lanes = [name for lane, name in LANES.items() if any(span.lane == lane for span in timeline.spans)]
    x = axis(range=[0, timeline.layer_us], tickformat=",~r", ticksuffix=" µs")
    y = axis(categoryorder="array", categoryarray=lanes[::-1], showgrid=False)
    layout = {"barmode": "overlay", "bargap": 0.15, "uniformtext": {"mode": "hide", "minsize": 11}}
    return figure(traces, x, y, height=60 + 48 * len(lanes), showlegend=timeline.microbatches > 1, **layout)


def pipeline_figure(pipeline: Pipeline) -> Figure:
    stages = [f"Stage {number} ({layers} layers)" for number, layers in enumerate(pipeline.layers, 1)]
    traces = []
    for chunk, (start_ms, length_ms) in enumerate(zip(pipeline.start_ms, pipeline.length_ms, strict=True)):
        hover = [f"Chunk {chunk + 1}: {duration(ms * 1e3)}" for ms in length_ms]
        marker = {"color": (BLUE, PURPLE)[chunk % 2], "line": {"color": "white", "width": 1}}
        traces.append(BARS | trace(length_ms, stages, hover, base=start_ms, marker=marker))
    x = axis(rangemode="tozero", tickformat=",~r", ticksuffix=" ms")
    y = axis(autorange="reversed", showgrid=False)
    return figure(traces, x, y, height=70 + 30 * len(stages), showlegend=False, barmode="overlay", bargap=0.15)


def operators_figure(breakdown: Breakdown) -> Figure:
    ordered = sorted(breakdown.operators, key=lambda op: op.step_ms)
    traces = []
    for cause, colour in CAUSES.items():
        if ops := [op for op in ordered if op.bound == cause]:
            hover = [label(op.name, f"{op.step_ms:,.2f} ms in all, {duration(op.call_us)} a call") for op in ops]
            bars = _bars([op.name for op in ops], [op.step_ms for op in ops], hover, colour)
            traces.append(bars | {"name": cause.replace("_", " ")})
    y = axis(categoryorder="array", categoryarray=[label(op.name) for op in ordered], dtick=1, showgrid=False)
    x = axis("ms", range=[0, 1.12 * ordered[-1].step_ms])
    return figure(traces, x, y, _height(breakdown), barmode="overlay")


def memory_figure(breakdown: Breakdown, limit_gib: float) -> Figure:
    """Each part starts where the last one ends, up to the GPU's capacity."""
    parts = {PARTS.get(part, part.replace("_", " ")): gib for part, gib in breakdown.memory_gib.items() if gib}
    parts["free"] = max(limit_gib - sum(parts.values()), 0.0)
    sizes = list(parts.values())
    hover = [label(f"{part}: {gib:.2f} GiB") for part, gib in parts.items()]
    bars = _bars(list(parts), sizes, hover, [BLUE] * (len(sizes) - 1) + [GRID])
    bars["base"] = [sum(sizes[:i]) for i in range(len(sizes))]
    y = axis(autorange="reversed", showgrid=False)
    x = axis("GiB", range=[0, 1.1 * limit_gib])
    return figure([bars], x, y, _height(breakdown), showlegend=False, bargap=0.4)


def balance_figure(balance: Balance) -> Figure:
    def ranked(name: str, loads: list[float]) -> Trace:
        hover = [f"{name}: {load:.3f} times the mean" for load in loads]
        return trace(list(range(1, len(loads) + 1)), loads, hover, name=f"{name} (busiest {loads[0]:.2f})")

    before = ranked("Checkpoint order", balance.before) | {"type": "bar", "marker": {"color": GREY}}
    after = ranked("Placed", balance.after) | {"mode": "lines+markers", "marker": {"color": BLUE, "size": 4}}
    x = axis("GPUs, busiest first", showgrid=False, **({"dtick": 1} if len(balance.after) <= 16 else {}))
    return figure([before, after], x, axis("Load over the mean", rangemode="tozero"), height=340, bargap=0.15)


def regimes_figure(regimes: RegimeMap, ep: int) -> Figure:
    shades = [translucent(colour, 0.6) for colour in (BLUE, GREEN, ORANGE)]
    cells = trace(list(map(str, regimes.eps)), regimes.tokens, type="heatmap", z=list(zip(*regimes.binds, strict=True)))
    cells |= {"zmin": 0, "zmax": 2, "colorscale": [[index / 2, shade] for index, shade in enumerate(shades)]}
    cells |= {"showscale": False, "xgap": 1, "hovertemplate": "EP%{x}, %{y:,.3~r} tokens<extra></extra>"}
    legend = [
        trace([None], [None], name=name, mode="markers", marker={"symbol": "square", "size": 13, "color": shade})
        for name, shade in zip(REGIMES, shades, strict=True)
    ]
    star = trace([str(ep)], [regimes.own_tokens], [f"EP{ep}, {regimes.own_tokens:,.4g} tokens"], marker=PLAN_MARKER)
    star |= {"mode": "markers", "showlegend": False, "cliponaxis": False}
    x = axis("EP", type="category", showgrid=False, tickangle=0)
    y = axis("Tokens per GPU and microbatch", type="log", dtick=1, tickformat=",~r", showgrid=False)
    return figure([cells, *legend, star], x, y, height=340)


def _bars(names: list[str], sizes: list[float], hover: list[str], colour: str | list[str]) -> Trace:
    text = [_size_text(size) for size in sizes]
    return BARS | TEXT_OUTSIDE | trace(sizes, list(map(label, names)), hover, text=text, marker={"color": colour})


def _size_text(size: float) -> str:
    if size >= 100:
        return f"{size:,.0f}"
    return f"{size:.1f}" if size >= 1 else f"{size:,.2f}"


def _height(breakdown: Breakdown) -> int:
    return 90 + 18 * len(breakdown.operators)
