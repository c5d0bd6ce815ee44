"""The report of several plans side by side."""

from collections.abc import Sequence

from moeplan.documents import wording
from moeplan.documents.plan import PlanDocument
from moeplan.report.fronts import fronts_figure
from moeplan.report.page import render


def comparison_report(plans: Sequence[PlanDocument], labels: Sequence[str]) -> str:
    """The plans are ranked in the order given, best first."""
    named, fronts = list(zip(labels, plans, strict=True)), fronts_figure(plans, labels)
    assumptions: dict[str, list[str]] = {}  # each with the plans that make it
    for name, plan in named:
        for line in (*plan.assumptions, *(f"The interval is wider: {reason}." for reason in plan.extrapolations)):
            assumptions.setdefault(line, []).append(name)
    values = {"plans": named, "fronts": fronts, "assumptions": assumptions}
    return render("comparison.html", **values, shortlists=wording.compared_shortlists(named), wording=wording)
