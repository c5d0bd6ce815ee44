"""What a task can reach at the smallest batch: the quickest latencies in a budget, and the smallest budget."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from constraints import TOLERANCE, Slo, passing
from costmodel.arrays import Flags, Floats
from optimizer.fleet import racks
from optimizer.option import Option
from optimizer.placer import Effort
from optimizer.search import Arrangement, Part, Search
from optimizer.space import Space
from optimizer.task import Budget, Supply


class Latencies(NamedTuple):
    """The layouts of a part, each at the batch that makes it quickest: [row]."""

    gpus: Floats  # of the fewest instances that the pins and the nodes to survive allow
    fits: Flags  # passes all but the SLOs
    tpot_s: Floats
    ttft_s: Floats

    def within(self, slo: Slo) -> Flags:
        return self.fits & (self.tpot_s <= slo.tpot_s * (1 + TOLERANCE)) & (self.ttft_s <= slo.ttft_s * (1 + TOLERANCE))


class Pick(NamedTuple):
    options: Sequence[Option]
    seconds: float = 0.0


def latencies(part: Part, survive: int) -> Latencies:
    batcher, c = part.space.batcher, part.sweep.candidates(part.rows)
    others = batcher.quickest_chunks(c) if part.space.system.role.sends_cache else []
    batches = np.array([np.ones(len(c)), *others])
    e, checks = batcher.score(c, batches, Slo())
    passes = passing(checks, batches.shape)
    tpot_s, ttft_s = (np.broadcast_to(times, batches.shape) for times in (e.tpot_s, e.ttft_s))
    gpus = c.column("gpus") * np.maximum(_fewest_instances(part.space, survive), part.sweep.fewest[part.rows])
    return Latencies(gpus, passes[0], tpot_s[0], np.where(passes, ttft_s, ttft_s[0]).min(axis=0))


def _fewest_instances(space: Space, survive: int) -> int:
    """If the pins allow none that survive, no budget does; what is said of one is checked before it is printed."""
    return int(min((count for count in space.pins.get("instances", ()) if count > survive), default=survive + 1))


def quickest(search: Search, budget: Budget, figure: Literal["tpot_s", "ttft_s"], limits: Slo) -> float:
    """The least TPOT or TTFT of any fleet in the budget that keeps within `limits`; infinite if none does."""
    best, known = math.inf, dict[tuple[int, bytes], Latencies]()

    def scored(part: Part) -> Latencies:
        """Again only after a placement has changed it."""
        if (key := (id(part), part.sweep.packing.tobytes())) not in known:
            known[key] = latencies(part, search.objective.survive)
        return known[key]

    def better_in(arrangement: Arrangement) -> Pick | None:
        by_phase = {part.space.phase: scored(part) for part in arrangement.parts}
        allowed = {phase: own.within(limits) for phase, own in by_phase.items()}
        least = {phase: own.gpus[allowed[phase]].min(initial=math.inf) for phase, own in by_phase.items()}
        if any(need > budget.of(phase).gpus for phase, need in least.items()):
            return None
        part = arrangement.decoding if figure == "tpot_s" else arrangement.prefilling
        phase, supply = part.space.phase, budget.of(part.space.phase)
        room = supply.gpus - sum(least.get(other, 0) for other in supply.phases if other != phase)
        times = np.where(allowed[phase] & (by_phase[phase].gpus <= room), getattr(by_phase[phase], figure), math.inf)
        return Pick([part.sweep.option(part.rows[times.argmin()])], float(times.min())) if times.min() < best else None

    for arrangement in search.arrangements:
        if pick := search.until_placed(partial(better_in, arrangement), Effort.QUICK):
            best = pick.seconds
    return best


def smallest_budget(search: Search, like: Budget) -> Budget | None:
    """The fewest GPUs, of the same supplies, that have a plan."""

    def smallest_in(arrangement: Arrangement) -> Pick | None:
        menu = [search.options(part) for part in arrangement.parts]
        return Pick([min(options, key=lambda o: o.gpus * o.fewest) for options in menu]) if all(menu) else None

    survive = search.objective.survive
    picks = filter(None, (search.until_placed(partial(smallest_in, own), Effort.QUICK) for own in search.arrangements))
    budgets = (like.resized(*(_gpus_needed(s, pick.options, survive) for s in like.supplies)) for pick in picks)
    return min(budgets, key=lambda budget: budget.total, default=None)


def _gpus_needed(supply: Supply, options: Sequence[Option], survive: int) -> int:
    """For the fewest instances of these options. Racks may need spare GPUs, and so do nodes that must not be shared."""
    gpu, node = supply.gpu, supply.gpu.gpus_per_node
    counts = [(o.gpus, max(_fewest_instances(o.space, survive), o.fewest)) for o in options if o.phase in supply.phases]
    whole, small = sum(gpus * n for gpus, n in counts if gpus >= node), sum(gpus for gpus, _ in counts if gpus < node)
    least = max(sum(gpus * n for gpus, n in counts), whole + (small and survive * node + small))
    budgets = range(least, least + sum(gpu.domain_gpus * n for _, n in counts))
    return least + bisect_left(budgets, True, key=lambda budget: racks.surely_fit(gpu, budget, counts))
