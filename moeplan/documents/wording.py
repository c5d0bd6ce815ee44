"""Sentences about a plan that the screen and the report share."""

import math
from collections.abc import Sequence

from costmodel.layout import FIELDS, LABELS
from costmodel.roles import PREFILL
from moeplan.documents import tasks
from moeplan.documents.plan import PlanDocument
from optimizer.fleet import Preference
from studies.pools import PoolSummary
from studies.shortlist import Shortlisted, label_of


def figure_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def speed_text(tok_s: float) -> str:
    """Rounded down, so that it can be given back as --slo."""
    return f"{math.floor(tok_s * 10) / 10:.1f}"


def headline(plan: PlanDocument) -> str:
    p = plan.problem
    own = p.prefill_gpus or sum(pool.instances * pool.gpus for pool in plan.pools if pool.role.sends_cache)
    prefill = f" and {own:,} x {p.gpu_spec(PREFILL.phase).name} for prefill" if p.prefill_gpu else ""
    gpus = f"{plan.gpus.budget - own * bool(prefill):,} x {p.gpu_spec().name}{prefill}"
    speed = f"at least {1 / p.tpot_s:.4g} tok/s per user" if math.isfinite(p.tpot_s) else "at any speed per user"
    limits = speed + (f", TTFT at most {p.ttft_s:g} s" if p.ttft else "")
    return f"{p.model_spec().name} on {gpus} with {p.engine}, {limits}"


def pool_text(pool: PoolSummary) -> str:
    """Such as `EP72`, `TP8`, `EP16/TP2` or `EP8/CP8/PP2`; `28A+4E` with expert GPUs."""
    if pool.expert_gpus:
        return f"{pool.gpus - pool.expert_gpus}A+{pool.expert_gpus}E" + f"/TP{pool.attention_tp}" * (
            pool.attention_tp > 1
        )
    dp = 1 if pool.ep == pool.stage_gpus else pool.dp
    sizes = {"EP": pool.ep, "TP": pool.attention_tp, "DP": dp, "CP": pool.cp, "PP": pool.pp}
    return "/".join(f"{name}{size}" for name, size in sizes.items() if size > 1) or "1 GPU"


def layout_labels(pools: Sequence[PoolSummary]) -> dict[str, str]:
    """The headings of a table of pools, by field. Rare ones show only where they are used."""
    rare = {"cp": "CP", "pp": "PP", "expert_gpus": "Expert GPUs"}
    used = {name for name in rare for pool in pools if getattr(pool, name) != FIELDS[name].default}
    return {name: label for name, label in rare.items() if name in used} | LABELS


def fleet_text(pools: Sequence[PoolSummary]) -> str:
    phases: dict[str, list[str]] = {}
    for pool in pools:
        phases.setdefault(pool.phase, []).append(f"{pool.instances:,} x {pool_text(pool)}")
    return ", ".join(f"{phase} {' + '.join(kinds)}" for phase, kinds in phases.items())


def slow_end_warning(plan: PlanDocument) -> str | None:
    """What comes before any figure."""
    if plan.tok_s_low == 0:
        missed = "these layouts miss an SLO at any batch"
    elif plan.goodput and plan.goodput.low == 0:
        missed = f"these layouts do not keep {plan.goodput.attainment:.1%} of the requests within the SLOs at any rate"
    else:
        return None
    return f"At the slow end of the 80% interval, {missed}. Measure them before you promise it, or loosen the SLOs."


def chance_text(chance: float) -> str:
    return "over 99%" if chance > 0.99 else "under 1%" if chance < 0.01 else f"{chance:.0%}"


def remarks(plan: PlanDocument) -> list[str]:
    idle = f", {plan.gpus.idle:,} idle: {plan.idle_reason}" if plan.gpus.idle else ""
    lines = [f"GPUs: {plan.gpus.used:,} used{idle}.", *_sizing(plan), *_tail(plan), *_modes(plan), *_cache(plan)]
    lines += _attention_ffn(plan)
    lines += [_failure(plan), *_given_up(plan)]
    if max(pool.utilization for pool in plan.pools if pool.role.prefills) < 0.95 < _cache_use(plan):
        lines.append("Prefill is not fully used, but its cache is: fewer GPUs would have fewer hits.")
    elif not (plan.goodput or plan.sizing) and any(
        pool.role.sends_cache and pool.utilization < 0.5 for pool in plan.pools
    ):
        lines.append("TTFT is for full passes. Prefill is under half used, so it will be shorter; --ttft caps it.")
    if plan.cost_per_million_tokens is not None:
        cost = f"{plan.cost_per_hour:,.2f} per hour, " if plan.cost_per_hour else ""
        cost += f"{plan.cost_per_million_tokens:.3f} per million output tokens"
        lines.append(f"Cost: {cost}, on the used GPUs at full load.")
    if plan.extrapolations:
        lines.append(f"The interval is wider: {'; '.join(plan.extrapolations)}.")
    return lines


