"""A fleet as people read it: one Pool for each of its options."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, create_model

from constraints import Slo
from costmodel.candidates import Candidates
from costmodel.groups import balancing
from costmodel.layout import BATCH_FIELDS, FIELDS, Layout, LayoutField
from costmodel.prefix_cache import prefix_room
from costmodel.roles import ROLES, Phase, Role
from costmodel.serving import estimate
from costmodel.specs import GIB, Balancing, LibraryName, Spec, Workload
from optimizer.fleet import Fleet
from optimizer.option import Option, candidates_of

Cause = Literal["compute", "memory_bandwidth", "communication", "overhead"]


# Every stored plan has these, and front.csv starts with them in this order. Later fields need a default.
FORMAT_1_FIELDS = (
    *("phase", "instances", "gpus", "ep", "dp", "attention_tp", "redundant_experts", "node_limited", "all_to_all"),
    *("microbatches", "comm_sms", "draft_tokens", "accept_length", "batch_per_gpu", "tokens_per_gpu", "tok_s_per_gpu"),
    *("tpot_ms", "ttft_ms", "utilization", "packing", "imbalance", "memory_gib", "memory_limit_gib", "bottleneck"),
    "batch_limited_by",
)


class _Instances(Spec):
    phase: Phase
    instances: PositiveInt


def _stored(name: str, declared: LayoutField) -> Any:
    kinds = {int: Annotated[int, Field(ge=declared.least)], bool: bool, float: PositiveFloat | None}
    return kinds[declared.type], ... if name in FORMAT_1_FIELDS else declared.default


if TYPE_CHECKING:

    class _PoolLayout(_Instances, Layout[int, bool, float | None]): ...

else:
    _PoolLayout = create_model("_PoolLayout", __base__=_Instances, **{n: _stored(n, f) for n, f in FIELDS.items()})


class Pool(_PoolLayout):
    """Instances of one layout. All but `instances` describes one of them, and is None where it does not apply."""

    dp: PositiveInt
    all_to_all: bool
    accept_length: PositiveFloat | None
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
    a2a_library: LibraryName | None = None  # None only in plans from before it was recorded; likewise the next
    balancing: Balancing | None = None
    caution: float = 1.0  # how much it was slowed, as a kind of layout with less evidence than others
    host_gib_per_gpu: float = 0.0  # of host memory that holds prefixes; 0 where the plan counts on none

    @property
    def role(self) -> Role:
        return ROLES[self.phase]

    def candidate(self, workload: Workload) -> Candidates:
        """This instance for the cost model, as an array of one."""
        given = self.model_dump(include=set(Candidates.__dataclass_fields__), exclude_none=True)
        given["splits_prompts"] = self.role.sends_cache
        return Candidates(**{name: np.array([value]) for name, value in given.items()}).serving(workload)

    @property
    def stage_gpus(self) -> int:
        return self.gpus // self.pp

    @property
    def chunk(self) -> int:
        """Prompt tokens in one pass of an attention rank."""
        return round((self.tokens_per_gpu or 0) * self.stage_gpus / self.dp)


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
    """[fleet][pool]. The options of each phase are scored in one pass."""
    entries = [(option, slo) for fleet, slo in zip(fleets, slos, strict=True) for option in fleet.options]
    scored: dict[tuple[Option, Slo], dict[str, Any]] = {}
    for space in {option.space for option, _ in entries}:
        own = [(option, slo) for option, slo in entries if option.space is space]
        limits = replace(space.task.slo, tpot_s=np.array([slo.tpot_s for _, slo in own]))
        scored |= zip(own, _fields([option for option, _ in own], limits), strict=True)

    def pool(fleet: Fleet, option: Option, slo: Slo) -> Pool:
        """An option's own speed is the lower where its prefix cache caps it."""
        own = scored[option, slo]
        used = fleet.tok_s / fleet.phase_tok_s[option.phase] * min(1.0, option.tok_s_per_gpu / own["tok_s_per_gpu"])
        return Pool(instances=fleet.counts[option], utilization=used, **own)

    return [[pool(fleet, option, slo) for option in fleet.options] for fleet, slo in zip(fleets, slos, strict=True)]


def _fields(options: list[Option], slo: Slo) -> list[dict[str, Any]]:
    batcher, system = options[0].space.batcher, options[0].space.system
    layouts, batch = candidates_of(options), np.array([option.batch for option in options], float)
    e = estimate(system, c := batcher.with_batch(layouts, batch))
    columns: dict[str, Any] = {name: getattr(c, name) for name in (*FIELDS, "dp", "packing", "caution")}
    columns |= {name: None for name in BATCH_FIELDS if system.role not in FIELDS[name].roles}
    columns |= {
        "phase": system.phase,
        "all_to_all": e.step.work.groups.all_to_all,
        "a2a_library": e.step.work.groups.supports.each(lambda support: support.library_name),
        "balancing": balancing(system, c),
        "accept_length": c.accept_length if system.role.decodes else None,
        "tok_s_per_gpu": e.tok_s_per_gpu,
        "tpot_ms": e.tpot_s * 1e3 if system.role.decodes else None,
        "ttft_ms": e.ttft_s * 1e3 if system.role.prefills else None,
        "imbalance": e.step.work.imbalance,
        "memory_gib": e.memory.total / GIB,
        "memory_limit_gib": system.memory_limit_gib,
        "host_gib_per_gpu": prefix_room(system, c, e.memory).host_gib_per_gpu * system.role.prefills,
        "bottleneck": e.bottleneck(),
        "batch_limited_by": batcher.limited_by(layouts, batch, slo),
    }
    lists = [np.broadcast_to(column, len(options)).tolist() for column in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
