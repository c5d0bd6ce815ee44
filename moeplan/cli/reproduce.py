"""`moeplan reproduce`."""

from __future__ import annotations

import statistics
import textwrap
from typing import TYPE_CHECKING

import click

from moeplan.cli.common import echo_json, json_option, table

if TYPE_CHECKING:
    from studies.reproductions.figures import Analysis, Figure, Reproduction, Section

WIDTH = 100


@click.command("reproduce")
@click.argument("analysis", required=False)
@json_option
def command(analysis: str | None, as_json: bool) -> None:
    """Compare our figures with those of four published analyses.

    \b
    ANALYSIS picks one of them:
      ceilings    DeepSeek-V3's memory, compute and network ceilings in decode
      deployment  its operators, pass and step times, and DeepSeek's fleet
      hardware    the all-to-all's bounds on speed, and MTP's gain
      ep-scale    V4.1-Flash's weight reuse, bottleneck map, and EP8 and EP64 curves

    \b
    Examples:
      moeplan reproduce
      moeplan reproduce deployment --json
    """
    from studies.reproductions import reproduce

    result = reproduce(analysis)
    if as_json:
        echo_json(result.model_dump())
    else:
        click.echo("\n\n".join([*map(_analysis, result.analyses), _summary(result)]))


def _analysis(analysis: Analysis) -> str:
    heading = textwrap.fill(f"{analysis.name}: {analysis.source}", WIDTH)
    return "\n\n".join([f"{click.style(heading, bold=True)}\n{'=' * WIDTH}", *map(_section, analysis.sections)])


def _section(section: Section) -> str:
    slips = list(dict.fromkeys(f.slip for f in section.figures if f.slip))
    marks = {slip: f"slip {number}" for number, slip in enumerate(slips, 1)}
    rows = [_row(f, marks.get(f.slip or "", "")) for f in section.figures]
    parts = [table([[" " * 44, "Published", "     Ours", "    Gap", "     Basis", ""], *rows])]
    if section.grid:
        parts.append(f"\n{table(section.grid)}")
    remarks = [f"{mark.capitalize()}: {slip}" for slip, mark in marks.items()] + [section.note or ""]
    parts += [textwrap.fill(remark, WIDTH - 2) for remark in remarks if remark]
    return "\n".join([section.title, *(textwrap.indent(part, "  ") for part in parts)])


def _row(f: Figure, mark: str) -> list[str | None]:
    published = None if f.published is None else f"{f.published:,g}"
    ours = f"{f.ours:,.0f}" if f.ours >= 1000 else f"{f.ours:.4g}"
    gap = None if f.gap is None else f"{f.gap:+z.1%}"
    return [f.name if f.planner else f"{f.name}*", published, ours, gap, f.basis, mark]


def _summary(result: Reproduction) -> str:
    from studies.reproductions.figures import MEANING

    rows: list[list[object]] = [["Basis", "Meaning", "Figures", "Median gap", "Largest"]]
    for basis, meaning in MEANING.items():
        if gaps := result.gaps(basis):
            rows.append([basis, meaning, len(gaps), f"{statistics.median(gaps):.1%}", f"{max(gaps):.1%}"])
    lines = [table(rows, left=2)]
    if not all(f.planner for f in result.figures):
        lines.append("* is the source's formula on our presets. The planner's own cost model does not compute it.")
    slips = sum(f.slip is not None for f in result.figures)
    if slips:
        lines.append(f"That leaves out {slips} figures in which a source slipped.")
    return "\n".join(lines)