def plans_label(plan: PlanDocument) -> str:
    return label_of(Preference(plan.problem.prefer == "dependable", plan.problem.survive))


def shortlist_rows(plan: PlanDocument, chances: bool = False) -> list[list[str]]:
    """A table with its heading: two columns of words, then figures. Labels that chose one fleet share its row.

    With `chances`, it has their column even if there is only one fleet.
    """
    p, peak = plan.problem, plan.shortlist[0]

    def against_peak(value: float, peaks: float, shown: bool) -> str:
        return f"{value:,.0f}" + f" ({value / peaks - 1:+.1%})" * (shown and abs(value / peaks - 1) >= 5e-4)

    def row(entry: Shortlisted) -> dict[str, str]:
        labels = [other.label for other in plan.shortlist if other.pools == entry.pools]
        is_plan = ("goodput" if plan.goodput else plans_label(plan)) in labels
        cells = {
            "Shortlist": ", ".join(label for label in labels if label != "goodput" or len(labels) == 1),
            "Fleet": fleet_text(entry.pools),
            "GPUs": against_peak(entry.gpus, peak.gpus, shown=bool(p.demand)),
            "tok/s": against_peak(entry.tok_s, peak.tok_s, shown=not (p.demand or entry.goodput)),
        }
        cells["Shortlist"] += " (plan)" * is_plan
        if entry.goodput and peak.goodput and not p.demand:
            cells["Goodput tok/s"] = against_peak(entry.goodput.tok_s, peak.goodput.tok_s, shown=True)
        cells["Lost if a node fails"] = f"{entry.node_loss.share:.0%}"
        if any(other.chance_peak_is_better is not None for other in plan.shortlist) or chances:
            chance = entry.chance_peak_is_better
            cells["Chance that peak gives more"] = "-" if chance is None else chance_text(chance)
        if p.survive:
            cells[f"tok/s with {p.survive:,} lost"] = f"{entry.surviving_tok_s or 0:,.0f}"
        return cells

    rows = {cells["Shortlist"]: cells for cells in map(row, plan.shortlist)}.values()
    return [list(row(peak)), *(list(cells.values()) for cells in rows)]


def advice_rows(plan: PlanDocument) -> list[list[str]]:
    """A table with its heading: two columns of words, then figures."""
    rows = [
        [own.options, own.note, f"{own.tok_s:,.0f}", f"{own.gain:+.0%}", chance_text(own.chance) if own.chance else "-"]
        for own in plan.advice
    ]
    return [["Plan again with", "Note", "tok/s", "Gain", "Chance of a gain"], *rows]


def compared_shortlists(plans: Sequence[tuple[str, PlanDocument]]) -> list[list[str]]:
    """The shortlists of named plans for one question, in one table."""
    tables = [(name, shortlist_rows(plan, chances=True)) for name, plan in plans if plan.shortlist]
    headings = [["", *rows[0]] for _, rows in tables[:1]]
    return headings + [[name * (row is rows[1]), *row] for name, rows in tables for row in rows[1:]]


def precision_text(plan: PlanDocument) -> str:
    """Of the experts and the KV cache, as the engine runs them on that GPU."""
    system = tasks.systems(plan.problem)[plan.pools[-1].phase]
    return f"{system.precision.experts}, {system.kv_dtype}"


