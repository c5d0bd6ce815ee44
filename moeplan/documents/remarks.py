"""Sentences about a plan that the screen and the report share. Each function gives None where it has nothing to say."""

from moeplan.documents.plan import PlanDocument
from moeplan.documents.wording import LEAST_SHOWN, batch_limit_text, chance_text, fleet_text, more_or_less, plural
from studies.attention_ffn import AttentionFfn
from studies.prefix_cache import PrefixCache
from studies.shortlist import Shortlisted

NEARLY_FULL = 0.95
SURVIVE_HINT = "--survive 1 plans for that."


def remarks(plan: PlanDocument) -> list[str]:
    """Every remark on the plan, each after its topic."""
    by_topic = {
        "GPUs": gpus_used(plan),
        "Sizing": sizing(plan),
        "Tail": tail(plan),
        "Mode": other_mode(plan),
        "Prefix cache": prefix_cache(plan),
        "Attention-FFN": attention_ffn(plan),
        "Failure": failure(plan),
        "Dependable": given_up(plan),
        "Prefill": spare_prefill(plan),
        "Cost": cost(plan),
        "Caution": extrapolation(plan),
    }
    return [f"{topic}: {text}" for topic, text in by_topic.items() if text]


def slow_end_warning(plan: PlanDocument) -> str | None:
    """The warning that comes before any figure, where the plan may deliver nothing within its SLOs."""
    if plan.tok_s_low == 0:
        missed = "these layouts miss an SLO at any batch"
    elif plan.goodput and plan.goodput.low == 0:
        missed = f"these layouts do not keep {plan.goodput.attainment:.1%} of the requests within the SLOs at any rate"
    else:
        return None
    return f"At the slow end of the 80% interval, {missed}. Measure them before you promise it, or loosen the SLOs."


def goodput(plan: PlanDocument) -> str | None:
    if not plan.goodput:
        return None
    good = plan.goodput
    text = f"{good.requests_per_s:,.4g} requests/s"
    if good.high is not None:
        text += f" (80% interval {good.low:,.4g} to {good.high:,.4g})"
    text += f" or {good.tok_s:,.0f} tok/s, {good.attainment:.2%} within the SLOs in replay"
    if plan.problem.survive:
        text += f", with any {plural(plan.problem.survive, 'node')} lost"
    return f"{text}."


def gpus_used(plan: PlanDocument) -> str:
    if plan.gpus.idle:
        return f"{plan.gpus.used:,} used, {plan.gpus.idle:,} idle: {plan.idle_reason}."
    return f"{plan.gpus.used:,} used."


def sizing(plan: PlanDocument) -> str | None:
    if not (plan.sizing and plan.problem.demand):
        return None
    if plan.sizing.binding_slos:
        slos = " and the ".join(f"{slo.upper()} SLO" for slo in plan.sizing.binding_slos)
        limits = f"The batches are limited by the {slos}."
    else:
        causes = " and ".join(dict.fromkeys(map(batch_limit_text, plan.pools)))
        limits = f"The batches are limited by {causes}, not by an SLO."
    return f"{demand_served(plan)} {limits}"


def demand_served(plan: PlanDocument) -> str | None:
    """How full the demand makes the fleet, and how many GPUs it may really need."""
    problem = plan.problem
    if not (plan.sizing and problem.demand):
        return None
    capacity = (plan.surviving_tok_s or plan.tok_s) / plan.workload.output_len
    text = f"{problem.demand:g} requests/s is {problem.demand / capacity:.0%} of the capacity"
    if problem.survive:
        text += f" with any {problem.survive:,} of {node_count(plan):,} nodes lost"
    if plan.sizing.attainment is not None and not plan.goodput:
        text += f", and replay keeps {plan.sizing.attainment:.1%} of them within the SLOs"
    low, high = plan.sizing.gpus_low, plan.sizing.gpus_high
    if low is None:
        return f"{text}."
    needed = f"at least {low:,}" if high is None else f"{low:,} to {high:,}"
    return f"{text}. These layouts need {needed} GPUs (80% interval)."


def tail(plan: PlanDocument) -> str | None:
    """What the SLOs leave out, since they hold only for the mean request."""
    if plan.goodput:
        return None
    sentences = []
    if plan.problem.ttft and not plan.sizing:
        sentences.append("TTFT counts no time in a queue, and near this rate most requests would wait in one.")
    if plan.idle_slo_misses or (plan.problem.trace and not plan.sizing):
        sentences.append(
            f"The SLOs are met for the mean request. {plan.idle_slo_misses or 0:.1%} of the requests miss one "
            "even on an idle fleet, and more under load."
        )
    return " ".join([*sentences, "--attain 0.99 plans for that."]) if sentences else None


