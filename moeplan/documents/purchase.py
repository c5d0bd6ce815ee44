"""What has to be bought for a plan: whole nodes, or whole racks where GPUs are sold so."""

from typing import NamedTuple, Self

from costmodel.roles import DECODE, PREFILL, Phase
from costmodel.specs import Gpu, Spec
from moeplan.documents.plan import PlanDocument
from studies.pools import PlannedPool


class Lot(NamedTuple):
    """The GPUs of one kind. A unit is an NVLink domain, which is a node or a rack."""

    gpu: Gpu
    units: int
    used_gpus: int
    price: float  # of a GPU for an hour; 0 if none is given

    @property
    def gpus(self) -> int:
        return self.units * self.gpu.domain_gpus

    @property
    def nodes(self) -> int:
        return self.gpus // self.gpu.gpus_per_node

    @property
    def racks(self) -> int:
        return self.units if self.gpu.domain_gpus > self.gpu.gpus_per_node else 0


def lots(plan: PlanDocument) -> list[Lot]:
    """The lots that hold the nodes of the plan's instances: one, or two where prefill has its own kind of GPU."""
    problem = plan.problem
    by_kind: dict[Phase, list[PlannedPool]] = {}
    for pool in plan.pools:
        has_own_gpus = problem.prefill_gpu and pool.role.sends_cache
        by_kind.setdefault(PREFILL.phase if has_own_gpus else DECODE.phase, []).append(pool)
    return [_lot(pools, problem.gpu_spec(phase), problem.price_of(phase)) for phase, pools in by_kind.items()]


def _lot(pools: list[PlannedPool], gpu: Gpu, price: float) -> Lot:
    nodes = {node for pool in pools for instance in pool.nodes for node in instance}
    first = min(nodes)
    nodes_per_unit = gpu.domain_gpus // gpu.gpus_per_node
    units = {(node - first) // nodes_per_unit for node in nodes}
    return Lot(gpu, len(units), sum(pool.instances * pool.gpus for pool in pools), price)


class Purchase(Spec):
    gpus: int
    nodes: int  # counts the nodes in racks too
    racks: int | None  # None for GPUs that are sold by the node
    cost_per_hour: float | None
    cost_per_million_tokens: float | None  # at the plan's tok_s, or at its goodput

    @classmethod
    def of(cls, plan: PlanDocument) -> Self:
        bought = lots(plan)
        hourly = sum(lot.gpus * lot.price for lot in bought) or None
        tok_s = plan.goodput.tok_s if plan.goodput else plan.tok_s
        return cls(
            gpus=sum(lot.gpus for lot in bought),
            nodes=sum(lot.nodes for lot in bought),
            racks=sum(lot.racks for lot in bought) or None,
            cost_per_hour=hourly,
            cost_per_million_tokens=None if hourly is None else hourly / (tok_s * 3600) * 1e6,
        )


def purchase_text(plan: PlanDocument) -> str:
    """The GPUs to buy, such as `144 (2 racks)`."""
    bought = lots(plan)
    units = [f"{lot.units:,} {'rack' if lot.racks else 'node'}{'s' if lot.units > 1 else ''}" for lot in bought]
    return f"{sum(lot.gpus for lot in bought):,} ({' + '.join(units)})"