def _attention_ffn(plan: PlanDocument) -> list[str]:
    if not (own := plan.attention_ffn):
        return []
    if not own.tok_s:
        return ["Attention-FFN: no fleet with expert GPUs meets the limits and any pins in this budget."]
    text = f"Attention-FFN: {fleet_text(own.pools)} gives {own.tok_s:,.0f} tok/s"
    text += " after the loss" * bool(plan.problem.survive)
    if own.gain is None or not (why := own.factors):
        text += ", and no ordinary fleet meets the limits and any pins in this budget."
    else:
        text += (
            f", {abs(own.gain):.1%} {'more' if own.gain > 0 else 'less'} than the best ordinary fleet "
            f"({own.ordinary_tok_s:,.0f}). An attention GPU runs {why.batch:.2f} times the requests at {why.speed:.2f} "
            f"times the speed, but only {why.attention_share:.0%} of the GPUs run attention. The busiest side is the "
            f"{why.binds}; the less busy GPUs wait {why.idle:.0%} of the time."
        )
        gain = own.tok_s / max(own.ordinary_ahead_tok_s or 0.0, own.ordinary_tok_s or 0.0) - 1
        if own.gain > 0 and own.gain - gain > 0.005:
            text += (
                " Only the ordinary fleet pays its engine's CPU overhead. Without that it would give "
                f"{own.ordinary_ahead_tok_s:,.0f}, and the split itself would change that by {gain:+.1%}."
            )
        text += " A gain so small is within the model's error." * (0 < gain < plan.tok_s_high / plan.tok_s - 1)
    kernel = "a fused kernel like FastAFD's; --a2a-library deepep shows it without"
    kernel = kernel if own.fused_kernel else "no fused kernel, so that nothing overlaps"
    return [f"{text} It assumes {kernel}. No released engine launches it."]


def _cache(plan: PlanDocument) -> list[str]:
    if not (cache := plan.prefix_cache):
        return []
    where = "host memory" if any(pool.host_gib_per_gpu for pool in plan.pools) else "GPU memory"
    hits = f"{cache.hit:.1%} hits" + " (as given)" * (cache.source == "given" and cache.ceiling - cache.hit <= 0.005)
    text = f"Prefix cache: {hits} take {cache.needed_gib:,.0f} of {cache.capacity_gib:,.0f} GiB in {where}"
    if cache.is_short:
        text += f", which holds only {cache.prompts:,.0f} prompts; do not count on them"
    elif cache.ceiling - cache.hit > 0.005:
        text += f", which holds {cache.prompts:,.0f} prompts; more would give up to {cache.ceiling:.1%}"
        if cache.source == "given":
            text += ". If all prompts share one prefix, give --conversations 1"
    if cache.conversations and cache.conversations > (plan.problem.conversations or 0):
        text += f". It is sized for {cache.conversations:,} conversations, since fewer cannot make the plan's rate"
    over = ", over the SLO" * (cache.cold_ttft_ms > 1e3 * plan.problem.ttft_s)
    cold = f" Cold TTFT {cache.cold_ttft_ms:,.0f} ms{over}." * (round(cache.cold_ttft_ms) > round(plan.ttft_ms))
    return [f"{text}.{cold}"]


def _cache_use(plan: PlanDocument) -> float:
    cache = plan.prefix_cache
    return cache.needed_gib / cache.capacity_gib if cache and cache.source != "given" and not plan.goodput else 0.0


def single_point_of_failure(plan: PlanDocument) -> str | None:
    if plan.node_loss.share < 1:
        return None
    lone = [pool.phase for pool in plan.pools if sum(p.instances for p in plan.pools if p.phase == pool.phase) == 1]
    cause = f"The plan has only one {' and one '.join(lone)} instance" if lone else "A whole phase runs on one node"
    return f"{cause}, so one lost node stops the service. --survive 1 plans for that loss."


def _failure(plan: PlanDocument) -> str:
    p, share = plan.problem, plan.node_loss.share
    if plan.surviving_tok_s is not None:
        left = f"{plan.surviving_tok_s:,.0f} tok/s ({plan.surviving_tok_s / plan.workload.output_len:,.4g} requests/s)"
        nodes_lost = f"{p.survive:,} nodes" if p.survive > 1 else "node"
        return f"Failure: with any {nodes_lost} lost, at least {left} are left."
    if share < 0.01:
        return "Failure: one lost node costs under 1% of the throughput."
    loss = f"Failure: one lost node can cost {share:.0%} of the throughput."
    safer = [e for e in plan.shortlist if e.label == "dependable" and e.node_loss.share < share - 0.01]
    if safer:
        return f"{loss} With --prefer dependable it costs {safer[0].node_loss.share:.0%}."
    return loss + " --survive 1 plans for that loss." * (_nodes(plan) > 1 or bool(p.demand))


