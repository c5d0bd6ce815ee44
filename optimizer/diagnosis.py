"""What a budget can do at the smallest batch, and so why a task has no plan."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from constraints import Slo, excesses, passing, reasons
from costmodel.arrays import Flags, Floats
from costmodel.limits import MAX_GPUS
from optimizer.fleet import racks
from optimizer.option import Option
from optimizer.placer import Effort
from optimizer.search import Arrangement, Part, Search
from optimizer.task import Budget, Supply


class Latencies(NamedTuple):
    """The layouts of a part, each at the batch that makes it quickest: [row]."""

    gpus: Floats  # of the fewest instances that the pins allow
    fits: Flags  # passes all but the SLOs
    tpot_s: Floats
    ttft_s: Floats


class Pick(NamedTuple):
    options: Sequence[Option]
    seconds: float = 0.0


def _latencies(part: Part) -> Latencies:
    batcher, c = part.space.batcher, part.sweep.candidates(part.rows)
    e, checks = batcher.score(c, 1, Slo())
    fits, ttft_s = passing(checks, len(c)), np.broadcast_to(e.ttft_s, len(c))
    if part.space.system.role.sends_cache:  # its quickest pass is the one that just holds a prompt
        for batch in batcher.near_one_prompt(c):
            e, checks = batcher.score(c, batch, Slo())
            ttft_s = np.where(passing(checks, len(c)), np.minimum(ttft_s, e.ttft_s), ttft_s)
    return Latencies(c.column("gpus") * part.space.fewest_instances, fits, np.broadcast_to(e.tpot_s, len(c)), ttft_s)


def quickest(search: Search, budget: Budget, figure: Literal["tpot_s", "ttft_s"], ttft_s: float = math.inf) -> float:
    """The least TPOT or TTFT of any fleet in the budget that keeps within `ttft_s`; infinite if none does."""
    best = math.inf

    def better_in(arrangement: Arrangement) -> Pick | None:
        latencies = {part.space.phase: _latencies(part) for part in arrangement.parts}
        allowed = {phase: own.fits & (own.ttft_s <= ttft_s) for phase, own in latencies.items()}
        least = {phase: own.gpus[allowed[phase]].min(initial=math.inf) for phase, own in latencies.items()}
        if any(need > budget.of(phase).gpus for phase, need in least.items()):
            return None
        part = arrangement.decoding if figure == "tpot_s" else arrangement.prefilling
        phase, supply = part.space.phase, budget.of(part.space.phase)
        room = supply.gpus - sum(least.get(other, 0) for other in supply.phases if other != phase)
        times = np.where(allowed[phase] & (latencies[phase].gpus <= room), getattr(latencies[phase], figure), math.inf)
        return Pick([part.sweep.option(part.rows[times.argmin()])], float(times.min())) if times.min() < best else None

    for arrangement in search.arrangements:
        if pick := search.until_placed(partial(better_in, arrangement), Effort.QUICK):
            best = pick.seconds
    return best


def smallest_budget(search: Search, like: Budget) -> Budget | None:
    """The fewest GPUs, of the same supplies, that have a plan."""

    def smallest_in(arrangement: Arrangement) -> Pick | None:
        menu = [search.options(part) for part in arrangement.parts]
        return Pick([min(options, key=lambda option: option.gpus) for options in menu]) if all(menu) else None

    picks = (search.until_placed(partial(smallest_in, own), Effort.QUICK) for own in search.arrangements)
    budgets = (like.resized(*(_gpus_needed(s, pick.options) for s in like.supplies)) for pick in picks if pick)
    return min(budgets, key=lambda budget: budget.total, default=None)


def _gpus_needed(supply: Supply, options: Sequence[Option]) -> int:
    """For the fewest instances of these options that the pins allow; racks may need spare GPUs."""
    gpu, counts = supply.gpu, [(o.gpus, o.space.fewest_instances) for o in options if o.phase in supply.phases]
    budgets = range(sum(gpus * n for gpus, n in counts), sum((gpus + gpu.domain_gpus) * n for gpus, n in counts))
    return budgets.start + bisect_left(budgets, True, key=lambda budget: racks.surely_fit(gpu, budget, counts))


def diagnose(search: Search, budget: Budget) -> str:
    """Why the budget has no plan, and what would have one."""
    slo, remedy = search.task.slo, ""
    if smallest := smallest_budget(search, budget):
        first, *others = smallest.supplies
        rest = "".join(f" for {first.phases[0]} and {other.gpus:,} for {other.phases[0]}" for other in others)
        remedy = f" The smallest budget that works is {first.gpus:,} GPUs{rest}."
    least_ttft_s = quickest(search, budget, "ttft_s")
    if math.isinf(least_ttft_s):
        return _nearest_miss(search, budget) + (
            remedy or " No larger budget works either: check --max-instance-gpus, any --pin and the SLOs."
        )
    where = "on any budget" if budget.total >= MAX_GPUS else f"on {budget.total:,} GPUs"
    if least_ttft_s > slo.ttft_s:
        return (
            f"no plan {where} gives the first token within {slo.ttft_s:g} s. The shortest reachable TTFT is "
            f"{math.ceil(least_ttft_s * 1e3):,} ms; raise --ttft to that.{remedy}"
        )
    tpot_s = quickest(search, budget, "tpot_s", slo.ttft_s)
    if tpot_s <= slo.tpot_s:
        return f"the instances do not fit the racks of {budget.total:,} GPUs.{remedy}"
    return (
        f"no plan {where} reaches {1 / slo.tpot_s:g} tok/s per user. The fastest reachable is "
        f"{math.floor(10 / tpot_s) / 10:g} tok/s ({math.ceil(tpot_s * 1e5) / 100:g} ms per token); "
        f"lower --slo to that.{remedy}"
    )


def _nearest_miss(search: Search, budget: Budget) -> str:
    """Among the instances that the budget could hold."""
    misses = []
    for part in (part for arrangement in search.arrangements for part in arrangement.parts):
        phase, latencies = part.space.phase, _latencies(part)
        within = latencies.gpus <= budget.of(phase).gpus
        if within.any() and not latencies.fits[within].any():
            c = part.sweep.candidates(part.rows[within])
            _, checks = part.space.batcher.score(c, 1, Slo())
            excess = excesses(checks, len(c)).max(axis=0)
            i = int(excess.argmin())
            nearest = f"the nearest {phase} instance, on {c.column('gpus')[i]:g} GPUs"
            misses.append((excess[i], f"{nearest}, fails on {reasons(checks, len(c), i)}."))
    if misses:
        return f"nothing fits on {budget.total:,} GPUs: {min(misses)[1]}"
    return f"{budget.total:,} GPUs cannot hold, for every phase, an instance that fits in memory and matches the pins."
