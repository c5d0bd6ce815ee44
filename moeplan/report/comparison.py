"""The report of several plans side by side."""

from collections.abc import Sequence

from moeplan.documents.plan import PlanDocument
from moeplan.documents.wording import fleet_text
from moeplan.report.fronts import fronts_figure
from moeplan.report.page import bullets, chart, note, page, section, table

HEADER = (
    *("Rank", "Plan", "tok/s", "80% interval", "tok/s per GPU", "tok/s per user", "TTFT ms", "GPUs used"),
    *("Cost per million tokens", "Fleet"),
)


def comparison_report(plans: Sequence[PlanDocument], labels: Sequence[str]) -> str:
    """The plans are ranked in the order given, best first."""
    named = list(zip(labels, plans, strict=True))
    rows = [[str(rank), name, *_figures(plan)] for rank, (name, plan) in enumerate(named, 1)]
    caption = "Stars are the chosen plans, and bands the 80% intervals. Hover over a point for its configuration."
    return page(
        f"Comparison of {len(plans)} plan{'s' * (len(plans) != 1)}",
        "All figures are predicted by a cost model; none of these plans has been launched.",
        section(
            "Ranking",
            table([HEADER, *rows], words=(0, 1, len(HEADER) - 1)),
            note("Where intervals overlap, the order may differ on real hardware. Cost needs a price per GPU hour."),
        ),
        section("Throughput against speed per user", chart(fronts_figure(plans, labels), caption=caption)),
        section("Assumptions", bullets(_assumptions(named))),
    )


def _figures(plan: PlanDocument) -> list[str]:
    cost = plan.cost_per_million_tokens
    return [
        f"{plan.tok_s:,.0f}",
        f"{plan.tok_s_low:,.0f} to {plan.tok_s_high:,.0f}",
        f"{plan.tok_s_per_gpu:,.0f}",
        f"{plan.tok_s_per_user:,.1f}",
        f"{plan.ttft_ms:,.0f}",
        f"{plan.gpus.used:,}",
        "–" if cost is None else f"{cost:,.3f}",
        fleet_text(plan.pools),
    ]


def _assumptions(named: Sequence[tuple[str, PlanDocument]]) -> list[str]:
    """Each once, with the plans that it holds for unless that is all of them."""
    holders: dict[str, list[str]] = {}
    for name, plan in named:
        for line in (*plan.assumptions, *(f"Extrapolation: {reason}." for reason in plan.extrapolations)):
            holders.setdefault(line, []).append(name)
    return [line + f" ({', '.join(names)})" * (len(names) < len(named)) for line, names in holders.items()]
