"""What a task can reach at the smallest batch: the quickest latencies in a budget."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from constraints import TOLERANCE, Slo, passing, ttft_s
from costmodel.arrays import Flags, Floats
from optimizer.arrangements import Arrangement, Part
from optimizer.budget import Budget
from optimizer.option import Option
from optimizer.placer import Effort
from optimizer.search import Search
from optimizer.space import Space


class Latencies(NamedTuple):
    """The layouts of a part, each at the batch that makes it quickest: [row]."""

    gpus: Floats  # taken by the fewest instances that the pins and the nodes to survive allow
    fits: Flags  # passes all but the SLOs
    tpot_s: Floats
    ttft_s: Floats

    def within(self, slo: Slo) -> Flags:
        return self.fits & (self.tpot_s <= slo.tpot_s * (1 + TOLERANCE)) & (self.ttft_s <= slo.ttft_s * (1 + TOLERANCE))


class Pick(NamedTuple):
    options: Sequence[Option]
    seconds: float = 0.0


def latencies(part: Part, survive: int) -> Latencies:
    batcher = part.space.batcher
    c = part.sweep.candidates(part.rows)
    others = batcher.quickest_chunks(c) if part.space.system.role.sends_cache else []
    batches = np.array([np.ones(len(c)), *others])
    e, checks, _ = batcher.score(c, batches, Slo())
    passes = passing(checks, batches.shape)
    tpot_s = np.broadcast_to(e.tpot_s, batches.shape)
    first_s = np.broadcast_to(ttft_s(e, Slo(receive_s=part.receive_s)), batches.shape)
    gpus = c.column("gpus") * _fewest_instances(part.space, survive)
    return Latencies(gpus, passes[0], tpot_s[0], np.where(passes, first_s, first_s[0]).min(axis=0))


def _fewest_instances(space: Space, survive: int) -> int:
    """The fewest instances that survive. If the pins allow none, no budget works; remedies are tried before use."""
    return int(min((count for count in space.pins.get("instances", ()) if count > survive), default=survive + 1))


def quickest(
    search: Search, budget: Budget, figure: Literal["tpot_s", "ttft_s"], limits: Slo, survive: int = 0
) -> float:
    """The least TPOT or TTFT of any fleet in the budget that keeps within `limits`; infinite if none does."""
    best = math.inf
    known: dict[tuple[int, bytes], Latencies] = {}

    def scored(part: Part) -> Latencies:
        """The part's latencies, which are computed again only after a placement has changed them."""
        key = id(part), part.sweep.packing.tobytes()
        if key not in known:
            known[key] = latencies(part, survive)
        return known[key]

    def better_in(arrangement: Arrangement) -> Pick | None:
        by_phase = {part.space.phase: scored(part) for part in arrangement.parts}
        allowed = {phase: layouts.within(limits) for phase, layouts in by_phase.items()}
        least = {phase: layouts.gpus[allowed[phase]].min(initial=math.inf) for phase, layouts in by_phase.items()}
        if any(need > budget.of(phase).gpus for phase, need in least.items()):
            return None
        part = arrangement.decoding if figure == "tpot_s" else arrangement.prefilling
        phase = part.space.phase
        supply = budget.of(part.space.phase)
        room = supply.gpus - sum(least.get(other, 0) for other in supply.phases if other != phase)
        times = np.where(allowed[phase] & (by_phase[phase].gpus <= room), getattr(by_phase[phase], figure), math.inf)
        return Pick(part.sweep.options(part.rows[[times.argmin()]]), float(times.min())) if times.min() < best else None

    for arrangement in search.arrangements:
        if pick := search.until_placed(partial(better_in, arrangement), Effort.QUICK):
            best = pick.seconds
    return best
