"""A plan at a glance: what to run, what it delivers, what limits it, and what to do next."""

import shlex
from pathlib import Path

import click

from moeplan.api.notes import UNCONFIRMED
from moeplan.api.plan import Plan
from moeplan.cli.common import DEFAULT_OUT, labelled, paragraphs, table, wrapped
from moeplan.cli.details import details
from moeplan.documents import remarks
from moeplan.documents.wording import (
    batch_limit_text,
    batch_size_text,
    chance_text,
    feature_words,
    figure_text,
    headline,
    parallelism_words,
    plural,
    precisions,
    speed_text,
)
from studies.advice import Advice
from studies.pools import PoolSummary

ADVICE_SHOWN = 3
MANY_IDLE = 0.05  # of the budget


def show(plan: Plan, out: Path, as_json: bool, verbose: bool) -> None:
    """Print a plan that was just saved in `out`."""
    if as_json:
        click.echo(plan.to_json().rstrip())
        return
    more = "its report.html" if verbose else "its report.html, or add --verbose"
    click.echo(details(plan) if verbose else summary(plan))
    click.echo(f"\nWrote the plan to {out}. For more, see {more}.")
    click.echo(_next_commands(plan, out))


def summary(plan: Plan) -> str:
    warning = remarks.slow_end_warning(plan)
    has_many_idle = plan.gpus.idle > MANY_IDLE * plan.gpus.budget
    topics: dict[str, list[str | None]] = {
        "You need": [_gpus_needed(plan)],
        "Run": [_pool_line(plan, pool) for pool in plan.pools],
        "Assumed": [assumed(plan)],
        "Predicted": _predicted(plan),
        "Demand": [remarks.demand_served(plan)],
        "Cost": [remarks.cost(plan)],
        "Limit": [_limit(plan), f"GPUs: {remarks.gpus_used(plan)}" if has_many_idle else None],
        "Cache": [remarks.prefix_cache(plan) if remarks.cache_is_notable(plan) else None],
        "Failure": [remarks.failure(plan), remarks.given_up(plan)],
        "Split": [remarks.attention_ffn(plan)],
        "Caution": [remarks.tail(plan), remarks.extrapolation_in_short(plan), *cautions(plan)],
    }
    advice = {"Advice": [_advice(advice, has_goodput=bool(plan.goodput)) for advice in plan.advice[:ADVICE_SHOWN]]}
    return paragraphs(wrapped(warning or ""), wrapped(headline(plan)), labelled(topics), labelled(advice))


def _gpus_needed(plan: Plan) -> str | None:
    if not plan.problem.demand:
        return None
    return f"{plural(plan.gpus.budget, 'GPU')}, on {plural(remarks.node_count(plan), 'node')}"


def _pool_line(plan: Plan, pool: PoolSummary) -> str:
    instances = f"{plural(pool.instances, f'{pool.phase} instance')} of {plural(pool.gpus, 'GPU')}"
    settings = parallelism_words(pool) + feature_words(pool, "EAGLE-3" if plan.problem.draft_model else "MTP")
    return f"{instances}: {', '.join(settings)}" if settings else instances


def assumed(plan: Plan) -> str:
    experts, cache = precisions(plan)
    return f"{traffic_text(plan)}; {_loads_text(plan)}; {experts.upper()} experts, {cache.upper()} KV cache"


def traffic_text(plan: Plan) -> str:
    workload = plan.workload
    text = f"{workload.input_len:,.0f} tokens in ({workload.cache_hit:.0%} cached), {workload.output_len:,.0f} out"
    return f"{text} (the trace's means)" if plan.problem.trace else text


def _loads_text(plan: Plan) -> str:
    synthetic = [pool.phase for pool in plan.pools if not plan.problem.loads_of(pool.phase)]
    if len(synthetic) == len(plan.pools):
        return "synthetic expert loads"
    return f"synthetic expert loads in {synthetic[0]}" if synthetic else "your expert loads"


def cautions(plan: Plan) -> list[str]:
    """The assumptions under which the plan may not run as predicted, or at all."""
    caveat = plan.problem.model_spec().caveat
    return [note for note in plan.assumptions if note.startswith(UNCONFIRMED) or note == caveat]


def _predicted(plan: Plan) -> list[str | None]:
    output = (
        f"{plan.tok_s:,.0f} tok/s (80% interval {plan.tok_s_low:,.0f} to {plan.tok_s_high:,.0f}) on "
        f"{plural(plan.gpus.used, 'GPU')}, {figure_text(plan.tok_s_per_gpu)} per GPU, "
        f"{figure_text(plan.requests_per_s)} requests/s"
    )
    if plan.goodput:
        output = f"At full load, {output}"
    speed = (
        f"{speed_text(plan.tok_s_per_user)} tok/s per user (TPOT {plan.tpot_ms:.1f} ms), TTFT {plan.ttft_ms:,.0f} ms"
    )
    if plan.max_context:
        speed += f", for requests of up to {plan.max_context:,} tokens"
    return [remarks.goodput(plan), output, speed]


def _limit(plan: Plan) -> str:
    pool = max(plan.pools, key=lambda pool: pool.utilization)
    batch = f"batch of {batch_size_text(pool)} per GPU is limited by {batch_limit_text(pool)}."
    return f"{pool.phase.capitalize()} fills first. Its {batch}" if len(plan.pools) > 1 else f"The {batch}"


def _advice(advice: Advice, has_goodput: bool) -> str:
    change = advice.gain or 0.0
    text = f"{advice.options} gives {abs(change):.0%} {'more' if change > 0 else 'fewer'} tok/s"
    if has_goodput:
        text += " at full load"
    if advice.chance:
        text += f" (chance of a gain: {chance_text(advice.chance)})"
    return f"{text}. {advice.note}"


def _next_commands(plan: Plan, out: Path) -> str:
    folder = shlex.quote(str(out))
    same_out = "" if out == Path(DEFAULT_OUT) else f" --out {folder}"
    if plan.problem.engine_spec().launcher and not any(pool.expert_gpus for pool in plan.pools):
        commands = [
            (f"moeplan tune --config {folder} --out {shlex.quote(str(out / 'tuned'))}", "# check it with benchmarks"),
            (f"moeplan export {folder}{same_out}", "# write its launch scripts"),
        ]
    else:  # no engine launches it
        commands = [(f"moeplan replay {folder}{same_out}", "# simulate traffic against it")]
    return labelled({"Next": table(commands, left=2).splitlines()}, wrap=False)