def other_mode(plan: PlanDocument) -> str | None:
    is_replayed = plan.goodput or (plan.sizing and plan.sizing.attainment)
    other = next((mode for mode in plan.mode_tok_s if mode != plan.mode), None)
    if is_replayed or other is None:  # the modes' figures are for full load
        return None
    other_tok_s = plan.mode_tok_s[other]
    if not other_tok_s:
        return f"{plan.mode}; no {other} plan meets the limits."
    text = f"{plan.mode} gives {more_or_less(plan.tok_s / other_tok_s - 1)} than {other}"
    text += f" ({other_tok_s:,.0f} tok/s)"
    if plan.problem.survive:
        text += ", with no node lost"
    if plan.mode_chance is not None:
        text += f". The chance that it gives more is {chance_text(plan.mode_chance)}"
    return f"{text}."


def prefix_cache(plan: PlanDocument) -> str | None:
    cache = plan.prefix_cache
    if not cache:
        return _unrouted_hits(plan)
    where = "host memory" if any(pool.host_gib_per_gpu for pool in plan.pools) else "GPU memory"
    is_as_given = cache.source == "given" and not _has_fewer_hits(cache)
    hits = f"{cache.hit:.1%} hits (as given)" if is_as_given else f"{cache.hit:.1%} hits"
    text = f"For {hits}, the cached prompts take {cache.needed_gib:,.0f} of {cache.capacity_gib:,.0f} GiB in {where}"
    if cache.is_short:
        text += f", which holds only {cache.prompts:,.0f} prompts; do not count on them"
    elif _has_fewer_hits(cache):
        text += f", which holds {cache.prompts:,.0f} prompts; more would give up to {cache.ceiling:.1%}"
        if cache.source == "given":
            text += ". If all prompts share one prefix, give --conversations 1"
    if cache.conversations and cache.conversations > (plan.problem.conversations or 0):
        text += f". It is sized for {cache.conversations:,} conversations, since fewer cannot make the plan's rate"
    if round(cache.cold_ttft_ms) > round(plan.ttft_ms):
        text += f". Without a hit, TTFT is {cache.cold_ttft_ms:,.0f} ms"
        if cache.cold_ttft_ms > 1e3 * plan.problem.ttft_s:
            text += ", over the SLO"
    return f"{text}."


def _unrouted_hits(plan: PlanDocument) -> str | None:
    if not plan.problem.cache_hit or plan.workload.cache_hit:
        return None
    return (
        f"The plan counts on no cache hits, as {plan.problem.engine}'s own router would not find the prefixes in "
        "these instances. If you use Dynamo's or llm-d's, give --allow-unconfirmed. If all prompts share one prefix, "
        "give --conversations 1."
    )


def cache_is_notable(plan: PlanDocument) -> bool:
    """Whether the plan's hits are anything but those that were given, with room for them."""
    cache = plan.prefix_cache
    if not cache:
        return _unrouted_hits(plan) is not None
    return cache.source != "given" or cache.is_short or _has_fewer_hits(cache)


def _has_fewer_hits(cache: PrefixCache) -> bool:
    """Whether a larger cache would have more hits."""
    return cache.ceiling - cache.hit > 0.005


def attention_ffn(plan: PlanDocument) -> str | None:
    split = plan.attention_ffn
    if not split:
        return None
    if not split.tok_s:
        return "No fleet with expert GPUs meets the limits and any pins in this budget."
    text = f"{fleet_text(split.pools)} gives {split.tok_s:,.0f} tok/s"
    if plan.problem.survive:
        text += " after the loss"
    if split.fused_kernel:
        kernel = "a fused kernel like FastAFD's; --a2a-library deepep shows it without"
    else:
        kernel = "no fused kernel, so that nothing overlaps"
    return f"{text}, {_against_ordinary(split, plan)} It assumes {kernel}. No released engine launches it."


def _against_ordinary(split: AttentionFfn, plan: PlanDocument) -> str:
    why = split.factors
    if split.gain is None or not why or not split.tok_s:
        return "and no ordinary fleet meets the limits and any pins in this budget."
    text = (
        f"{more_or_less(split.gain, '.1%')} than the best ordinary fleet ({split.ordinary_tok_s:,.0f}). "
        f"An attention GPU runs {why.batch:.2f} times the requests at {why.speed:.2f} times the speed, but only "
        f"{why.attention_share:.0%} of the GPUs run attention. The busiest side is the {why.binds}; the less busy "
        f"GPUs wait {why.idle:.0%} of the time."
    )
    fair_gain = split.tok_s / max(split.ordinary_ahead_tok_s or 0.0, split.ordinary_tok_s or 0.0) - 1
    if split.gain > 0 and split.gain - fair_gain > 0.005:
        text += (
            " Only the ordinary fleet pays its engine's CPU overhead. Without that it would give "
            f"{split.ordinary_ahead_tok_s:,.0f}, and the split itself would change that by {fair_gain:+.1%}."
        )
    if 0 < fair_gain < plan.tok_s_high / plan.tok_s - 1:
        text += " A gain so small is within the model's error."
    return text


