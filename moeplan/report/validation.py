"""The report of predictions against measurements."""

import math
from collections.abc import Mapping, Sequence
from statistics import mean, median
from typing import Any

from moeplan.report.colours import GREY, INK, colours, translucent
from moeplan.report.figures import Figure, area, axis, figure, label, trace
from moeplan.report.page import render

Row = Mapping[str, Any]

UNITS = {"ms": "Time", "tok/s/GPU": "Throughput", "tok/s": "Output of a fleet"}
BAND = 0.2  # of the measured value, shaded on both sides of the diagonal


def validation_report(rows: Sequence[Row]) -> str:
    """Each row has an `id`, a `group`, `measured`, `predicted` and their `unit`, one of UNITS."""
    usable = [row for row in rows if all(0 < (row[key] or 0) < math.inf for key in ("measured", "predicted"))]
    groups = _by("group", usable)
    colour_of = dict(zip(groups, colours(len(groups)), strict=True))
    units = _by("unit", usable)
    charts = {
        f"{UNITS.get(unit, 'Values')}, {unit}": _figure(unit_rows, unit, colour_of) for unit, unit_rows in units.items()
    }
    errors = [
        (name, unit, _errors(unit_rows))
        for name, group in groups.items()
        for unit, unit_rows in _by("unit", group).items()
    ]
    left_out = len(rows) - len(usable)
    return render("validation.html", charts=charts, errors=errors, band=BAND, drawn=len(usable), left_out=left_out)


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
    edges = [low * (1 - BAND), high * (1 - BAND), high * (1 + BAND), low * (1 + BAND)]
    band = area([low, high, high, low], edges, translucent(GREY, 0.2)) | {"showlegend": False}
    diagonal = trace([low, high], [low, high], mode="lines", line={"color": INK, "width": 1}, showlegend=False)
    traces = [band, diagonal | {"hoverinfo": "skip"}]
    for group, group_rows in _by("group", rows).items():
        measured = [row["measured"] for row in group_rows]
        predicted = [row["predicted"] for row in group_rows]
        marker = {"color": colour_of[group], "size": 7, "opacity": 0.75}
        traces.append(
            trace(measured, predicted, map(_text, group_rows), name=label(group), mode="markers", marker=marker)
        )
    decades = [math.log10(low), math.log10(high)]
    scale: dict[str, Any] = {"type": "log", "range": decades, "tickformat": ",~r", "minorloglabels": "complete"}
    scale |= {"dtick": "D2" if decades[1] - decades[0] < 3 else 1}
    x, y = axis(f"Measured ({unit})", **scale), axis(f"Predicted ({unit})", **scale)
    return figure(traces, x, y, height=520)


def _text(row: Row) -> str:
    values = f"measured {row['measured']:,.5g}, predicted {row['predicted']:,.5g} {row['unit']} ({_error(row):+.0%})"
    return label(str(row["id"]), str(row["group"]), values)
