"""Whether giving the experts GPUs of their own beats the best ordinary plan, and why."""

from dataclasses import replace
from typing import Self

from costmodel.arrays import one
from costmodel.serving import estimate
from costmodel.specs import Spec
from optimizer.fleet import Fleet
from optimizer.placer import Effort
from optimizer.search import Arrangement, Search
from studies.pools import Pool, describe
from studies.prefix_cache import HitSearch


class Factors(Spec):
    """Of the two fleets' largest decoding pools. The first three multiply to the ratio of their output per GPU."""

    batch: float  # requests on an attention GPU, over those on an ordinary one
    speed: float  # of one request
    attention_share: float  # of the instance's GPUs
    binds: str  # the busiest side: attention, transfers or experts
    idle: float  # share of a layer for which the less busy group of GPUs waits


class AttentionFfn(Spec):
    """The best fleet of each kind in the plan's budget, after any lost nodes. None where a kind has no fleet."""

    tok_s: float | None
    ordinary_tok_s: float | None
    gain: float | None
    ordinary_ahead_tok_s: float | None = None  # if its CPU ran ahead too, as is assumed with expert GPUs
    fused_kernel: bool
    pools: list[Pool]
    factors: Factors | None

    @classmethod
    def of(cls, search: Search, chosen: Fleet, by_hits: HitSearch | None = None) -> Self:
        def best(apart: bool) -> Fleet | None:
            if _is_apart(search.arrangement_of(chosen)) == apart:
                return chosen
            if by_hits:
                return by_hits.beside(chosen, lambda own: _is_apart(own) == apart)
            own = replace(search, arrangements=[own for own in search.arrangements if _is_apart(own) == apart])
            return own.best_placed_fleet(chosen.budget, Effort.QUICK)

        apart, ordinary = best(True), best(False)
        pools = [describe([fleet], [search.task.slo])[0] if fleet else [] for fleet in (apart, ordinary)]
        ahead = _running_ahead(search, chosen, by_hits) if apart and ordinary else None
        return cls(
            tok_s=apart.surviving_tok_s if apart else None,
            ordinary_tok_s=ordinary.surviving_tok_s if ordinary else None,
            gain=apart.surviving_tok_s / ordinary.surviving_tok_s - 1 if apart and ordinary else None,
            ordinary_ahead_tok_s=ahead.surviving_tok_s if ahead else None,
            fused_kernel=search.task.systems["decode"].fuses_m_to_n,
            pools=pools[0],
            factors=_factors(search, *map(_largest_decoding, pools)) if apart and ordinary else None,
        )


def _running_ahead(search: Search, chosen: Fleet, by_hits: HitSearch | None) -> Fleet | None:
    """The best ordinary fleet without the CPU overhead that only it is charged."""
    task = by_hits.task if by_hits else search.task
    systems = {phase: system.replace(runs_ahead=True) for phase, system in task.systems.items()}
    pins = {phase: {k: v for k, v in own.items() if k != "expert_gpus"} for phase, own in task.pins.items()}
    task = replace(task, systems=systems, pins=pins, attention_ffn=False)
    if by_hits:
        return HitSearch(task, by_hits.curve, chosen.budget, search.objective, None).best_fleet()
    return Search.start(task, search.objective).best_placed_fleet(chosen.budget, Effort.QUICK)


def _is_apart(arrangement: Arrangement) -> bool:
    part = arrangement.decoding
    return bool(part.space.layouts.column("expert_gpus")[part.rows].any())


def _largest_decoding(pools: list[Pool]) -> Pool:
    return max((pool for pool in pools if pool.role.decodes), key=lambda pool: pool.instances * pool.gpus)


def _factors(search: Search, apart: Pool, ordinary: Pool) -> Factors:
    step = estimate(search.task.systems[apart.phase], apart.candidate(search.task.workload)).step
    share, sides_s = 1 - apart.expert_gpus / apart.gpus, {side: one(own) for side, own in step.sides_s.items()}
    batch = (apart.batch_per_gpu or 0) / share / (ordinary.batch_per_gpu or 1)
    return Factors(
        batch=batch,
        speed=apart.tok_s_per_gpu / ordinary.tok_s_per_gpu / batch / share,
        attention_share=share,
        binds=max(sides_s, key=sides_s.__getitem__),
        idle=1 - apart.microbatches * min(sides_s["attention"], sides_s["experts"]) / one(step.moe_layer_s),
    )
