"""What a plan says in words: why GPUs idle, and what was assumed."""

from collections.abc import Sequence

from costmodel.specs import Trace, Workload
from costmodel.support import supports
from moeplan.documents.wording import plural
from optimizer.fleet import Fleet
from optimizer.task import Task
from studies.pools import PoolSummary

UNCONFIRMED = "Unconfirmed:"
APART_NOTE = (
    "Expert GPUs need a research engine. They are timed with a CPU that runs ahead and, unless --a2a-library names "
    "another, a fused kernel like FastAFD's; over NICs, with transfers like StepMesh's."
)


def idle_reason(task: Task, fleet: Fleet) -> str | None:
    aim = "goodput" if task.promise.share else "throughput"
    used = {option.phase: option.gpus * count for option, count in zip(fleet.options, fleet.counts, strict=True)}
    reasons = []
    for supply in fleet.budget.supplies:
        budget = supply.gpus
        node = supply.node_gpus
        idle = budget - sum(used.get(phase, 0) for phase in supply.phases)
        spare = min(idle, budget % node) if budget > node else 0
        name = f" {supply.name}" if len(fleet.budget.supplies) > 1 else ""
        if spare:
            reasons.append(
                f"{budget:,}{name} is {plural(budget // node, 'node')} and {plural(budget % node, 'spare GPU')}"
            )
        if idle > spare:
            limits = " within the pins" if any(task.pins.values()) else ""
            reasons.append(f"{idle - spare:,}{name} GPUs hold no further instance that would raise {aim}{limits}")
    return "; ".join(reasons) or None


def assumptions(task: Task, pools: Sequence[PoolSummary], workload: Workload) -> list[str]:
    """The first note describes the requests, and the last one says that the figures are predicted."""
    system = task.systems[pools[0].phase]
    notes = [_requests_note(task, pools, workload), *describe_trace(task.traffic.trace)]
    notes += _balancing_notes(task, pools) + _engine_notes(task, pools) + _speculation_notes(task, pools)
    if any(pool.expert_gpus for pool in pools):
        notes.append(APART_NOTE)
    if system.model.caveat:
        notes.append(system.model.caveat)
    if system.profile.own_rows:
        notes.append(f"Calibrated on {plural(system.profile.own_rows, 'measurement')} of yours.")
    caution = max(pool.caution for pool in pools)
    if caution >= 1.01:
        notes.append(
            f"A pool is scored {1 - 1 / caution:.0%} slower, as its kind of layout has less evidence than others."
        )
    notes.append("Predicted, not measured. `moeplan replay` gives the percentiles at any rate.")
    return notes


def _requests_note(task: Task, pools: Sequence[PoolSummary], workload: Workload) -> str:
    system = task.systems[pools[0].phase]
    note = (
        f"{'Trace means' if task.traffic.trace else 'Requests'}: {workload.input_len:,.0f} tokens in "
        f"({workload.cache_hit:.1%} cached), {workload.output_len:,.0f} out. "
        f"{system.precision.experts.upper()} experts, {system.kv_dtype.upper()} KV cache."
    )
    multi_node = [pool for pool in pools if pool.gpus > task.systems[pool.phase].gpu.domain_gpus]
    if not multi_node:
        return note
    network: str = task.systems[multi_node[0].phase].gpu.network
    libraries = dict.fromkeys(str(pool.a2a_library) for pool in multi_node if pool.all_to_all)
    if libraries:
        network += f", with {' and '.join(libraries)}"
    return f"{note} Nodes talk over {network}."


def _speculation_notes(task: Task, pools: Sequence[PoolSummary]) -> list[str]:
    system = task.systems[pools[0].phase]
    method = "EAGLE-3" if system.model.draft_model else "MTP"
    notes = []
    drafting = next((pool for pool in pools if pool.draft_tokens and pool.accept_length), None)
    if drafting:
        source = "as given" if system.acceptance else "assumed; set --acceptance"
        notes.append(
            f"With {plural(drafting.draft_tokens, f'{method} token')}, the accept length is "
            f"{drafting.accept_length:.2f} tokens per step ({source})."
        )
    unpinned = [pool for pool in pools if pool.role.decodes and "draft_tokens" not in task.pins.get(pool.phase, {})]
    if any(pool.draft_tokens == system.engine.max_drafts for pool in unpinned):
        notes.append(f"The search stops at {system.engine.max_drafts} {method} tokens; to try more, pin draft_tokens.")
    if system.model.draft_model and drafting:
        notes.append("The draft model is assumed to be one dense layer, and is timed as one of the model's own.")
    return notes


def _balancing_notes(task: Task, pools: Sequence[PoolSummary]) -> list[str]:
    phases = dict.fromkeys(pool.phase for pool in pools)
    synthetic = [phase for phase in phases if not task.placers[phase].recorded]
    if not synthetic:
        return []
    subject = "Expert loads" if len(synthetic) == len(phases) else f"Expert loads for {' and '.join(synthetic)}"
    if any(pool.balancing == "placement" for pool in pools if pool.phase in synthetic):
        return [f"{subject} are synthetic: the figures assume a placement made from your own (--loads)."]
    return [f"{subject} are synthetic; give your own with --loads."]


def _engine_notes(task: Task, pools: Sequence[PoolSummary]) -> list[str]:
    """Notes on where the engine's table changed how a pool is scored, or does not vouch for it."""
    notes = []
    systems = [task.systems[pool.phase] for pool in pools]
    for pool, system in zip(pools, systems, strict=True):
        support = supports(system, pool.candidate(task.traffic.workload)).one()
        engine = system.engine.name
        if pool.ep > 1 and pool.balancing == "none":
            notes.append(f"{engine} {support.no_balancer}, so experts are scored in their checkpoint order.")
        if pool.ep > 1 and pool.balancing == "balancer":
            notes.append(f"{engine} {support.no_placement}, so experts are scored as its greedy balancer puts them.")
        if support.passed_over:
            notes.append(f"{engine} {support.passed_over}, so tokens are gathered instead.")
        if support.unconfirmed:
            notes.append(f"{UNCONFIRMED} {engine} {support.unconfirmed}.")
    if len({system.vendor for system in systems}) > 1:
        notes.append(f"{UNCONFIRMED} a KV transfer between NVIDIA and AMD GPUs.")
    return list(dict.fromkeys(notes))


def describe_trace(trace: Trace | None) -> list[str]:
    """What was read, if anything, for people to check against what they know of their traffic."""
    if trace is None:
        return []
    span_s = float(trace.arrival_s[-1])
    hits = "no cache hits"
    pace = f"over {span_s:,.1f} s, {_figure((len(trace) - 1) / span_s)} requests/s" if span_s else "all at once"
    if trace.blocks:
        share = trace.cached_len.sum() / trace.input_len.sum()
        hits = f"{share:.1%} cached if nothing is evicted, in blocks of {trace.blocks.tokens:,} tokens"
    mean = f"{trace.input_len.mean():,.0f} tokens in and {trace.output_len.mean():,.0f} out"
    return [f"The trace as read: {len(trace):,} requests {pace}; {hits}. The mean is {mean}."]


def _figure(rate: float) -> str:
    return f"{rate:,.2f}" if rate >= 1 else f"{rate:.3g}"
