"""Checks a stored plan before it is launched, since it may have been edited, or made under older rules."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

from constraints import Slo, attention_tp_checks, batch_checks, layout_checks, pairing_checks, pairing_fault, reasons
from costmodel.arrays import one
from costmodel.candidates import Candidates
from costmodel.errors import InputError
from costmodel.groups import balancing
from costmodel.layout import FIELDS, LABELS
from costmodel.roles import DECODE, MODES, PREFILL, Phase
from costmodel.serving import estimate
from costmodel.specs import LEAST_MARGIN, Gpu, Workload
from costmodel.support import supports
from costmodel.system import System
from moeplan.documents.plan import PlanDocument
from optimizer.max_batch import Batcher
from studies.pools import PlannedPool

PLAN_AGAIN = "Run `moeplan optimize` again, with --pin for what you want changed."
NO_ENGINE_FOR_EXPERT_GPUS = (
    "the plan has attention and experts on separate GPUs, which no release of SGLang, vLLM or TensorRT-LLM runs, so "
    "nothing was written. FastAFD (hao-ai-lab/FastAFD, on GB200) and the experimental vllm-project/afd-plugin (vLLM "
    "0.26.0, DeepSeek models) do; take the sizes from the plan. For launch files, plan without --attention-ffn."
)
SAME_FIGURE = 0.02  # a stored throughput still holds if the model gives it again within this share


def check_fleet(plan: PlanDocument, systems: Mapping[Phase, System]) -> None:
    if any(pool.expert_gpus for pool in plan.pools):
        raise InputError(NO_ENGINE_FOR_EXPERT_GPUS)
    for system in systems.values():
        if system.engine.vendor not in (None, system.vendor):
            raise InputError(f"{system.engine.name} does not run on {system.gpu.name}. Plan for another --engine.")
    if fault := next(_fleet_faults(plan, systems), None):
        raise InputError(f"the plan does not add up: {fault}. {PLAN_AGAIN}")
    if PREFILL in MODES[plan.mode]:
        unpaired = pairing_fault(systems[PREFILL.phase], systems[DECODE.phase])
        if unpaired:
            raise InputError(f"the plan would not start: {unpaired}")
    for sender, receiver in itertools.product(plan.pools, repeat=2):
        if sender.role.sends_cache and receiver.role.receives_cache:
            sending = sender.candidate(plan.workload)
            receiving = receiver.candidate(plan.workload)
            prefill = systems[sender.phase]
            checks = pairing_checks(prefill, sending, systems[receiver.phase], receiving)
            checks = [*checks, *attention_tp_checks(prefill, sending, receiving.attention_tp)]
            if broken := reasons(checks, 1, 0):
                raise InputError(f"the plan would not start ({broken}). {PLAN_AGAIN}")


def _fleet_faults(plan: PlanDocument, systems: Mapping[Phase, System]) -> Iterator[str]:
    roles = {pool.role for pool in plan.pools}
    taken: Counter[tuple[int, int]] = Counter()
    if roles != set(MODES[plan.mode]) or any(role.phase not in systems for role in roles):
        yield f"it is {plan.mode}, but has pools for {' and '.join(sorted(map(str, roles)))}"
    if plan.workload.longest < (1 - 1e-9) * (plan.workload.input_len + plan.workload.output_len):
        yield f"its longest request, of {plan.workload.longest:,.0f} tokens, is shorter than the mean one"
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
    in_ranks = pool.pp * pool.dp * pool.attention_tp * (pool.cp if pool.role.sends_cache else 1)
    if in_ranks != pool.gpus:
        yield f"has {pool.gpus} GPUs, but its attention ranks have {in_ranks}"
    for name, field in FIELDS.items():
        value = getattr(pool, name)
        if value is None and pool.role in field.roles:
            yield f"has no {name}"
        elif (value or 0) > field.most:
            yield f"has {name} {value:,.0f}, and the most is {field.most:,}"
    per_node = min(pool.gpus, gpu.gpus_per_node)
    per_domain = gpu.domain_gpus // gpu.gpus_per_node
    for nodes, first in zip(pool.nodes, pool.first_gpu, strict=True):
        if len(nodes) * per_node != pool.gpus or min(nodes) < 0:
            yield f"has {pool.gpus} GPUs in an instance, which do not fill its nodes {nodes!s:.60}"
        if not 0 <= first <= gpu.gpus_per_node - per_node:
            yield f"starts an instance at GPU {first}, where it does not fit a node of {gpu.gpus_per_node}"
        if pool.gpus <= gpu.domain_gpus and per_domain > 1 and max(nodes) - min(nodes) >= per_domain:
            yield f"spreads an instance over several NVLink domains, on the nodes {nodes!s:.60}"


def as_it_runs(plan: PlanDocument, pool: PlannedPool, system: System) -> tuple[PlannedPool, list[str]]:
    """The pool without what the engine would refuse, and why its figures do not hold. Other faults are errors."""
    runnable = _without_refused_settings(pool, plan.workload, system)
    notes = []
    candidate = runnable.candidate(plan.workload)
    if broken := reasons(layout_checks(system, candidate), 1, 0):
        raise InputError(f"the {pool.phase} pool would not start ({broken}). {PLAN_AGAIN}")
    settings = ("all_to_all", "a2a_library", "host_gib_per_gpu", *LABELS)
    changes = [
        f"{name} {getattr(runnable, name)}" for name in settings if getattr(runnable, name) != getattr(pool, name)
    ]
    if changes:
        notes.append(f"The engine would refuse the pool as planned, so it gets {', '.join(changes)}.")
    if runnable.ep > 1 and balancing(system, candidate) == "none" and pool.balancing != "none":
        notes.append("The pool was planned with balanced experts, and the engine cannot balance them.")

    lenient = system.replace(memory_margin=min(system.memory_margin, LEAST_MARGIN))
    predicted = estimate(system, candidate)
    field = runnable.role.batch_field
    tok_s_per_gpu = one(predicted.tok_s_per_gpu)
    is_as_fast = abs(tok_s_per_gpu - pool.tok_s_per_gpu) <= SAME_FIGURE * pool.tok_s_per_gpu
    changes_only_library = len(notes) == 1 and changes == [f"a2a_library {runnable.a2a_library}"]
    if too_large := reasons(batch_checks(lenient, candidate, predicted, Slo()), 1, 0):
        batch = _largest_batch(system, candidate) or _largest_batch(lenient, candidate)
        if not batch:
            raise InputError(f"the {pool.phase} pool would not start at any batch ({too_large}). {PLAN_AGAIN}")
        runnable = runnable.replace(**{field: min(batch, getattr(runnable, field))})
        notes.append(f"The batch is too large ({too_large}), so it gets {field} {getattr(runnable, field):g}.")
    elif is_as_fast and changes_only_library:
        return runnable, [
            f"This release of the engine does not run {pool.a2a_library} here, so the pool gets "
            f"{runnable.a2a_library}, which is predicted to be as fast."
        ]
    elif not (notes or is_as_fast):
        notes.append(
            f"The pool is now predicted at {tok_s_per_gpu:,.0f} tok/s per GPU, not {pool.tok_s_per_gpu:,.0f}: "
            "the plan was edited, or made by another release or for another engine version."
        )
    return runnable, [f"{note} The plan's figures do not hold; plan again." for note in notes]


def _without_refused_settings(pool: PlannedPool, workload: Workload, system: System) -> PlannedPool:
    support = supports(system, pool.candidate(workload)).one()
    deepep = system.engine.deepep
    comm_sms = 0
    if support.library.sets_sms and pool.role.prefills:
        comm_sms = pool.comm_sms or system.engine.usual_comm_sms
    if deepep and deepep.queue_pairs and pool.ep > 8 and comm_sms > deepep.queue_pairs:
        comm_sms = max(comm_sms, 2 * deepep.queue_pairs)
    pool = pool.replace(
        all_to_all=support.library.has_all_to_all,
        comm_sms=comm_sms,
        a2a_library=support.library_name if pool.a2a_library else None,
    )
    if support.no_host_cache:
        pool = pool.replace(host_gib_per_gpu=0.0)
    if support.passed_over:
        pool = pool.replace(microbatches=1)
    if support.balancing(system.recorded_loads) == "none":
        pool = pool.replace(redundant_experts=0)
    return pool


def _largest_batch(system: System, c: Candidates) -> float:
    """The largest batch per GPU that fits, whatever the SLOs; 0 if none does."""
    batcher = Batcher(system)
    return one(batcher.with_batch(c, batcher.max_batch(c, Slo())[0]).column(system.role.batch_field))
