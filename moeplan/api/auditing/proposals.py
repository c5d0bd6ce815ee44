"""The fleets that a running deployment could become: one setting away, or with any layout on its GPUs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from costmodel.deployment import Deployment
from costmodel.layout import FIELDS
from costmodel.roles import ROLES, Phase
from costmodel.specs import Workload
from moeplan.api.auditing.workbench import Variant, Workbench
from moeplan.api.plan import Plan
from moeplan.api.precision import RISKS, lower_precisions
from moeplan.documents import tasks
from studies.advice import LEAST_GAIN
from studies.pools import PoolSummary

BEST_FOLDER = "best"
BATCH_LIMIT = "the batch limit"
FOLLOWING = ("node_limited", "comm_sms")  # they follow from how the experts are spread
USUAL_SLO = "20tps"
USUAL_TPOT_S = 0.05


class Setting(NamedTuple):
    name: str
    fields: tuple[str, ...]  # the fields of a pool that make up the setting
    following: tuple[str, ...] = ()  # the fields that may have to change with it
    system: Mapping[str, Any] = {}


SETTINGS = (
    Setting("DP attention", ("attention_tp",), FOLLOWING),
    Setting("expert parallelism", ("ep",), FOLLOWING),
    Setting("the all-to-all", ("a2a_library",), ("ep", *FOLLOWING), {"a2a_library": None}),
    Setting("MTP", ("draft_tokens",)),
    Setting("two-batch overlap", ("microbatches",), ("comm_sms",)),
    Setting("expert balancing", ("balancing", "redundant_experts"), ("node_limited",), {"balancing": None}),
    Setting("the size of an instance", ("gpus",), ("instances", "ep", "attention_tp", "redundant_experts", *FOLLOWING)),
    Setting("the prefill chunk", ("tokens_per_gpu",)),
)


class Proposal(NamedTuple):
    change: str
    options: str
    deployment: Deployment
    workload: Workload
    pools: Sequence[PoolSummary]
    tok_s: float
    batch_alone_tok_s: float = 0.0  # what a new batch limit gives without the change
    price: str = ""  # what the user gives up for it

    @classmethod
    def of(cls, variant: Variant, change: str, options: str, batch_alone_tok_s: float = 0.0, price: str = "") -> Self:
        delivery = variant.delivery
        deployment = variant.fleet.deployment
        return cls(
            change, options, deployment, delivery.workload, variant.pools, delivery.tok_s, batch_alone_tok_s, price
        )


def single_changes(bench: Workbench) -> Iterator[Proposal]:
    """The changes of one setting. Each also gets the batch limit that suits it, so it must beat that limit alone."""
    for phase in bench.pools:
        yield from _changes_in_pool(bench, phase)
    every_batch = dict.fromkeys(bench.pools, ())
    batch_alone = _with_new_batch_limits(bench)
    counts = dict.fromkeys(bench.pools, ("instances",))
    if len(bench.pools) > 1:
        variant = _if_better(bench.best_with(counts), batch_alone)
        if variant:
            yield Proposal.of(variant, "the ratio of prefill to decode", _pins(variant, counts), batch_alone)
    for name, dtype in lower_precisions(bench.problem).items():
        if variant := _if_better(bench.best_with(every_batch, **{name: dtype}), batch_alone):
            change = f"{dtype.upper()} {'KV cache' if name == 'kv_dtype' else 'experts'}"
            yield Proposal.of(variant, change, f"--{name.replace('_', '-')} {dtype}", batch_alone, RISKS[name])


def prefix_caching(bench: Workbench, with_cache: Workbench) -> Iterator[Proposal]:
    batch_alone = _with_new_batch_limits(bench)
    cached = with_cache.with_hits_that_fit().best_with(dict.fromkeys(bench.pools, ()))
    if variant := _if_better(cached, batch_alone):
        yield Proposal.of(
            variant, "the prefix cache", f"--cache-hit {variant.delivery.workload.cache_hit:.3g}", batch_alone
        )


def _with_new_batch_limits(bench: Workbench) -> float:
    """The tok/s of the running layouts, at the batch limits that suit them."""
    return max(_tok_s(bench.best_with(dict.fromkeys(bench.pools, ()))), _tok_s(bench.today))


def _changes_in_pool(bench: Workbench, phase: Phase) -> Iterator[Proposal]:
    role = ROLES[phase]
    in_pool = f" in {phase}" if len(bench.pools) > 1 else ""
    refitted = _if_better(bench.best_with({phase: ()}), _tok_s(bench.today))
    if refitted:
        name = BATCH_LIMIT + in_pool if role.decodes else "the prefill chunk"
        yield Proposal.of(refitted, name, _pins(refitted, {phase: [role.batch_field]}))
    batch_alone = _tok_s(refitted or bench.today)
    for setting in SETTINGS:
        declared = FIELDS.get(setting.fields[0])
        if declared and (role not in declared.roles or setting.fields[0] == role.batch_field):
            continue
        freed = (*setting.fields, *setting.following)
        variant = _if_better(bench.best_with({phase: freed}, **setting.system), batch_alone)
        if variant and bench.full and _values(variant, phase, setting) != _values(bench.full, phase, setting):
            pinned = [name for name in freed if name not in (*FOLLOWING, *setting.system)]
            yield Proposal.of(variant, setting.name + in_pool, _pins(variant, {phase: pinned}), batch_alone)


def at_a_usual_speed(bench: Workbench) -> Iterator[Proposal]:
    """A higher batch limit, for a user who gave no SLO and whose deployment answers far faster than a usual one."""
    if not bench.today or not 0 < bench.today.delivery.tpot_s < USUAL_TPOT_S:
        return
    slower = bench.with_tpot(USUAL_TPOT_S).best_with(dict.fromkeys(bench.pools, ()))
    if variant := _if_better(slower, _tok_s(bench.today)):
        speeds = (f"{1 / compared.delivery.tpot_s:.3g}" for compared in (variant, bench.today))
        price = "When it is full, each user then gets {} tok/s, not {}.".format(*speeds)
        yield Proposal.of(variant, "a higher batch limit", f"--slo {USUAL_SLO}", price=price)


def whole_plans(bench: Workbench, best: Plan | None) -> Iterator[Proposal]:
    """The best plan; or, for a deployment that has only one of its two phases, the best layout for that phase."""
    if best:
        deployment = best.deployment(tasks.systems(best.problem, best.workload))
        change = f"the best plan on {best.gpus.budget:,} GPUs"
        options = f"--config {BEST_FOLDER}/plan.json"
        yield Proposal(change, options, deployment, best.workload, best.pools, best.tok_s)
        return
    everything = dict.fromkeys(bench.pools, (*FIELDS, "instances"))
    if variant := bench.best_with(everything, a2a_library=None, balancing=None):
        sizes = dict.fromkeys(bench.pools, ("gpus", "ep", "attention_tp"))
        yield Proposal.of(variant, "the best layout on the same GPUs", _pins(variant, sizes))


def _tok_s(variant: Variant | None) -> float:
    return variant.delivery.tok_s if variant else 0.0


def _if_better(variant: Variant | None, tok_s: float) -> Variant | None:
    return variant if _tok_s(variant) > (1 + LEAST_GAIN) * tok_s else None


def _values(variant: Variant, phase: Phase, setting: Setting) -> list[object]:
    return [getattr(pool, name) for pool in variant.pools if pool.phase == phase for name in setting.fields]


def _pins(variant: Variant, fields: Mapping[Phase, Sequence[str]]) -> str:
    named = ((pool, name) for pool in variant.pools for name in fields.get(pool.phase, ()))
    return " ".join(f"--pin {pool.phase}.{name}={getattr(pool, name):g}" for pool, name in named)
