"""What `moeplan compare` shows to people."""

from collections.abc import Sequence
from pathlib import Path

from moeplan.api.comparison import FIRST_WINS, Comparison, RankedPlan, ranking_notes, ranking_rows
from moeplan.cli.common import paragraphs, table, wrapped
from moeplan.cli.summary import traffic_text
from moeplan.documents.remarks import slow_end_warning
from moeplan.documents.wording import compared_shortlists, fleet_text

VERBOSE_COLUMNS = ("GPUs used", "tok/s/GPU", "Cost/hour")


def summary(comparison: Comparison, out: Path, verbose: bool) -> str:
    plans = comparison.plans
    warnings = [f"{plan.label}: {slow_end_warning(plan)}" for plan in plans if slow_end_warning(plan)]
    infeasible = [f"{row.label}: {row.reason}" for row in comparison.infeasible_rows]
    wrote = f"Wrote compare.json and compare.html to {out}."
    return paragraphs(
        _lines(warnings),
        _ranking(comparison, verbose),
        _fleets(plans, verbose),
        _lines(infeasible),
        _lines([*ranking_notes(comparison), *_notes(plans)]),
        wrote if verbose else f"{wrote} For more, see compare.html, or add --verbose.",
    )


def _lines(texts: Sequence[str]) -> str:
    return "\n".join(map(wrapped, texts))


def _ranking(comparison: Comparison, verbose: bool) -> str:
    columns = list(zip(*ranking_rows(comparison), strict=True))
    if not verbose:
        columns = [column for column in columns if column[0] not in VERBOSE_COLUMNS and any(column[1:])]
    return table(list(zip(*columns, strict=True)), left=2)


def _fleets(plans: Sequence[RankedPlan], verbose: bool) -> str:
    if verbose:
        return table(compared_shortlists([(plan.label, plan) for plan in plans]), left=3)
    rows = [[plan.label, fleet_text(plan.pools), f"{plan.node_loss.share:.0%}"] for plan in plans]
    return table([["Plan", "What to run", "Lost if a node fails"], *rows], left=2)


def _notes(plans: Sequence[RankedPlan]) -> list[str]:
    figures = "goodput" if any(plan.goodput for plan in plans) else "throughput"
    traffic = " or ".join(dict.fromkeys(map(traffic_text, plans)))
    notes = [f"The figures are predicted {figures} for {traffic}."]
    if len(plans) > 1:
        notes.append(FIRST_WINS)
    if any(plan.extrapolations for plan in plans):
        notes.append("* has a wider interval: it is far from the measurements, or the model is known to be off there.")
    if any(not plan.problem.loads for plan in plans):
        notes.append("Expert loads are synthetic: the figures assume a placement made from your own (--loads).")
    return notes
