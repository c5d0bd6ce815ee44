"""The phrases and tables that describe a plan, on the screen and in the report."""

import math
from collections.abc import Sequence

from costmodel.layout import FIELDS, LABELS
from costmodel.roles import PREFILL
from moeplan.documents import tasks
from moeplan.documents.plan import PlanDocument
from optimizer.fleet import Preference
from studies.pools import PoolSummary
from studies.shortlist import Shortlisted, label_of

LEAST_SHOWN = 5e-4  # a smaller relative difference prints as 0.0%
BATCH_LIMITS = {  # by a pool's `batch_limited_by`
    "tpot": "the speed SLO",
    "ttft": "the TTFT SLO",
    "memory": "GPU memory",
    "max_chunk": "the largest chunk size",
    "max_batch": "the largest batch size",
    "attain": "--attain",
    "pin": "--pin",
}


def figure_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def speed_text(tok_s: float) -> str:
    """A speed per user, rounded down so that it can be given back as --slo."""
    return f"{math.floor(tok_s * 10) / 10:.1f}"


def chance_text(chance: float) -> str:
    if chance > 0.99:
        return "over 99%"
    return "under 1%" if chance < 0.01 else f"{chance:.0%}"


def more_or_less(change: float, number_format: str = ".0%") -> str:
    return f"{abs(change):{number_format}} {'more' if change >= 0 else 'less'}"


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def headline(plan: PlanDocument) -> str:
    """The question that the plan answers, in one line."""
    problem = plan.problem
    if problem.prefill_gpu:
        used_by_prefill = sum(pool.instances * pool.gpus for pool in plan.pools if pool.role.sends_cache)
        prefill_gpus = problem.prefill_gpus or used_by_prefill
        gpus = (
            f"{plan.gpus.budget - prefill_gpus:,} x {problem.gpu_spec().name} "
            f"and {prefill_gpus:,} x {problem.gpu_spec(PREFILL.phase).name} for prefill"
        )
    else:
        gpus = f"{plan.gpus.budget:,} x {problem.gpu_spec().name}"
    limits = "at any speed per user"
    if math.isfinite(problem.tpot_s):
        limits = f"at least {1 / problem.tpot_s:.4g} tok/s per user"
    if problem.ttft:
        limits += f", TTFT at most {problem.ttft_s:g} s"
    return f"{problem.model_spec().name} on {gpus} with {problem.engine}, {limits}"


def pool_text(pool: PoolSummary) -> str:
    """A layout's short name, such as `EP72`, `TP8`, `EP16/TP2` or `EP8/CP8/PP2`; `28A+4E` with expert GPUs."""
    if pool.expert_gpus:
        split = f"{pool.gpus - pool.expert_gpus}A+{pool.expert_gpus}E"
        return f"{split}/TP{pool.attention_tp}" if pool.attention_tp > 1 else split
    dp = 1 if pool.ep == pool.stage_gpus else pool.dp
    sizes = {"EP": pool.ep, "TP": pool.attention_tp, "DP": dp, "CP": pool.cp, "PP": pool.pp}
    return "/".join(f"{name}{size}" for name, size in sizes.items() if size > 1) or "1 GPU"


def parallelism_words(pool: PoolSummary) -> list[str]:
    """What `pool_text` abbreviates, in the words of the engines' docs."""
    words = []
    if pool.expert_gpus:
        words.append(f"attention on {pool.gpus - pool.expert_gpus} and experts on {pool.expert_gpus}")
    elif pool.ep > 1:
        words.append(f"EP{pool.ep}")
    if pool.dp > 1 and pool.attention_tp > 1:
        words.append(f"DP attention (DP{pool.dp} x TP{pool.attention_tp})")
    elif pool.dp > 1:
        words.append("DP attention")
    elif pool.attention_tp > 1:
        words.append(f"TP{pool.attention_tp}")
    if pool.dp > 1 and pool.ep < pool.stage_gpus and not pool.expert_gpus:
        words.append(f"expert TP{pool.stage_gpus // pool.ep}")
    if pool.cp > 1:
        words.append(f"CP{pool.cp}")
    if pool.pp > 1:
        words.append(f"{pool.pp} pipeline stages")
    return words


def feature_words(pool: PoolSummary, speculation: str = "MTP") -> list[str]:
    """The engine features that a pool turns on. `speculation` names what proposes its draft tokens."""
    words = []
    if pool.draft_tokens:
        words.append(f"{speculation} {pool.draft_tokens}")
    if pool.microbatches > 1:
        words.append(f"{pool.microbatches} microbatches" if pool.microbatches > 2 else "two-batch overlap")
    if pool.redundant_experts:
        words.append(plural(pool.redundant_experts, "redundant expert"))
    return words


def batch_size_text(pool: PoolSummary) -> str:
    """The batch of one GPU, with its unit."""
    if pool.batch_per_gpu:
        return "1 request" if pool.batch_per_gpu == 1 else f"{pool.batch_per_gpu:,.4g} requests"
    return f"{pool.tokens_per_gpu:,g} tokens"


