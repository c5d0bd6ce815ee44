"""The section on what other choices would cost, and what better hardware would gain."""

from collections.abc import Sequence

from markupsafe import Markup

from moeplan.plan import Plan
from moeplan.report.page import note, section, table
from studies.alternatives import Alternative, Instances

BAR_PX = 160
HELD = (
    "Each row is the best fleet under that one change, with the same mode, budget, SLOs and pins. A choice that the "
    "engine or a pin rules out has no row. Placements that the search did not make count at their lower bound, so "
    "another choice costs at least what is shown. Hardware rows try again only the leading layouts of each size, and "
    "keep the latencies, fixed costs and the communication kernels' own top speeds; a full search may gain more."
)


def alternatives_section(plan: Plan) -> Markup:
    alternatives = [*plan.explanation.choices, *plan.explanation.upgrades]
    widest = max([0.1, *(abs(a.tok_s / plan.tok_s - 1) for a in alternatives if a.tok_s)])
    header = ["What if", "Throughput against the plan", "tok/s", "Its fleet: instances × GPUs"]
    rows = [header, *(_row(alternative, plan, widest) for alternative in alternatives)]
    return section("Why not otherwise", table(rows, words=(0, 1, 3)), note(HELD))


def _row(alternative: Alternative, plan: Plan, widest: float) -> list[str]:
    if alternative.tok_s is None:
        return [alternative.name, "no fleet meets the limits", "–", "–"]
    change = round(alternative.tok_s / plan.tok_s - 1, 3)
    bar = Markup('<span class="change {}"><b>{}</b><i style="width:{:.0f}px"></i></span>').format(
        "gain" if change > 0 else "loss",
        f"{change:+.1%}".replace("-", "−") if change else "0.0%",
        abs(change) / widest * BAR_PX,
    )
    return [alternative.name, bar, f"{alternative.tok_s:,.0f}", _fleet(alternative.fleet)]


def _fleet(fleet: Sequence[Instances]) -> str:
    phases: dict[str, list[str]] = {}
    for group in fleet:
        split = f" (EP{group.ep})" * (group.ep < group.gpus)
        phases.setdefault(group.phase, []).append(f"{group.instances:,} × {group.gpus}{split}")
    return ", ".join(f"{phase} {' + '.join(sizes)}" for phase, sizes in phases.items())
