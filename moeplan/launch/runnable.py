"""Checks a stored plan before it is launched, since it may have been edited, or made under older rules."""

from collections import Counter
from collections.abc import Iterator, Mapping

from constraints import Slo, batch_checks, layout_checks, pairing_fault, reasons
from costmodel.errors import InputError
from costmodel.layout import BATCH_FIELDS, FIELDS, LABELS
from costmodel.roles import DECODE, MODES, PREFILL, Phase
from costmodel.serving import estimate
from costmodel.specs import LEAST_MARGIN, Gpu
from costmodel.support import supports
from costmodel.system import System
from moeplan.documents.plan import PlanDocument
from studies.pools import PlannedPool

PLAN_AGAIN = "Run `moeplan optimize` again, with --pin for what you want changed."


def check_fleet(plan: PlanDocument, systems: Mapping[Phase, System]) -> None:
    for system in systems.values():
        if system.engine.vendor not in (None, system.vendor):
            raise InputError(f"{system.engine.name} does not run on {system.gpu.name}. Plan for another --engine.")
    for fault in _fleet_faults(plan, systems):
        raise InputError(f"the plan does not add up: {fault}. {PLAN_AGAIN}")
    if PREFILL in MODES[plan.mode] and (unpaired := pairing_fault(systems[PREFILL.phase], systems[DECODE.phase])):
        raise InputError(f"the plan would not start: {unpaired}")


def _fleet_faults(plan: PlanDocument, systems: Mapping[Phase, System]) -> Iterator[str]:
    roles, taken = {pool.role for pool in plan.pools}, Counter[tuple[int, int]]()
    if roles != set(MODES[plan.mode]) or any(role.phase not in systems for role in roles):
        yield f"it is {plan.mode}, but has pools for {' and '.join(sorted(map(str, roles)))}"
    for pool in plan.pools:
        gpu = systems[pool.phase].gpu
        yield from (f"the {pool.phase} pool {fault}" for fault in _pool_faults(pool, gpu))
        for nodes, first in zip(pool.nodes, pool.first_gpu, strict=True):
            taken.update((node, first + i) for node in nodes for i in range(min(pool.gpus, gpu.gpus_per_node)))
    [((node, number), times)] = taken.most_common(1)
    if times > 1:
        yield f"GPU {number} of node {node} is given to {times} instances"
    if len(taken) != plan.gpus.used:
        yield f"its pools have {len(taken):,} GPUs, but its figures are for {plan.gpus.used:,}"


def _pool_faults(pool: PlannedPool, gpu: Gpu) -> Iterator[str]:
    if not pool.instances == len(pool.nodes) == len(pool.first_gpu):
        yield f"has {pool.instances} instances, but nodes for {len(pool.nodes)} and first_gpu for {len(pool.first_gpu)}"
    if pool.dp * pool.attention_tp != pool.gpus:
        yield f"has {pool.gpus} GPUs, but dp × attention_tp is {pool.dp * pool.attention_tp}"
    for name in BATCH_FIELDS:
        if pool.role in FIELDS[name].roles and getattr(pool, name) is None:
            yield f"has no {name}"
    per_node, per_domain = min(pool.gpus, gpu.gpus_per_node), gpu.domain_gpus // gpu.gpus_per_node
    for nodes, first in zip(pool.nodes, pool.first_gpu, strict=True):
        if len(nodes) * per_node != pool.gpus or min(nodes) < 0:
            yield f"has {pool.gpus} GPUs in an instance, which do not fill its nodes {nodes!s:.60}"
        if not 0 <= first <= gpu.gpus_per_node - per_node:
            yield f"starts an instance at GPU {first}, where it does not fit a node of {gpu.gpus_per_node}"
        if pool.gpus <= gpu.domain_gpus and per_domain > 1 and max(nodes) - min(nodes) >= per_domain:
            yield f"spreads an instance over several NVLink domains, on the nodes {nodes!s:.60}"


def as_it_runs(plan: PlanDocument, pool: PlannedPool, system: System) -> tuple[PlannedPool, list[str]]:
    """The pool without the settings that the engine would refuse, and what that changed. Other faults are errors."""
    support, deepep = supports(system, pool.candidate(plan.workload)).one(), system.engine.deepep
    all_to_all, sets_sms = support.library.has_all_to_all, support.library.sets_sms and pool.role.prefills
    comm_sms = (pool.comm_sms or system.engine.usual_comm_sms) * sets_sms
    if deepep and deepep.queue_pairs and pool.ep > 8 and comm_sms > deepep.queue_pairs:
        comm_sms = max(comm_sms, 2 * deepep.queue_pairs)
    own = pool.replace(all_to_all=all_to_all, comm_sms=comm_sms, a2a_library=pool.a2a_library and support.library_name)
    own = own.replace(microbatches=1) if support.passed_over else own
    own = own.replace(redundant_experts=0) if support.balancing(system.recorded_loads) == "none" else own
    c, lenient = own.candidate(plan.workload), system.replace(memory_margin=min(system.memory_margin, LEAST_MARGIN))
    if broken := reasons(layout_checks(system, c), 1, 0):
        raise InputError(f"the {pool.phase} pool would not start ({broken}). {PLAN_AGAIN}")
    changes = [
        f"{name} {getattr(own, name)}"
        for name in ("all_to_all", "a2a_library", *LABELS)
        if getattr(own, name) != getattr(pool, name)
    ]
    notes = [f"The engine would refuse the pool as planned, so it gets {', '.join(changes)}."] * bool(changes)
    if too_large := reasons(batch_checks(lenient, c, estimate(system, c), Slo()), 1, 0):
        notes.append(f"The batch is too large ({too_large}).")
    return own, [f"{note} The plan's figures do not hold; plan again." for note in notes]
