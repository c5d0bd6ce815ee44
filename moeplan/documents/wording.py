"""Sentences about a plan that the screen and the report share."""

from collections.abc import Sequence

from costmodel.roles import PREFILL
from moeplan.documents.plan import PlanDocument
from studies.pools import Pool


def headline(plan: PlanDocument) -> str:
    p = plan.problem
    own = p.prefill_gpus or sum(pool.instances * pool.gpus for pool in plan.pools if pool.role.sends_cache)
    prefill = f" and {own:,} x {p.gpu_spec(PREFILL.phase).name} for prefill" if p.prefill_gpu else ""
    gpus = f"{plan.gpus.budget - own * bool(prefill):,} x {p.gpu_spec().name}{prefill}"
    limits = f"at least {1 / p.tpot_s:.4g} tok/s per user" + (f", TTFT at most {p.ttft_s:g} s" if p.ttft else "")
    return f"{p.model_spec().name} on {gpus} with {p.engine}, {limits}"


def pool_text(pool: Pool) -> str:
    """Such as `EP72`, `TP8` or `EP16/TP2`."""
    parts = [f"EP{pool.ep}"] * (pool.ep > 1) + [f"TP{pool.attention_tp}"] * (pool.attention_tp > 1)
    return "/".join(parts if pool.ep == pool.gpus or pool.dp == 1 else [*parts, f"DP{pool.dp}"]) or "1 GPU"


def fleet_text(pools: Sequence[Pool]) -> str:
    phases: dict[str, list[str]] = {}
    for pool in pools:
        phases.setdefault(pool.phase, []).append(f"{pool.instances:,} x {pool_text(pool)}")
    return ", ".join(f"{phase} {' + '.join(kinds)}" for phase, kinds in phases.items())


def remarks(plan: PlanDocument) -> list[str]:
    idle = f", {plan.gpus.idle:,} idle: {plan.idle_reason}" if plan.gpus.idle else ""
    lines = [f"GPUs: {plan.gpus.used:,} used{idle}.", *_sizing(plan), *_modes(plan)]
    loss = f"Failure: one lost node can cost {plan.node_loss.share:.0%} of the throughput"
    largest = max(len(pool.nodes[0]) for pool in plan.pools)
    lines.append(loss + (". Smaller instances lose less; --max-instance-gpus caps their size." if largest > 1 else "."))
    if any(pool.role.sends_cache and pool.utilization < 0.5 for pool in plan.pools):
        lines.append("TTFT is for full passes. Prefill is under half used, so it will be shorter; --ttft caps it.")
    if plan.cost_per_million_tokens is not None:
        lines.append(
            f"Cost: {plan.cost_per_million_tokens:.3f} per million output tokens, on the used GPUs at full load."
        )
    if plan.extrapolations:
        lines.append(f"The interval is wider: {'; '.join(plan.extrapolations)}.")
    return lines


def _sizing(plan: PlanDocument) -> list[str]:
    if plan.sizing is None:
        return []
    p, slos = plan.problem, " and ".join(slo.upper() for slo in plan.sizing.binding_slos)
    limits = ", ".join(dict.fromkeys(pool.batch_limited_by for pool in plan.pools))
    binds = f"the {slos} SLO binds" if slos else f"neither SLO binds; the batches are limited by {limits}"
    lines = [
        f"Sizing: the fewest GPUs for {p.demand:g} requests/s{f' plus {p.headroom:.0%}' * (p.headroom > 0)}; {binds}."
    ]
    if plan.sizing.attainment is not None:
        lines.append(f"Replay at that rate keeps {plan.sizing.attainment:.1%} of the requests within the SLOs.")
    elif not p.headroom:
        lines.append("At full load, queues grow: add --headroom 0.2, or size by replay with --attain 0.99.")
    return lines


def _modes(plan: PlanDocument) -> list[str]:
    others = {mode: tok_s for mode, tok_s in plan.mode_tok_s.items() if mode != plan.mode}
    return [
        f"Mode: {plan.mode} gives {plan.tok_s / tok_s - 1:.0%} more than {mode} ({tok_s:,.0f} tok/s)."
        if tok_s
        else f"Mode: {plan.mode}; no {mode} plan meets the limits."
        for mode, tok_s in others.items()
    ]
