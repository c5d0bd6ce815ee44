"""The report of several plans side by side."""

from collections.abc import Sequence

from moeplan.documents import wording
from moeplan.documents.plan import PlanDocument
from moeplan.documents.purchase import Purchase, purchase_text
from moeplan.report.fronts import fronts_figure
from moeplan.report.page import render


def comparison_report(
    plans: Sequence[PlanDocument], labels: Sequence[str], chances: Sequence[float | None], notes: Sequence[str] = ()
) -> str:
    """The plans are ranked in the order given, best first. `chances` are that the first is better than each.

    `notes` go under the ranking.
    """
    named = list(zip(labels, plans, strict=True))
    fronts = fronts_figure(plans, labels)
    assumptions: dict[str, list[str]] = {}  # each with the plans that make it
    for name, plan in named:
        for line in (*plan.assumptions, *(f"The interval is wider: {reason}." for reason in plan.extrapolations)):
            assumptions.setdefault(line, []).append(name)
    values = {"plans": named, "fronts": fronts, "assumptions": assumptions, "chances": chances, "notes": notes}
    bought = {"purchases": [Purchase.of(plan) for plan in plans], "to_buy": [purchase_text(plan) for plan in plans]}
    return render("comparison.html", **values, **bought, shortlists=wording.compared_shortlists(named), wording=wording)
