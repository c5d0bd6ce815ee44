"""A fleet as a plan stores it and people read it: one summary for each of its pools."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, create_model

from costmodel.candidates import Candidates
from costmodel.delivery import Delivery
from costmodel.deployment import Pool
from costmodel.groups import balancing
from costmodel.layout import BATCH_FIELDS, FIELDS, Layout, LayoutField
from costmodel.prefix_cache import prefix_room
from costmodel.roles import ROLES, Phase, Role
from costmodel.serving import estimate
from costmodel.specs import GIB, Balancing, LibraryName, Spec, Workload
from costmodel.system import System
from optimizer.fleet import Fleet
from optimizer.option import Option, candidates_of, instances_of, slos_of

Cause = Literal["compute", "memory_bandwidth", "communication", "overhead"]


class _Instances(Spec):
    phase: Phase
    instances: PositiveInt


def _stored(declared: LayoutField) -> Any:
    kinds = {int: Annotated[int, Field(ge=declared.least)], bool: bool, float: PositiveFloat | None}
    required = declared.default is None or declared.type is float
    return kinds[declared.type], ... if required else declared.default


if TYPE_CHECKING:

    class _PoolLayout(_Instances, Layout[int, bool, float | None]): ...

else:
    _PoolLayout = create_model("_PoolLayout", __base__=_Instances, **{n: _stored(f) for n, f in FIELDS.items()})


class PoolSummary(_PoolLayout):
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
    a2a_library: LibraryName | None = None
    balancing: Balancing | None = None
    pace: float = 1.0  # how much it was slowed, to an ordinary cluster
    caution: float = 1.0  # how much it was slowed, as a kind of layout with less evidence than others
    host_gib_per_gpu: float = 0.0  # host memory that holds prefixes; 0 where the plan counts on none

    @property
    def role(self) -> Role:
        return ROLES[self.phase]

    @property
    def instance(self) -> Candidates:
        given = self.model_dump(include=set(Candidates.__dataclass_fields__), exclude_none=True)
        return Candidates(**given, splits_prompts=self.role.sends_cache)

    def candidate(self, workload: Workload) -> Candidates:
        """This instance for the cost model, as an array of one."""
        return Candidates.stacked([self.instance.serving(workload)])

    @property
    def stage_gpus(self) -> int:
        return self.gpus // self.pp

    @property
    def chunk(self) -> int:
        """Prompt tokens in one pass of an attention rank."""
        return round((self.tokens_per_gpu or 0) * self.stage_gpus / self.dp)


class MeasuredPool(Spec):
    """The run of a pool's layout that is nearest to the pool's batch; the median, if there are several such."""

    benchmark: int
    covers_batch: bool  # the pool's batch lies among those that were measured
    batch_per_gpu: float | None
    tokens_per_gpu: float | None
    tok_s_per_gpu: float | None
    tpot_ms: float | None
    ttft_ms: float | None


class PlannedPool(PoolSummary):
    """A pool of the chosen plan."""

    placement: str  # a file beside plan.json
    nodes: list[list[int]]  # [instance, node]; prefill's own GPUs come last
    first_gpu: list[int]  # [instance]: its first GPU on a node that it shares, else 0
    measured: MeasuredPool | None = None  # None where its figures are only predicted

    def pool(self, system: System) -> Pool:
        instances_by_node = Counter(nodes[0] for nodes in self.nodes if nodes)
        return Pool(system, self.instance, self.instances, Counter(instances_by_node.values()))


class FrontPoint(Spec):
    tok_s: float
    tok_s_per_user: float
    tok_s_per_gpu: float
    tok_s_low: float
    tok_s_high: float
    pools: list[PoolSummary]


def pool_names(phases: Sequence[Phase]) -> list[str]:
    """What each pool's files are called: its phase, with a number from the phase's second pool on."""
    numbers = [phases[: i + 1].count(phase) for i, phase in enumerate(phases)]
    return [phase if number == 1 else f"{phase}-{number}" for phase, number in zip(phases, numbers, strict=True)]


def describe(fleets: Sequence[Fleet], deliveries: Sequence[Delivery]) -> list[list[PoolSummary]]:
    """A summary of each pool: [fleet][pool]. The options of each phase are scored in one pass."""
    served = defaultdict(list)
    for fleet, delivery in zip(fleets, deliveries, strict=True):
        for option in fleet.options:
            served[option.phase].append((option, delivery.workload))
    fields = {phase: iter(_fields(*zip(*pairs, strict=True))) for phase, pairs in served.items()}

    def summary(option: Option, count: int, delivery: Delivery) -> PoolSummary:
        pool_fields = next(fields[option.phase])
        tokens = delivery.workload.output_len if option.space.system.role.decodes else delivery.workload.new_len
        used = delivery.requests_per_s * tokens / (count * option.gpus * pool_fields["tok_s_per_gpu"])
        return PoolSummary(instances=count, utilization=min(used, 1.0), **pool_fields)

    return [
        [summary(option, count, delivery) for option, count in zip(fleet.options, fleet.counts, strict=True)]
        for fleet, delivery in zip(fleets, deliveries, strict=True)
    ]


def _fields(options: Sequence[Option], workloads: Sequence[Workload]) -> list[dict[str, Any]]:
    space = options[0].space
    system = options[0].space.system
    instances = instances_of(options)
    c = Candidates.stacked([instances.single(i).serving(workload) for i, workload in enumerate(workloads)])
    e = estimate(system, c)
    batch = np.array([option.batch for option in options], float)
    limits = space.batcher_with_hits.limited_by(candidates_of(options), batch, slos_of(options))
    columns: dict[str, Any] = {name: getattr(c, name) for name in (*FIELDS, "dp", "packing", "pace", "caution")}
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
        "batch_limited_by": ["attain" if option.cuts else limit for option, limit in zip(options, limits, strict=True)],
    }
    lists = [np.broadcast_to(column, len(options)).tolist() for column in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