def _given_up(plan: PlanDocument) -> list[str]:
    """What a dependable plan pays, against the fleet that --prefer peak would choose."""
    entries = {entry.label: entry for entry in plan.shortlist}
    own, peak = entries.get("dependable"), entries.get("survive") or entries.get("peak")
    if plan.problem.prefer != "dependable" or not (own and peak) or own.node_loss.share >= peak.node_loss.share:
        return []

    def promised_tok_s(entry: Shortlisted) -> float:
        return entry.goodput.tok_s if entry.goodput else entry.surviving_tok_s or entry.tok_s

    share = 1 - promised_tok_s(own) / promised_tok_s(peak)
    price = f"takes {own.gpus - peak.gpus:,} more GPUs"
    if not plan.problem.demand and share >= 5e-4:
        price = f"gives up {share:.1%} of the {'goodput' if own.goodput else 'throughput'}"
    elif own.gpus <= peak.gpus:
        return []
    losses = f"{own.node_loss.share:.0%} instead of {peak.node_loss.share:.0%}"
    return [f"Dependable: the plan {price}, so that a lost node costs {losses}. See --prefer peak."]


def _nodes(plan: PlanDocument) -> int:
    return len({node for pool in plan.pools for own in pool.nodes for node in own})


def _sizing(plan: PlanDocument) -> list[str]:
    p = plan.problem
    if not (plan.sizing and p.demand):
        return []
    slos = " and ".join(slo.upper() for slo in plan.sizing.binding_slos)
    limits = ", ".join(dict.fromkeys(pool.batch_limited_by for pool in plan.pools))
    binds = f"The {slos} SLO binds" if slos else f"No SLO binds; the batches are limited by {limits}"
    capacity = (plan.surviving_tok_s or plan.tok_s) / plan.workload.output_len
    fleet = f"what is left with any {p.survive:,} of {_nodes(plan):,} nodes lost" if p.survive else "the capacity"
    text = f"Sizing: {p.demand:g} requests/s is {p.demand / capacity:.0%} of {fleet}"
    if plan.sizing.attainment is not None and not plan.goodput:
        text += f", and replay keeps {plan.sizing.attainment:.1%} of them within the SLOs"
    low, high = plan.sizing.gpus_low, plan.sizing.gpus_high
    if low is None:
        return [f"{text}. {binds}."]
    needed = f"at least {low:,}" if high is None else f"{low:,} to {high:,}"
    return [f"{text}. {binds}. These layouts need {needed} GPUs (80% interval)."]


def goodput_text(plan: PlanDocument) -> str | None:
    if not (goodput := plan.goodput):
        return None
    lost = f", after the loss of {plan.problem.survive:,} of each phase's nodes" * bool(plan.problem.survive)
    interval = "" if goodput.high is None else f"80% interval {goodput.low:,.4g} to {goodput.high:,.4g}; "
    return (
        f"Goodput: {goodput.requests_per_s:,.4g} requests/s ({interval}{goodput.tok_s:,.0f} tok/s) "
        f"with {goodput.attainment:.2%} within the SLOs in replay{lost}. At full load:"
    )


def _tail(plan: PlanDocument) -> list[str]:
    if plan.goodput or not (plan.idle_slo_misses or (plan.problem.trace and not plan.sizing)):
        return []
    return [
        f"Tail: the SLOs are met for the mean request. {plan.idle_slo_misses or 0:.1%} of the requests miss one "
        "even on an idle fleet, and more under load; --attain 0.99 plans for that."
    ]


def _modes(plan: PlanDocument) -> list[str]:
    if plan.goodput or (plan.sizing and plan.sizing.attainment):  # the modes' figures are for full load
        return []
    chance = "" if plan.mode_chance is None else f" The chance that it gives more is {chance_text(plan.mode_chance)}."
    others = {mode: tok_s for mode, tok_s in plan.mode_tok_s.items() if mode != plan.mode}
    return [
        f"Mode: {plan.mode} gives {abs(plan.tok_s / tok_s - 1):.0%} {'more' if plan.tok_s >= tok_s else 'less'} "
        f"than {mode} ({tok_s:,.0f} tok/s){', with no node lost' * bool(plan.problem.survive)}.{chance}"
        if tok_s
        else f"Mode: {plan.mode}; no {mode} plan meets the limits."
        for mode, tok_s in others.items()
    ]
