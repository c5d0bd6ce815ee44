"""The report of one plan, drawn from plan.json alone."""

from collections.abc import Sequence

from moeplan.documents import remarks, tuning_words, wording
from moeplan.documents.plan import PlanDocument
from moeplan.report import instance, tuning
from moeplan.report.figures import duration
from moeplan.report.fronts import front_figure, settings
from moeplan.report.page import render
from moeplan.report.prefix_cache import hits_figure
from studies.explain.alternatives import Instances
from studies.explain.regimes import REGIMES

HELPERS = {  # what the templates call
    "wording": wording,
    "remarks": remarks,
    "tuning_words": tuning_words,
    "figures": instance,
    "tuning": tuning,
    "hits_figure": hits_figure,
    "duration": duration,
    "settings": settings,
    "regimes": REGIMES,
}


def plan_report(plan: PlanDocument) -> str:
    why = plan.explanation
    explained = list(zip(plan.pools, why.pools, strict=False))
    largest_first = sorted(explained, key=lambda pair: -pair[0].instances * pair[0].gpus)
    roles = dict.fromkeys(pool.role for pool, _ in explained)
    phases = [[pair for pair in largest_first if pair[0].role is role] for role in roles]
    widest = max([0.1, *(abs(other.tok_s / plan.tok_s - 1) for other in (*why.choices, *why.upgrades) if other.tok_s)])
    values = {"plan": plan, "front": front_figure(plan), "phases": phases, "widest_change": widest}
    return render("plan.html", **values, **HELPERS, labels=wording.layout_labels(plan.pools), sizes_text=_sizes_text)


def _sizes_text(fleet: Sequence[Instances]) -> str:
    phases: dict[str, list[str]] = {}
    for group in fleet:
        split = f" (EP{group.ep})" if group.ep < group.gpus else ""
        phases.setdefault(group.phase, []).append(f"{group.instances:,} × {group.gpus}{split}")
    return ", ".join(f"{phase} {' + '.join(sizes)}" for phase, sizes in phases.items())
