"""What all charts share. A figure is the plain dict that plotly.js takes."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from moeplan.report.colours import GREY, GRID, INK

Figure = dict[str, Any]
Trace = dict[str, Any]

FONT = '-apple-system, "Segoe UI", Roboto, Helvetica, Arial, sans-serif'
PLAN_MARKER = {"symbol": "star", "size": 19, "color": INK, "line": {"color": "white", "width": 1.5}}


def label(*lines: str) -> str:
    """Plain lines for plotly, which reads tags and links in its labels."""
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def duration(us: float) -> str:
    if us >= 10_000:
        return f"{us / 1e3:,.1f} ms"
    return f"{us:,.0f} µs" if us >= 10 else f"{us:.1f} µs"


def trace(x: Sequence[Any], y: Sequence[Any], hover: Iterable[str] | None = None, **options: Any) -> Trace:
    """`hover` has a label for each point. Unlike plotly's hover templates, labels are shown as they are."""
    return {"x": x, "y": y} | ({} if hover is None else {"hovertext": list(hover), "hoverinfo": "text"}) | options


def area(x: Sequence[float], y: Sequence[float], colour: str) -> Trace:
    return trace(x, y, mode="none", fill="toself", fillcolor=colour, hoverinfo="skip")


def axis(title: str = "", **options: Any) -> dict[str, Any]:
    name = {"text": label(title), "standoff": 8, "font": {"size": 13}}
    return {"title": name, "gridcolor": GRID, "zeroline": False, "automargin": True, "ticklabelstandoff": 4} | options


def figure(traces: list[Trace], x: dict[str, Any], y: dict[str, Any], height: int, **layout: Any) -> Figure:
    usual = {
        "font": {"family": FONT, "size": 13, "color": INK},
        "margin": {"l": 10, "r": 36, "t": 30, "b": 10},
        "modebar": {"orientation": "v"},  # in the right margin, clear of the legend
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "showlegend": True,
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "bordercolor": GREY, "font": {"color": INK}, "align": "left"},
    }
    return {"data": traces, "layout": usual | {"xaxis": x, "yaxis": y, "height": height} | layout}
