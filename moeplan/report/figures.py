"""What all charts share. A figure is the plain dict that plotly.js takes."""

import html
from itertools import cycle, islice
from typing import Any

Figure = dict[str, Any]
Trace = dict[str, Any]

FONT = '-apple-system, "Segoe UI", Roboto, Helvetica, Arial, sans-serif'
INK, GREY, GRID = "#1c2430", "#9aa4b2", "#e9ecf1"
BLUE, ORANGE, GREEN, PURPLE = "#2f6fbd", "#e08a2e", "#2a9d7c", "#8561c5"
SERIES = (BLUE, ORANGE, GREEN, PURPLE, "#d1495b", "#3aa6c4", "#8c6d46", "#d277b5", "#7d8f2b", "#5d6877")
PLAN_MARKER = {"symbol": "star", "size": 19, "color": INK, "line": {"color": "white", "width": 1.5}}


def label(*lines: str) -> str:
    """Plain lines for plotly, which reads tags and links in its labels."""
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def duration(us: float) -> str:
    return f"{us / 1e3:,.1f} ms" if us >= 10_000 else f"{us:,.0f} µs" if us >= 10 else f"{us:.1f} µs"


def hover(texts: list[Any]) -> Trace:
    """Labels, one per point. Unlike a template, they are shown as they are."""
    return {"hovertext": texts, "hoverinfo": "text"}


def colours(count: int) -> list[str]:
    return list(islice(cycle(SERIES), count))


def translucent(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def axis(title: str = "", **options: Any) -> dict[str, Any]:
    name = {"text": label(title), "standoff": 8, "font": {"size": 13}}
    return {"title": name, "gridcolor": GRID, "zeroline": False, "automargin": True, "ticklabelstandoff": 4} | options


def figure(traces: list[Trace], x: dict[str, Any], y: dict[str, Any], height: int, **layout: Any) -> Figure:
    usual = {
        "font": {"family": FONT, "size": 13, "color": INK},
        "margin": {"l": 10, "r": 16, "t": 30, "b": 10},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "showlegend": True,
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "bordercolor": GREY, "font": {"color": INK}, "align": "left"},
    }
    return {"data": traces, "layout": usual | {"xaxis": x, "yaxis": y, "height": height} | layout}
