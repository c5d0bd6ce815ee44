"""The section on what other choices would cost, and what better hardware would gain."""

from collections.abc import Sequence

from markupsafe import Markup

from moeplan.documents.plan import PlanDocument
from moeplan.report.page import note, section, table, tag
from studies.explain.alternatives import Alternative, Instances

BAR_PX = 160
CHOICES = (
    "Each row is the best fleet under that one change, with the same mode, budget, SLOs and pins. A change may cost "
    "nothing where its phase has capacity to spare, and has no row where the engine or a pin rules it out. Placements "
    "that the search did not make count at their lower bound, so the true cost may be higher; a gain here lies "
    "within the plan's optimality gap."
)
UPGRADES = (
    "Only the leading layouts of each size are tried again, so a full search may gain more. Latencies, fixed costs "
    "and the communication kernels' own top speeds stay as they are. The network is both the NIC and the scale-up link."
)


def alternatives_section(plan: PlanDocument) -> Markup:
    choices, upgrades = plan.explanation.choices, plan.explanation.upgrades
    widest = max([0.1, *(abs(a.tok_s / plan.tok_s - 1) for a in (*choices, *upgrades) if a.tok_s)])

    def part(title: str, alternatives: Sequence[Alternative], held: str) -> Markup:
        header = [title, "Against the plan", "tok/s", "Fleet, as instances × GPUs"]
        rows = [_row(alternative, plan, widest) for alternative in alternatives]
        return tag("div", table([header, *rows], words=(0, 1, 3)), note(held), style="what-if") if rows else Markup()

    return section("Why not otherwise", part("Another choice", choices, CHOICES), part("Hardware", upgrades, UPGRADES))


def _row(alternative: Alternative, plan: PlanDocument, widest: float) -> list[str]:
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
