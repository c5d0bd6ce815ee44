"""A fleet as people read it: one Pool for each kind of instance."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from constraints.load import Slo
from costmodel.candidates import Candidates
from costmodel.roles import ROLES, Phase, Role
from costmodel.specs.base import Spec
from costmodel.specs.gpu import GIB
from costmodel.specs.workload import Workload
from optimizer.fleet.fleet import Fleet
from optimizer.sweep import Kind

Cause = Literal["compute", "memory_bandwidth", "communication", "overhead"]


class Pool(Spec):
    """Like instances. The fields after `instances` are for one of them, and are None where they do not apply."""

    phase: Phase
    instances: PositiveInt
    gpus: PositiveInt
    ep: PositiveInt
    dp: PositiveInt
    attention_tp: PositiveInt
    redundant_experts: NonNegativeInt
    node_limited: bool
    all_to_all: bool
    microbatches: PositiveInt
    comm_sms: NonNegativeInt
    draft_tokens: NonNegativeInt
    accept_length: PositiveFloat | None
    batch_per_gpu: PositiveFloat | None
    tokens_per_gpu: PositiveFloat | None
    tok_s_per_gpu: float
    tpot_ms: float | None
    ttft_ms: float | None
    utilization: float
    packing: float  # the placement's imbalance on the loads that it was made for
    imbalance: float  # the same with drift and one step's noise
    memory_gib: float
    memory_limit_gib: float
    bottleneck: Cause
    batch_limited_by: str

    @property
    def role(self) -> Role:
        return ROLES[self.phase]

    def candidate(self, workload: Workload) -> Candidates:
        """This instance for the cost model, as an array of one."""
        given = self.model_dump(include=set(Candidates.__dataclass_fields__), exclude_none=True)
        return Candidates(**{name: np.array([value]) for name, value in given.items()}).serving(workload)


class PlannedPool(Pool):
    """A pool of the chosen plan."""

    placement: str  # a file beside plan.json
    nodes: list[list[int]]  # [instance, node]; prefill's own GPUs come last
    first_gpu: list[int]  # [instance]: its first GPU on a node that it shares, else 0


class FrontPoint(Spec):
    tok_s: float
    tok_s_per_user: float
    tok_s_per_gpu: float
    tok_s_low: float
    tok_s_high: float
    pools: list[Pool]


def pool_names(phases: Sequence[Phase]) -> list[str]:
    """What each pool's files are called: its phase, with a number from the phase's second pool on."""
    numbers = [phases[: i + 1].count(phase) for i, phase in enumerate(phases)]
    return [phase if number == 1 else f"{phase}-{number}" for phase, number in zip(phases, numbers, strict=True)]


def describe(fleets: Sequence[Fleet], slos: Sequence[Slo]) -> list[list[Pool]]:
    """[fleet][pool]. Each sweep's instances are scored in one pass."""
    entries = [(kind, slo) for fleet, slo in zip(fleets, slos, strict=True) for kind, _ in fleet.groups]
    fields: dict[int, dict[str, Any]] = {}
    for sweep in {kind.sweep for kind, _ in entries}:
        members = [i for i, (kind, _) in enumerate(entries) if kind.sweep is sweep]
        slo = Slo(np.array([entries[i][1].tpot_s for i in members]), sweep.task.slo.ttft_s)
        fields |= zip(members, _fields([entries[i][0] for i in members], slo), strict=True)
    ordered = (fields[i] for i in range(len(entries)))
    return [
        [
            Pool(instances=count, utilization=fleet.tok_s / fleet.phase_tok_s[kind.sweep.phase], **next(ordered))
            for kind, count in fleet.groups
        ]
        for fleet in fleets
    ]


def _fields(kinds: list[Kind], slo: Slo) -> list[dict[str, Any]]:
    sweep = kinds[0].sweep
    layouts, steps = sweep.placed([kind.row for kind in kinds]), np.array([kind.steps for kind in kinds])
    c, (e, _) = sweep.loader.loaded(layouts, steps), sweep.loader.score(layouts, steps, slo)
    prefills, decodes = sweep.phase != "decode", sweep.phase != "prefill"
    columns: dict[str, Any] = {name: getattr(c, name) for name in Pool.model_fields if hasattr(c, name)} | {
        "phase": sweep.phase,
        "all_to_all": e.step.work.all_to_all,
        "accept_length": c.accept_length if decodes else None,
        "batch_per_gpu": c.batch_per_gpu if decodes else None,
        "tokens_per_gpu": c.tokens_per_gpu if prefills else None,
        "tok_s_per_gpu": e.tok_s_per_gpu,
        "tpot_ms": e.tpot_s * 1e3 if decodes else None,
        "ttft_ms": e.ttft_s * 1e3 if prefills else None,
        "imbalance": e.step.work.imbalance,
        "memory_gib": e.memory.total / GIB,
        "memory_limit_gib": sweep.system.gpu.memory_limit_gib,
        "bottleneck": e.step.bottleneck(),
        "batch_limited_by": sweep.loader.limited_by(layouts, steps, slo),
    }
    lists = [np.broadcast_to(column, len(kinds)).tolist() for column in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def tok_s_without_a_node(fleet: Fleet) -> float:
    """What is left when the node that hurts most fails, and with it every instance that uses it."""
    on_node: dict[int, Counter[Kind]] = {}
    for (kind, _), seats in zip(fleet.groups, fleet.seats, strict=True):
        for seat in seats:
            on_node.setdefault(seat.nodes[0], Counter())[kind] += 1
    losses = {frozenset(lost.items()): lost for lost in on_node.values()}
    return min(fleet.without(lost).tok_s for lost in losses.values())
