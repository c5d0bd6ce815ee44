"""What a plan says in words: why GPUs idle, and what was assumed."""

from collections.abc import Sequence

from costmodel.specs import Trace, Workload
from costmodel.support import supports
from optimizer.fleet import Fleet
from optimizer.task import Task
from studies.pools import PoolSummary

APART_NOTE = (
    "Expert GPUs need a research engine. They are timed with a CPU that runs ahead and, unless --a2a-library names "
    "another, a fused kernel like FastAFD's; over NICs, with transfers like StepMesh's."
)


def idle_reason(task: Task, fleet: Fleet) -> str | None:
    aim = "goodput" if task.promise.share else "throughput"
    used = {option.phase: option.gpus * count for option, count in zip(fleet.options, fleet.counts, strict=True)}
    reasons = []
    for supply in fleet.budget.supplies:
        budget, node = supply.gpus, supply.node_gpus
        idle = budget - sum(used.get(phase, 0) for phase in supply.phases)
        spare = min(idle, budget % node) if budget > node else 0
        name = f" {supply.name}" if len(fleet.budget.supplies) > 1 else ""
        if spare:
            reasons.append(
                f"{budget:,}{name} is {_plural(budget // node, 'node')} and {_plural(budget % node, 'spare GPU')}"
            )
        if idle > spare:
            limits = " within the pins" * any(task.pins.values())
            reasons.append(f"{idle - spare:,}{name} GPUs hold no further instance that would raise {aim}{limits}")
    return "; ".join(reasons) or None


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def assumptions(task: Task, pools: Sequence[PoolSummary], w: Workload) -> list[str]:
    """The first is of the requests, and the last of all the figures."""
    system, trace = task.systems[pools[0].phase], task.traffic.trace
    notes = [
        f"{'Trace means' if trace else 'Requests'}: {w.input_len:,.0f} tokens in ({w.cache_hit:.1%} cached), "
        f"{w.output_len:,.0f} out. {system.precision.experts.upper()} experts, {system.kv_dtype.upper()} KV cache."
    ]
    if crossing := [pool for pool in pools if pool.gpus > task.systems[pool.phase].gpu.domain_gpus]:
        libraries = " and ".join(dict.fromkeys(str(pool.a2a_library) for pool in crossing if pool.all_to_all))
        notes[0] += (
            f" Nodes talk over {task.systems[crossing[0].phase].gpu.network}{f', with {libraries}' * bool(libraries)}."
        )
    notes += describe_trace(trace)
    notes += _balancing_notes(task, pools) + _engine_notes(task, pools)
    if drafting := next((pool for pool in pools if pool.draft_tokens and pool.accept_length), None):
        source = "as given" if system.acceptance else "assumed; set --acceptance"
        notes.append(
            f"With {_plural(drafting.draft_tokens, 'draft')}, a step yields {drafting.accept_length:.2f} tokens "
            f"({source})."
        )
    unpinned = [pool for pool in pools if pool.role.decodes and "draft_tokens" not in task.pins.get(pool.phase, {})]
    if any(pool.draft_tokens == system.engine.max_drafts for pool in unpinned):
        notes.append(f"The search stops at {system.engine.max_drafts} drafts; to try more, pin draft_tokens.")
    if system.model.draft_model and drafting:
        notes.append("The draft model is assumed to be one dense layer, and is timed as one of the model's own.")
    if any(pool.expert_gpus for pool in pools):
        notes.append(APART_NOTE)
    if system.model.caveat:
        notes.append(system.model.caveat)
    if system.profile.own_rows:
        notes.append(f"Calibrated on {_plural(system.profile.own_rows, 'measurement')} of yours.")
    if (caution := max(pool.caution for pool in pools)) >= 1.01:
        notes.append(
            f"A pool is scored {1 - 1 / caution:.0%} slower, as its kind of layout has less evidence than others."
        )
    notes.append("Predicted, not measured. `moeplan replay` gives the percentiles at any rate.")
    return notes


def _balancing_notes(task: Task, pools: Sequence[PoolSummary]) -> list[str]:
    phases = dict.fromkeys(pool.phase for pool in pools)
    if not (synthetic := [phase for phase in phases if not task.placers[phase].recorded]):
        return []
    subject = "Expert loads" if len(synthetic) == len(phases) else f"Expert loads for {' and '.join(synthetic)}"
    if any(pool.balancing == "placement" for pool in pools if pool.phase in synthetic):
        return [f"{subject} are synthetic: the figures assume a placement made from your own (--loads)."]
    return [f"{subject} are synthetic; give your own with --loads."]


def _engine_notes(task: Task, pools: Sequence[PoolSummary]) -> list[str]:
    """Where the engine's table changed how a pool is scored, or does not vouch for it."""
    notes, systems = [], [task.systems[pool.phase] for pool in pools]
    for pool, system in zip(pools, systems, strict=True):
        support, engine = supports(system, pool.candidate(task.traffic.workload)).one(), system.engine.name
        if pool.ep > 1 and pool.balancing == "none":
            notes.append(f"{engine} {support.no_balancer}, so experts are scored in their checkpoint order.")
        if pool.ep > 1 and pool.balancing == "balancer":
            notes.append(f"{engine} {support.no_placement}, so experts are scored as its greedy balancer puts them.")
        if support.passed_over:
            notes.append(f"{engine} {support.passed_over}, so tokens are gathered instead.")
        if support.unconfirmed:
            notes.append(f"Unconfirmed: {engine} {support.unconfirmed}.")
    if len({system.vendor for system in systems}) > 1:
        notes.append("Unconfirmed: a KV transfer between NVIDIA and AMD GPUs.")
    return list(dict.fromkeys(notes))


def describe_trace(trace: Trace | None) -> list[str]:
    """What was read, if anything, for people to check against what they know of their traffic."""
    if trace is None:
        return []
    span_s, hits = float(trace.arrival_s[-1]), "no cache hits"
    pace = f"over {span_s:,.1f} s, {_figure((len(trace) - 1) / span_s)} requests/s" if span_s else "all at once"
    if trace.blocks:
        share = trace.cached_len.sum() / trace.input_len.sum()
        hits = f"{share:.1%} cached if nothing is evicted, in blocks of {trace.blocks.tokens:,} tokens"
    mean = f"{trace.input_len.mean():,.0f} tokens in and {trace.output_len.mean():,.0f} out"
    return [f"The trace as read: {len(trace):,} requests {pace}; {hits}. The mean is {mean}."]


def _figure(rate: float) -> str:
    return f"{rate:,.2f}" if rate >= 1 else f"{rate:.3g}"
