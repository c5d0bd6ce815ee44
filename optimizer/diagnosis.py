"""What a budget can reach at the lightest load, and so why a task has no plan."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from constraints.check import failures, passing
from constraints.load import Slo
from costmodel.candidates import Array
from costmodel.limits import MAX_GPUS
from optimizer.fleet import racks
from optimizer.placer import Effort
from optimizer.search import Arrangement, Part, place
from optimizer.sweep import Kind
from optimizer.task import Budget, Task


class Lightest(NamedTuple):
    """The layouts of a part at their best latency: [row]."""

    gpus: Array  # of the fewest instances that the pins allow
    fits: Array  # passes all but the SLOs
    tpot_s: Array
    ttft_s: Array


def lightest(part: Part) -> Lightest:
    sweep, c = part.sweep, part.sweep.placed(part.rows)
    e, checks = sweep.loader.score(c, 1, Slo())
    fits, ttft_s = passing(checks, len(c)), np.broadcast_to(e.ttft_s, len(c))
    if sweep.phase == "prefill":  # its quickest pass is the one that just holds a prompt
        for steps in sweep.loader.steps_near_one_prompt(c):
            e, checks = sweep.loader.score(c, steps, Slo())
            ttft_s = np.where(passing(checks, len(c)), np.minimum(ttft_s, e.ttft_s), ttft_s)
    return Lightest(c.gpus * min(sweep.pins.get("instances", (1,))), fits, np.broadcast_to(e.tpot_s, len(c)), ttft_s)


def quickest(ways: Sequence[Arrangement], budget: Budget, figure: str, ttft_s: float = math.inf) -> float:
    """The least `tpot_s` or `ttft_s` of any fleet in the budget that keeps within `ttft_s`; infinite if none does."""
    best = math.inf
    for way in ways:
        index = -1 if figure == "tpot_s" else 0
        while True:  # until the winner's placement is real
            part, lights = way.parts[index], [lightest(part) for part in way.parts]
            allowed = [light.fits & (light.ttft_s <= ttft_s) for light in lights]
            least = [light.gpus[ok].min(initial=math.inf) for light, ok in zip(lights, allowed, strict=True)]
            if any(need > budget.of(p.sweep.phase) for need, p in zip(least, way.parts, strict=True)):
                break
            others = sum(least) - least[index] if budget.prefill_gpus is None else 0
            room = budget.of(part.sweep.phase) - others
            values = np.where(allowed[index] & (lights[index].gpus <= room), getattr(lights[index], figure), math.inf)
            row = part.rows[values.argmin()]
            if values.min() >= best or part.sweep.known(row, Effort.QUICK):
                best = min(best, float(values.min()))
                break
            part.sweep.place([row], Effort.QUICK)
    return best


def smallest_budget(ways: Sequence[Arrangement], apart: bool) -> Budget | None:
    """The smallest budget that has a plan. With `apart`, prefill has GPUs of its own."""
    found = []
    for way in ways:
        while all(kinds := [part.kinds()[:1] for part in way.parts]):
            smallest = [kind for [kind] in kinds]
            if all(kind.sweep.known(kind.row, Effort.QUICK) for kind in smallest):
                found.append(Budget(_room(smallest[1:]), _room(smallest[:1])) if apart else Budget(_room(smallest)))
                break
            place(smallest, Effort.QUICK)
    return min(found, key=lambda budget: budget.total, default=None)


def _room(kinds: Sequence[Kind]) -> int:
    """The fewest GPUs that seat the fewest instances of these kinds that the pins allow; racks may need spare ones."""
    gpu = kinds[0].sweep.system.gpu
    counts = [(kind.gpus, int(min(kind.sweep.pins.get("instances", (1,))))) for kind in kinds]
    budgets = range(sum(gpus * n for gpus, n in counts), sum((gpus + gpu.domain_gpus) * n for gpus, n in counts))
    return budgets.start + bisect_left(budgets, True, key=lambda budget: racks.surely_fit(gpu, budget, counts))


def diagnose(task: Task, ways: Sequence[Arrangement], budget: Budget) -> str:
    """Why the budget has no plan, and what would have one."""
    smallest, remedy = smallest_budget(ways, budget.apart("prefill")), ""
    if smallest:
        own = f" for decode and {smallest.prefill_gpus:,} for prefill" if smallest.prefill_gpus else ""
        remedy = f" The smallest budget that works is {smallest.gpus:,} GPUs{own}."
    least_ttft_s = quickest(ways, budget, "ttft_s")
    if math.isinf(least_ttft_s):
        return _no_room(ways, budget) + (
            remedy or " No larger budget works either: check --max-instance-gpus, any --pin and the SLOs."
        )
    where = "on any budget" if budget.gpus == MAX_GPUS else f"on {budget.total:,} GPUs"
    if least_ttft_s > task.slo.ttft_s:
        return (
            f"no plan {where} gives the first token within {task.slo.ttft_s:g} s. The shortest reachable TTFT is "
            f"{math.ceil(least_ttft_s * 1e3):,} ms; raise --ttft to that.{remedy}"
        )
    tpot_s = quickest(ways, budget, "tpot_s", task.slo.ttft_s)
    if tpot_s <= task.slo.tpot_s:
        return f"the instances do not fit the racks of {budget.total:,} GPUs.{remedy}"
    return (
        f"no plan {where} reaches {1 / task.slo.tpot_s:g} tok/s per user. The fastest reachable is "
        f"{math.floor(10 / tpot_s) / 10:g} tok/s ({math.ceil(tpot_s * 1e5) / 100:g} ms per token); "
        f"lower --slo to that.{remedy}"
    )


def _no_room(ways: Sequence[Arrangement], budget: Budget) -> str:
    """The nearest miss among the instances that the budget could hold."""
    misses = []
    for part in (part for way in ways for part in way.parts):
        light = lightest(part)
        within = light.gpus <= budget.of(part.sweep.phase)
        if within.any() and not light.fits[within].any():
            c = part.sweep.placed(part.rows[within])
            _, checks = part.sweep.loader.score(c, 1, Slo())
            excess = np.max([np.broadcast_to(check.excess, len(c)) for check in checks], axis=0)
            i = int(excess.argmin())
            why = "; ".join(check.explain(i) for check in failures(checks, len(c), i))
            misses.append(
                (excess[i], f"the nearest {part.sweep.phase} instance, on {c.gpus[i]:g} GPUs, fails on {why}.")
            )
    if misses:
        return f"nothing fits on {budget.total:,} GPUs: {min(misses)[1]}"
    return f"{budget.total:,} GPUs cannot hold an instance that fits in memory and keeps the pins for every phase."
