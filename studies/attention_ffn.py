"""Whether giving the experts GPUs of their own beats the best ordinary plan, and why."""

from dataclasses import replace
from typing import Self

from costmodel.arrays import one
from costmodel.serving import estimate
from costmodel.specs import Spec
from optimizer.fleet import Preference
from optimizer.goal import Goal
from optimizer.search import Search
from studies.pools import PoolSummary, describe
from studies.rivals import Rival, Rivals


class Factors(Spec):
    """How the two fleets' decoding pools compare. The first three multiply to the ratio of their output per GPU."""

    batch: float  # requests on an attention GPU, over those on an ordinary one
    speed: float  # the ratio of one request's speeds
    attention_share: float  # the share of the instance's GPUs that run attention
    binds: str  # the busiest side: attention, transfers or experts
    idle: float  # share of a layer for which the less busy group of GPUs waits


class AttentionFfn(Spec):
    """The best fleet of each kind in the plan's budget, after any lost nodes. None where a kind has no fleet."""

    tok_s: float | None
    ordinary_tok_s: float | None
    gain: float | None
    ordinary_ahead_tok_s: float | None = None  # if its CPU ran ahead too, as is assumed with expert GPUs
    fused_kernel: bool
    pools: list[PoolSummary]
    factors: Factors | None

    @classmethod
    def of(cls, rivals: Rivals) -> Self:
        """Both kinds are at their peak, so that what one gives up to be dependable is not the other's gain."""
        peak = Goal(rivals.goal.budget, Preference(lost_nodes=rivals.goal.lost_nodes))
        rivals = replace(rivals, goal=peak, chosen=None)
        apart = rivals.best(lambda way: way.has_expert_gpus)
        ordinary = rivals.best(lambda way: not way.has_expert_gpus)
        ahead = _running_ahead(rivals) if apart and ordinary else None
        return cls(
            tok_s=apart.surviving_tok_s if apart else None,
            ordinary_tok_s=ordinary.surviving_tok_s if ordinary else None,
            gain=apart.surviving_tok_s / ordinary.surviving_tok_s - 1 if apart and ordinary else None,
            ordinary_ahead_tok_s=ahead.surviving_tok_s if ahead else None,
            fused_kernel=rivals.search.task.systems["decode"].fuses_m_to_n,
            pools=_pools(apart) if apart else [],
            factors=_factors(apart, _pools(ordinary)[-1]) if apart and ordinary else None,
        )


def _running_ahead(rivals: Rivals) -> Rival | None:
    """The best ordinary fleet without the CPU overhead that only it is charged."""
    task = rivals.search.task
    systems = {phase: system.replace(runs_ahead=True) for phase, system in task.systems.items()}
    pins = {
        phase: {field: values for field, values in phase_pins.items() if field != "expert_gpus"}
        for phase, phase_pins in task.pins.items()
    }
    search = Search.start(replace(task, systems=systems, pins=pins, attention_ffn=False)).at_full_load()
    return replace(rivals, search=search).best(lambda way: True)


def _pools(rival: Rival) -> list[PoolSummary]:
    return describe([rival.fleet], [rival.delivery])[0]


def _factors(rival: Rival, ordinary: PoolSummary) -> Factors:
    apart = _pools(rival)[-1]
    step = estimate(rival.fleet.options[-1].space.system, apart.candidate(rival.delivery.workload)).step
    share = 1 - apart.expert_gpus / apart.gpus
    sides_s = {side: one(side_s) for side, side_s in step.sides_s.items()}
    batch = (apart.batch_per_gpu or 0) / share / (ordinary.batch_per_gpu or 1)
    return Factors(
        batch=batch,
        speed=apart.tok_s_per_gpu / ordinary.tok_s_per_gpu / batch / share,
        attention_share=share,
        binds=max(sides_s, key=sides_s.__getitem__),
        idle=1 - apart.microbatches * min(sides_s["attention"], sides_s["experts"]) / one(step.moe_layer_s),
    )