def single_point_of_failure(plan: PlanDocument) -> str | None:
    if plan.node_loss.share < 1:
        return None
    lone = [pool.phase for pool in plan.pools if sum(p.instances for p in plan.pools if p.phase == pool.phase) == 1]
    cause = f"The plan has only one {' and one '.join(lone)} instance" if lone else "A whole phase runs on one node"
    return f"{cause}, so one lost node stops the service. {SURVIVE_HINT}"


def failure(plan: PlanDocument) -> str:
    share = plan.node_loss.share
    if plan.surviving_tok_s is not None:
        lost = "any node fails" if plan.problem.survive == 1 else f"any {plan.problem.survive:,} nodes fail"
        rate = plan.surviving_tok_s / plan.workload.output_len
        return f"If {lost}, at least {plan.surviving_tok_s:,.0f} tok/s ({rate:,.4g} requests/s) are left."
    if share < 0.01:
        return "If a node fails, under 1% of the throughput is lost."
    amount = "all" if share == 1 else f"up to {share:.0%}"
    loss = f"If a node fails, {amount} of the throughput is lost."
    for entry in plan.shortlist:
        if entry.label == "dependable" and entry.node_loss.share < share - 0.01:
            return f"{loss} With --prefer dependable it is {entry.node_loss.share:.0%}."
    could_survive = node_count(plan) > 1 or plan.problem.demand
    return f"{loss} {SURVIVE_HINT}" if could_survive else loss


def given_up(plan: PlanDocument) -> str | None:
    """What a dependable plan pays, against the fleet that --prefer peak would choose."""
    entries = {entry.label: entry for entry in plan.shortlist}
    chosen = entries.get("dependable")
    peak = entries.get("survive") or entries.get("peak")
    if plan.problem.prefer != "dependable" or not (chosen and peak) or chosen.node_loss.share >= peak.node_loss.share:
        return None
    share = 1 - _promised_tok_s(chosen) / _promised_tok_s(peak)
    if not plan.problem.demand and share >= LEAST_SHOWN:
        price = f"has {share:.1%} less {'goodput' if chosen.goodput else 'throughput'}"
    elif chosen.gpus > peak.gpus:
        price = f"takes {plural(chosen.gpus - peak.gpus, 'more GPU')}"
    else:
        return None
    return f"--prefer peak would lose {peak.node_loss.share:.0%} then. This plan {price} to avoid that."


def _promised_tok_s(entry: Shortlisted) -> float:
    if entry.goodput:
        return entry.goodput.tok_s
    return entry.surviving_tok_s or entry.tok_s


def _cache_is_full(plan: PlanDocument) -> bool:
    """Whether the plan's hits follow from the size of its cache, and fill it."""
    cache = plan.prefix_cache
    if not cache or cache.source == "given" or plan.goodput:
        return False
    return cache.needed_gib > NEARLY_FULL * cache.capacity_gib


def spare_prefill(plan: PlanDocument) -> str | None:
    if _cache_is_full(plan) and all(p.utilization < NEARLY_FULL for p in plan.pools if p.role.prefills):
        return "It is not fully used, but its cache is: fewer GPUs would have fewer hits."
    is_at_full_load = not (plan.goodput or plan.sizing)
    if is_at_full_load and any(pool.role.sends_cache and pool.utilization < 0.5 for pool in plan.pools):
        return "It is under half used, so TTFT will be shorter than shown, which is for full batches; --ttft caps it."
    return None


def cost(plan: PlanDocument) -> str | None:
    if plan.cost_per_million_tokens is None:
        return None
    hourly = f"{plan.cost_per_hour:,.2f} per hour, " if plan.cost_per_hour else ""
    return f"{hourly}{plan.cost_per_million_tokens:.3f} per million output tokens, on the used GPUs at full load."


def extrapolation(plan: PlanDocument) -> str | None:
    return (
        f"The interval is wider than usual, because {'; '.join(plan.extrapolations)}." if plan.extrapolations else None
    )


def extrapolation_in_short(plan: PlanDocument) -> str | None:
    if not plan.extrapolations:
        return None
    return "Public measurements say little about these layouts, so the interval is wider than usual."


def node_count(plan: PlanDocument) -> int:
    return len({node for pool in plan.pools for instance_nodes in pool.nodes for node in instance_nodes})
