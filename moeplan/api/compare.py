"""One problem on several GPUs, engines or models, ranked."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from costmodel.errors import Infeasible, InputError, unknown
from costmodel.specs import Spec
from moeplan.api.optimize import optimize
from moeplan.api.plan import Plan
from moeplan.api.results import frame, html_table
from moeplan.documents import tasks
from moeplan.documents.problem import DTYPES, Problem
from moeplan.documents.problem_file import config_files, merged_options
from moeplan.documents.versions import Document, json_by_rows
from moeplan.documents.wording import chance_text, precision_text
from moeplan.files.output import write_files
from moeplan.report import comparison_report
from optimizer.progress import Progress
from studies.outlook import Outlook, Promised, chances_of_first, outlooks

if TYPE_CHECKING:
    import polars as pl

VARIED = ("model", "gpu", "engine")
BY_GPU = (*DTYPES, "price")
MAX_CASES = 200
FIRST_WINS = "1st wins: the chance that the first plan is really better than that row's."
RankedBy = Literal["cost", "GPUs", "goodput", "throughput"]


class RankedPlan(Plan):
    label: str = Field(exclude=True)  # a plan.json has none
    chance_first_is_better: float | None = Field(None, exclude=True)

    @classmethod
    def of(cls, label: str, plan: Plan) -> RankedPlan:
        ranked = cls.model_construct(label=label, **dict(plan))
        ranked._placements, ranked._inputs = plan._placements, plan._inputs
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
        return frame(_ranked(plan) | _figures(plan) for plan in self.plans)

    @property
    def infeasible(self) -> pl.DataFrame:
        import polars as pl

        rows = [row.model_dump() for row in self.infeasible_rows]
        return pl.DataFrame(rows, schema=dict.fromkeys(Unmet.model_fields, pl.String))

    def to_json(self) -> str:
        document = self.model_dump(mode="json", by_alias=True)
        plans = [_ranked(plan) | fields for plan, fields in zip(self.plans, document["plans"], strict=True)]
        return json_by_rows(document | {"plans": plans})

    def save(self, out: str | Path) -> None:
        """Write compare.json and compare.html into a folder, all or none."""
        page = comparison_report(
            self.plans, [plan.label for plan in self.plans], [plan.chance_first_is_better for plan in self.plans]
        )
        write_files(Path(out), "compare", {"compare.html": page, "compare.json": self.to_json()}, self._inputs)

    def _brief(self) -> str:
        best = ", ".join(plan.label for plan in self.plans[:3]) + ", ..." * (len(self.plans) > 3)
        return f"by {self.ranked_by}, {best}" + f"; {len(self.infeasible_rows)} infeasible" * bool(self.infeasible_rows)

    def _repr_html_(self) -> str:
        return html_table(f"Predictions. {FIRST_WINS}", ranking_rows(self))


def compare(
    config: Problem | str | Path | None = None, *, progress: Progress | None = None, **options: Any
) -> Comparison:
    """Plan for every combination of lists in `model`, `gpu` and `engine`. The options are those of `moeplan compare`.

    They win over those of `config`, a Problem or its file. `price` and the dtypes take one value, or one for each GPU.
    Ranks by cost where there are prices, else by the GPUs that a demand needs, else by throughput.
    """
    problems = _problems(merged_options(config, options))
    plans, infeasible = [], []
    for done, (label, problem) in enumerate(problems.items()):
        if progress:
            progress(done, len(problems))
        try:
            plans.append(RankedPlan.of(label, optimize(problem)))
        except Infeasible as error:
            infeasible.append(Unmet(label=label, reason=str(error)))
    if not plans:
        raise Infeasible("nothing has a plan." + "".join(f"\n  {own.label}: {own.reason}" for own in infeasible))
    first = next(iter(problems.values()))
    by: RankedBy = "cost" if first.price else "GPUs" if first.demand else "goodput" if first.attain else "throughput"

    def rank(plan: Plan) -> tuple[float, int, float]:
        tok_s, cost = plan.surviving_tok_s or plan.tok_s, plan.cost_per_million_tokens or 0.0
        tok_s = plan.goodput.tok_s if plan.goodput else tok_s
        if (
            first.demand or first.survive or first.attain
        ):  # spare capacity is paid for, but its output is not counted on
            cost = (plan.cost_per_hour or 0.0) / (1 if first.demand else tok_s)
        return cost, plan.gpus.used if first.demand else 0, -tok_s

    def merit(plan: Plan) -> float:
        cost, gpus, minus_tok_s = rank(plan)
        return 1 / (cost or gpus) if cost or gpus else -minus_tok_s

    best, *others = plans = sorted(plans, key=rank)
    _, *chances = chances_of_first([_outlook(plan) for plan in plans], [merit(plan) for plan in plans])
    others = [plan.replace(chance_first_is_better=chance) for plan, chance in zip(others, chances, strict=True)]
    result = Comparison(ranked_by=by, plans=[best, *others], infeasible=infeasible)
    result._inputs = config_files(config)
    return result


def _outlook(plan: Plan) -> Outlook:
    problem = plan.problem
    deployment = plan.deployment(tasks.systems(problem, plan.workload))
    return outlooks([Promised(deployment, plan.workload, tasks.promise(problem).slo)])[0]


def ranking_rows(comparison: Comparison) -> list[list[str | None]]:
    """The ranking in words, with its heading."""

    def row(plan: RankedPlan) -> list[str | None]:
        own = _figures(plan)
        return [
            *(plan.label + "*" * bool(plan.extrapolations), precision_text(plan), f"{own['gpus']:,}"),
            *(f"{own['tok_s']:,.0f}", f"{own['tok_s_low']:,.0f} to {own['tok_s_high']:,.0f}"),
            f"{own['tok_s_per_gpu']:,.0f}",
            own["cost_per_hour"] and f"{own['cost_per_hour']:,.2f}",
            own["cost_per_million_tokens"] and f"{own['cost_per_million_tokens']:.3f}",
            None if plan.chance_first_is_better is None else chance_text(plan.chance_first_is_better),
        ]

    heading = ["Experts, cache", "GPUs", "tok/s", "80% interval", "tok/s/GPU", "Cost/hour", "Cost/M tokens", "1st wins"]
    return [[f"By {comparison.ranked_by}", *heading], *map(row, comparison.plans)]


def _ranked(plan: RankedPlan) -> dict[str, Any]:
    return {"label": plan.label, "chance_first_is_better": plan.chance_first_is_better}


def _figures(plan: Plan) -> dict[str, Any]:
    tok_s, hourly = plan.goodput.tok_s if plan.goodput else plan.tok_s, plan.cost_per_hour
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
        "cost_per_million_tokens": hourly and hourly / (tok_s * 3600) * 1e6,
    }


def _problems(options: Mapping[str, Any]) -> dict[str, Problem]:
    """Every combination, resolved before any is solved, so that bad input is refused at once."""
    lists = {name: _listed(options.get(name, Problem.model_fields[name].default)) for name in VARIED}
    cases = [dict(zip(VARIED, values, strict=True)) for values in itertools.product(*lists.values())]
    if not 0 < len(cases) <= MAX_CASES:
        raise InputError(f"the lists make {len(cases)} cases; give 1 to {MAX_CASES}.")
    gpus = [_name(gpu) for gpu in lists["gpu"]]
    by_gpu = {name: _per_gpu(name, options[name], gpus) for name in BY_GPU if options.get(name) is not None}
    if missing := [gpu for gpu in gpus if gpu not in by_gpu.get("price", gpus)]:
        raise InputError(f"--price has none for {', '.join(missing)}. Add {missing[0]}=PRICE.")
    problems = {}
    for case in cases:
        label = " ".join(_name(case[name]) for name in VARIED if len(lists[name]) > 1) or _name(case["gpu"])
        own = {name: values.get(_name(case["gpu"])) for name, values in by_gpu.items()}
        problems[label] = Problem(**{**options, **case, **own}).resolved()
    return problems


def _name(value: Any) -> str:
    """A plan holds a model or GPU of the user's own as a table."""
    return str(dict(value).get("name") if isinstance(value, Mapping | Spec) else value)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        return list(dict.fromkeys(part.strip() for part in value.split(",") if part.strip()))
    return list(value) if isinstance(value, list | tuple) else [value]


def _per_gpu(option: str, given: Any, gpus: list[str]) -> dict[str, str]:
    """From `2.5` for all, `2,3.5` in the order of the GPUs, or `h100=2,h200=3.5` for those that it names.

    A list or a table stands for the last two.
    """
    given = [f"{gpu}={value}" for gpu, value in given.items()] if isinstance(given, Mapping) else given
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    flag, parts = f"--{option.replace('_', '-')}", [part.strip() for part in text.split(",")]
    if not all("=" in part for part in parts):
        if len(parts) not in (1, len(gpus)):
            example = f"{gpus[0]}={parts[0].rpartition('=')[2]}"
            raise InputError(f"{flag} has {len(parts)} values for {len(gpus)} GPUs. Name them, as in {example}.")
        return dict(zip(gpus, itertools.cycle(parts), strict=False))
    named = {name.strip().lower(): value.strip() for name, _, value in (part.rpartition("=") for part in parts)}
    keys = {gpu: gpu.lower() if gpu.lower() in named else Path(gpu).stem.lower() for gpu in gpus}
    if strangers := named.keys() - set(keys.values()):
        raise InputError(f"{flag}: {unknown('GPU', min(strangers), gpus)}")
    return {gpu: named[key] for gpu, key in keys.items() if key in named}