def batch_limit_text(pool: PoolSummary) -> str:
    return BATCH_LIMITS.get(pool.batch_limited_by, pool.batch_limited_by.replace("_", " "))


def layout_labels(pools: Sequence[PoolSummary]) -> dict[str, str]:
    """The headings of a table of pools, by field. Rare ones show only where they are used."""
    rare = {"cp": "CP", "pp": "PP", "expert_gpus": "Expert GPUs"}
    used = {name for name in rare for pool in pools if getattr(pool, name) != FIELDS[name].default}
    return {name: label for name, label in rare.items() if name in used} | LABELS


def layout_cell(pool: PoolSummary, field: str) -> str | None:
    """A pool's value under one of `layout_labels`, or None where the feature is off."""
    value = getattr(pool, field)
    if field == "microbatches":
        return {1: None, 2: "on"}.get(value, f"{value} microbatches")
    return str(value) if value else None


def fleet_text(pools: Sequence[PoolSummary]) -> str:
    phases: dict[str, list[str]] = {}
    for pool in pools:
        phases.setdefault(pool.phase, []).append(f"{pool.instances:,} x {pool_text(pool)}")
    return ", ".join(f"{phase} {' + '.join(kinds)}" for phase, kinds in phases.items())


def precision_text(plan: PlanDocument) -> str:
    """The formats of the experts and of the KV cache, as the engine runs them on that GPU."""
    return ", ".join(precisions(plan))


def precisions(plan: PlanDocument) -> tuple[str, str]:
    system = tasks.systems(plan.problem)[plan.pools[-1].phase]
    return system.precision.experts, system.kv_dtype


def plans_label(plan: PlanDocument) -> str:
    """The label of the plan's own fleet in its shortlist."""
    return label_of(Preference(plan.problem.prefer == "dependable", plan.problem.survive))


def shortlist_rows(plan: PlanDocument, chances: bool = False) -> list[list[str]]:
    """A table with its heading: two columns of words, then figures. Labels that chose one fleet share its row.

    With `chances`, it has their column even if there is only one fleet.
    """
    by_fleet: dict[tuple[str, int], list[Shortlisted]] = {}
    for entry in plan.shortlist:
        by_fleet.setdefault((fleet_text(entry.pools), round(entry.tok_s)), []).append(entry)
    rows = [_shortlist_cells(plan, entries, chances or len(by_fleet) > 1) for entries in by_fleet.values()]
    return [list(rows[0]), *(list(cells.values()) for cells in rows)]


def _shortlist_cells(plan: PlanDocument, entries: Sequence[Shortlisted], chances: bool) -> dict[str, str]:
    """The row of the entries that chose one fleet, by heading."""
    problem = plan.problem
    peak = plan.shortlist[0]
    entry = entries[-1]
    labels = [other.label for other in entries]
    name = ", ".join(label for label in labels if label != "goodput") or "goodput"
    if ("goodput" if plan.goodput else plans_label(plan)) in labels:
        name += " (plan)"
    cells = {"Shortlist": name, "Fleet": fleet_text(entry.pools)}
    cells |= {"GPUs": f"{entry.gpus:,}", "tok/s": f"{entry.tok_s:,.0f}"}
    if problem.demand:
        cells["GPUs"] = _against_peak(entry.gpus, peak.gpus)
    elif entry.goodput and peak.goodput:
        cells["Goodput tok/s"] = _against_peak(entry.goodput.tok_s, peak.goodput.tok_s)
    else:
        cells["tok/s"] = _against_peak(entry.tok_s, peak.tok_s)
    cells["Lost if a node fails"] = f"{entry.node_loss.share:.0%}"
    if chances:
        chance = entries[0].chance_peak_is_better
        cells["Chance peak is better"] = "-" if chance is None else chance_text(chance)
    if problem.survive:
        cells[f"tok/s with {problem.survive:,} lost"] = f"{entry.surviving_tok_s or 0:,.0f}"
    return cells


def _against_peak(value: float, peak_value: float) -> str:
    change = value / peak_value - 1
    return f"{value:,.0f} ({change:+.1%})" if abs(change) >= LEAST_SHOWN else f"{value:,.0f}"


def compared_shortlists(plans: Sequence[tuple[str, PlanDocument]]) -> list[list[str]]:
    """The shortlists of named plans for one question, in one table."""
    rows: list[list[str]] = []
    for name, plan in plans:
        if not plan.shortlist:
            continue
        heading, first, *others = shortlist_rows(plan, chances=True)
        if not rows:
            rows.append(["", *heading])
        rows += [[name, *first], *(["", *row] for row in others)]
    return rows


def advice_rows(plan: PlanDocument) -> list[list[str]]:
    """A table with its heading: two columns of words, then figures."""
    rows = [["Plan again with", "Note", "tok/s", "Gain", "Chance of a gain"]]
    for advice in plan.advice:
        chance = chance_text(advice.chance) if advice.chance else "-"
        rows.append([advice.options, advice.note, f"{advice.tok_s:,.0f}", f"{advice.gain:+.0%}", chance])
    return rows
