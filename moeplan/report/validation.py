"""The report of predictions against measurements."""

import math
from collections.abc import Mapping, Sequence
from statistics import mean, median
from typing import Any

from moeplan.report.figures import GREY, INK, Figure, axis, colours, figure, hover, label, translucent
from moeplan.report.page import chart, columns, note, page, section, table

Row = Mapping[str, Any]

UNITS = {"ms": "Time per token", "tok/s/GPU": "Throughput"}
BAND = 0.2  # of the measured value, shaded on both sides of the diagonal


def validation_report(rows: Sequence[Row]) -> str:
    """Each row has an `id`, a `group`, `measured`, `predicted` and their `unit`, which is "ms" or "tok/s/GPU"."""
    usable = [row for row in rows if all(0 < (row[key] or 0) < math.inf for key in ("measured", "predicted"))]
    groups = _by("group", usable)
    colour_of = dict(zip(groups, colours(len(groups)), strict=True))
    charts = [
        chart(_figure(own, unit, colour_of), f"{UNITS.get(unit, 'Values')}, {unit}")
        for unit, own in _by("unit", usable).items()
    ]
    errors = [
        ["Group", "Unit", "Rows", "Median error", "Mean error", "Median bias", f"Within {BAND:.0%}"],
        *([name, unit, *_errors(own)] for name, group in groups.items() for unit, own in _by("unit", group).items()),
    ]
    left_out = len(rows) - len(usable)
    return page(
        "Predicted against measured",
        f"Rows drawn: {len(usable):,}." + f" Left out for want of two positive values: {left_out:,}." * (left_out > 0),
        section("Every row", columns(*charts), note(f"The line is a perfect prediction, the band {BAND:.0%} off.")),
        section(
            "Error per group",
            table(errors, words=(0, 1)),
            note("Errors are relative to the measured value. A positive bias means that the prediction is higher."),
        ),
    )


def _by(key: str, rows: Sequence[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(str(row[key]), []).append(row)
    return dict(sorted(groups.items()))


def _error(row: Row) -> float:
    return row["predicted"] / row["measured"] - 1


def _errors(rows: Sequence[Row]) -> list[str]:
    signed = [_error(row) for row in rows]
    sizes = [abs(error) for error in signed]
    within = mean(size <= BAND for size in sizes)
    return [f"{len(rows):,}", f"{median(sizes):.1%}", f"{mean(sizes):.1%}", f"{median(signed):+.1%}", f"{within:.0%}"]


def _figure(rows: Sequence[Row], unit: str, colour_of: Mapping[str, str]) -> Figure:
    values = [row[key] for row in rows for key in ("measured", "predicted")]
    low, high = min(values) / 1.5, max(values) * 1.5
    guide = {"showlegend": False, "hoverinfo": "skip"}
    band = {
        "x": [low, high, high, low],
        "y": [low * (1 - BAND), high * (1 - BAND), high * (1 + BAND), low * (1 + BAND)],
        "mode": "none",
        "fill": "toself",
        "fillcolor": translucent(GREY, 0.2),
    }
    diagonal = {"x": [low, high], "y": [low, high], "mode": "lines", "line": {"color": INK, "width": 1}}
    points = [
        hover([_text(row) for row in own])
        | {
            "name": label(group),
            "x": [row["measured"] for row in own],
            "y": [row["predicted"] for row in own],
            "mode": "markers",
            "marker": {"color": colour_of[group], "size": 7, "opacity": 0.75},
        }
        for group, own in _by("group", rows).items()
    ]
    decades = [math.log10(low), math.log10(high)]
    scale: dict[str, Any] = {"type": "log", "range": decades, "tickformat": ",~r", "minorloglabels": "complete"}
    scale |= {"dtick": "D2" if decades[1] - decades[0] < 3 else 1}
    x, y = axis(f"Measured ({unit})", **scale), axis(f"Predicted ({unit})", **scale)
    return figure([band | guide, diagonal | guide, *points], x, y, height=520)


def _text(row: Row) -> str:
    values = f"measured {row['measured']:,.5g}, predicted {row['predicted']:,.5g} {row['unit']} ({_error(row):+.0%})"
    return label(str(row["id"]), str(row["group"]), values)
