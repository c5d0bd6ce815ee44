"""What a plan says in words: why GPUs idle, what was assumed, and where it extrapolates."""

from collections.abc import Sequence

from optimizer.fleet import Fleet
from optimizer.task import Task
from studies.pools import Pool


def idle_reason(task: Task, fleet: Fleet) -> str | None:
    reasons = []
    for supply in fleet.budget.supplies:
        budget, node = supply.gpus, supply.gpu.gpus_per_node
        idle = budget - sum(option.gpus * count for option, count in fleet.on(supply).items())
        spare = min(idle, budget % node) if budget > node else 0
        name = f" {supply.gpu.name}" if len(fleet.budget.supplies) > 1 else ""
        if spare:
            reasons.append(
                f"{budget:,}{name} is {_plural(budget // node, 'node')} and {_plural(budget % node, 'spare GPU')}"
            )
        if idle > spare:
            limits = " within the pins" * any(task.pins.values())
            reasons.append(f"{idle - spare:,}{name} GPUs hold no further instance that would raise throughput{limits}")
    return "; ".join(reasons) or None


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def assumptions(task: Task, pools: Sequence[Pool], traced: bool) -> list[str]:
    w, system = task.workload, task.systems[pools[0].phase]
    notes = [
        f"{'Trace means' if traced else 'Requests'}: {w.input_len:,.0f} tokens in ({w.cache_hit:.1%} cached), "
        f"{w.output_len:,.0f} out. {system.precision.experts.upper()} experts, {system.kv_dtype.upper()} KV cache."
    ]
    placers = {pool.phase: task.placers[pool.phase] for pool in pools}
    synthetic = [phase for phase, own in placers.items() if not own.recorded]
    subject = "Expert loads" if len(synthetic) == len(placers) else f"Expert loads for {' and '.join(synthetic)}"
    if not task.placers[pools[0].phase].uses_our_placement:
        packer = "their checkpoint order" if system.model.family in system.engine.no_balancer else "its greedy balancer"
        notes.append(f"{system.engine.name} takes no placement for this model, so experts are scored in {packer}.")
        notes += [f"{subject} are synthetic; give your own with --loads."] if synthetic else []
    elif synthetic:
        notes.append(f"{subject} are synthetic: the figures assume a placement made from your own (--loads).")
    if crossing := [task.systems[p.phase] for p in pools if p.gpus > task.systems[p.phase].gpu.domain_gpus]:
        library = f", with {crossing[0].library_name}" * any(pool.all_to_all for pool in pools)
        notes[0] += f" Nodes talk over {crossing[0].gpu.network}{library}."
    if drafting := next((pool for pool in pools if pool.draft_tokens and pool.accept_length), None):
        source = "as given" if task.acceptance else "assumed; set --acceptance"
        notes.append(
            f"With {_plural(drafting.draft_tokens, 'draft')}, a step yields {drafting.accept_length:.2f} tokens "
            f"({source})."
        )
    unpinned = [pool for pool in pools if pool.role.decodes and "draft_tokens" not in task.pins.get(pool.phase, {})]
    if any(pool.draft_tokens == system.engine.max_drafts for pool in unpinned):
        notes.append(f"The search stops at {system.engine.max_drafts} drafts; to try more, pin draft_tokens.")
    if system.model.caveat:
        notes.append(system.model.caveat)
    if system.profile.own_rows:
        notes.append(f"Calibrated on {_plural(system.profile.own_rows, 'measurement')} of yours.")
    if system.profile.format_version == 1:
        notes.append("The calibration has format 1, so the model is the one that it was made with; calibrate again.")
    if (caution := max(pool.caution for pool in pools)) >= 1.01:
        notes.append(
            f"A pool is scored {1 - 1 / caution:.0%} slower, as its kind of layout has less evidence than others."
        )
    notes.append("Predicted, not measured, and a saturated peak without queueing: `moeplan replay` gives percentiles.")
    return notes


def extrapolations(fleet: Fleet) -> list[str]:
    return list(dict.fromkeys(reason for option in fleet.options for reason in option.trust.reasons))
