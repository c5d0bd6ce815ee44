"""The report of one plan, drawn from plan.json alone."""

from moeplan.documents.plan import PlanDocument
from moeplan.documents.wording import fleet_text, headline, remarks
from moeplan.report.alternatives import alternatives_section
from moeplan.report.fronts import front_figure
from moeplan.report.page import bullets, chart, columns, note, page, section, tag, tiles
from moeplan.report.pools import phase_sections, pools_table


def plan_report(plan: PlanDocument) -> str:
    margin = f" by more than {plan.optimality_gap:.2%}" if round(plan.optimality_gap, 4) else ""
    front = chart(
        front_figure(plan),
        caption="Each point is the best fleet that the budget holds at that speed; hover for its configuration. "
        f"Under the model, no plan that meets the SLO beats the chosen one{margin}.",
    )
    words = columns(
        tag("div", tag("h3", "Remarks"), bullets(remarks(plan))),
        tag("div", tag("h3", "Assumptions"), bullets(plan.assumptions)),
    )
    units = note("Used is the share of a pool's capacity that the fleet needs. Prefill counts new prompt tokens.")
    return page(
        headline(plan),
        f"Run {fleet_text(plan.pools)}. All figures are predicted by a cost model; this plan has not been launched.",
        tiles(_figures(plan)),
        section("Throughput against speed per user", front),
        section("The plan", pools_table(plan), units, words),
        alternatives_section(plan),
        *phase_sections(plan),
    )


def _figures(plan: PlanDocument) -> list[tuple[str, str, str]]:
    figures = [
        ("Output, tok/s", f"{plan.tok_s:,.0f}", f"{plan.tok_s_low:,.0f} to {plan.tok_s_high:,.0f} (80%)"),
        ("Per GPU, tok/s", f"{plan.tok_s_per_gpu:,.0f}", f"{plan.gpus.used:,} of {plan.gpus.budget:,} GPUs used"),
        ("Per user, tok/s", f"{plan.tok_s_per_user:,.1f}", f"{plan.tpot_ms:,.1f} ms a token"),
        ("First token", f"{plan.ttft_ms:,.0f} ms", "without queueing"),
        ("Requests per second", f"{plan.requests_per_s:,.1f}", "at full load"),
    ]
    if plan.cost_per_million_tokens is not None:
        figures.append(("Cost", f"{plan.cost_per_million_tokens:,.3f}", "per million output tokens"))
    return figures
