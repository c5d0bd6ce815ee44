"""The answer of `compare`: its plans in order, as JSON, a frame and a table."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from costmodel.specs import Spec
from moeplan.api.plan import Plan
from moeplan.api.precision import RISKS
from moeplan.api.results import frame, html_table
from moeplan.documents.purchase import Purchase, purchase_text
from moeplan.documents.versions import Document, json_by_rows
from moeplan.documents.wording import chance_text, precision_text
from moeplan.files.output import write_files
from moeplan.report import comparison_report

if TYPE_CHECKING:
    import polars as pl

FIRST_WINS = "1st wins: the chance that the first plan is really better than that row's."
BOUGHT = "Costs are of the GPUs to buy: whole nodes, or whole racks where they are sold so."
RankedBy = Literal["cost", "GPUs", "goodput", "throughput"]


class RankedPlan(Plan):
    """A plan with its place in a comparison. These fields are not stored in a plan.json."""

    label: str = Field(exclude=True)
    chance_first_is_better: float | None = Field(None, exclude=True)
    lower_precision: dict[str, str] | None = Field(exclude=True)  # the dtypes that `compare` lowered, by option
    risks: list[str] = Field(exclude=True)  # of the lowered dtypes
    purchase: Purchase = Field(exclude=True)

    @classmethod
    def of(cls, label: str, plan: Plan, lowered: dict[str, str]) -> RankedPlan:
        risks = [RISKS[option] for option in lowered]
        ranked = cls.model_construct(
            label=label, lower_precision=lowered or None, risks=risks, purchase=Purchase.of(plan), **dict(plan)
        )
        ranked._placements = plan._placements
        ranked._inputs = plan._inputs
        return ranked


class Unmet(Spec):
    label: str
    reason: str


class Comparison(Document):
    format_version: Literal[1] = 1
    ranked_by: RankedBy
    plans: list[RankedPlan]  # best first
    infeasible_rows: list[Unmet] = Field(alias="infeasible")

    @property
    def ranking(self) -> pl.DataFrame:
        """One row for each plan. Under --attain, the figures are those of its goodput."""
        return frame(map(_frame_row, self.plans))

    @property
    def infeasible(self) -> pl.DataFrame:
        import polars as pl

        rows = [row.model_dump() for row in self.infeasible_rows]
        return pl.DataFrame(rows, schema=dict.fromkeys(Unmet.model_fields, pl.String))

    def to_json(self) -> str:
        document = self.model_dump(mode="json", by_alias=True)
        plans = [_json_fields(plan) | fields for plan, fields in zip(self.plans, document["plans"], strict=True)]
        return json_by_rows(document | {"plans": plans})

    def save(self, out: str | Path) -> None:
        """Write compare.json and compare.html into a folder, all or none."""
        labels = [plan.label for plan in self.plans]
        chances = [plan.chance_first_is_better for plan in self.plans]
        page = comparison_report(self.plans, labels, chances, ranking_notes(self))
        write_files(Path(out), "compare", {"compare.html": page, "compare.json": self.to_json()}, self._inputs)

    def _brief(self) -> str:
        text = f"by {self.ranked_by}, {', '.join(plan.label for plan in self.plans[:3])}"
        if len(self.plans) > 3:
            text += ", ..."
        if self.infeasible_rows:
            text += f"; {len(self.infeasible_rows)} infeasible"
        return text

    def _repr_html_(self) -> str:
        return html_table(" ".join(["Predictions.", FIRST_WINS, *ranking_notes(self)]), ranking_rows(self))


def ranking_rows(comparison: Comparison) -> list[list[str | None]]:
    """The ranking in words, with its heading."""

    def row(plan: RankedPlan) -> list[str | None]:
        figures = _figures(plan)
        bought = plan.purchase
        return [
            f"{plan.label}*" if plan.extrapolations else plan.label,
            precision_text(plan),
            f"{plan.gpus.used:,}",
            purchase_text(plan),
            f"{figures['tok_s']:,.0f}",
            f"{figures['tok_s_low']:,.0f} to {figures['tok_s_high']:,.0f}",
            f"{figures['tok_s_per_gpu']:,.0f}",
            None if bought.cost_per_hour is None else f"{bought.cost_per_hour:,.2f}",
            None if bought.cost_per_million_tokens is None else f"{bought.cost_per_million_tokens:.3f}",
            None if plan.chance_first_is_better is None else chance_text(plan.chance_first_is_better),
        ]

    heading: list[str | None] = [f"By {comparison.ranked_by}", "Experts, cache", "GPUs used", "To buy", "tok/s"]
    heading += ["80% interval", "tok/s/GPU", "Cost/hour", "Cost/M tokens", "1st wins"]
    return [heading, *map(row, comparison.plans)]


def ranking_notes(comparison: Comparison) -> list[str]:
    """What must be read with the ranking: the risks of its lower precisions, and what its costs count."""
    risks = dict.fromkeys(risk for plan in comparison.plans for risk in plan.risks)
    notes = [f"Lower precision: {risk}" for risk in risks]
    if comparison.ranked_by == "cost":
        notes.append(BOUGHT)
    return notes


def _heading_fields(plan: RankedPlan) -> dict[str, Any]:
    return {"label": plan.label, "chance_first_is_better": plan.chance_first_is_better}


def _json_fields(plan: RankedPlan) -> dict[str, Any]:
    terms = {"lower_precision": plan.lower_precision, "risks": plan.risks}
    return _heading_fields(plan) | terms | {"purchase": plan.purchase.model_dump()}


def _frame_row(plan: RankedPlan) -> dict[str, Any]:
    bought = {f"purchase_{name}": value for name, value in plan.purchase}
    return _heading_fields(plan) | _figures(plan) | {"lower_precision": bool(plan.lower_precision)} | bought


def _figures(plan: Plan) -> dict[str, Any]:
    tok_s = plan.goodput.tok_s if plan.goodput else plan.tok_s
    hourly = plan.cost_per_hour
    low, high = plan.tok_s_low, plan.tok_s_high
    if plan.goodput:
        low, high = ((rate or 0.0) * plan.workload.output_len for rate in (plan.goodput.low, plan.goodput.high))
    return {
        "gpus": plan.gpus.used,
        "tok_s": tok_s,
        "tok_s_low": low,
        "tok_s_high": high,
        "tok_s_per_gpu": tok_s / plan.gpus.used,
        "cost_per_hour": hourly,
        "cost_per_million_tokens": None if hourly is None else hourly / (tok_s * 3600) * 1e6,
    }
