"""A plan's pools: their table, and a section for each phase that looks inside one instance."""

from collections.abc import Iterator

from markupsafe import Markup

from moeplan.documents.plan import PlanDocument
from moeplan.documents.wording import pool_text
from moeplan.report.figures import duration
from moeplan.report.fronts import settings
from moeplan.report.instance import balance_figure, memory_figure, operators_figure, regimes_figure, timeline_figure
from moeplan.report.page import chart, columns, joined, note, section, table, tag
from studies.explain.explanation import Balance, PoolExplanation
from studies.explain.regimes import REGIMES
from studies.explain.timeline import Timeline
from studies.pools import Pool

LIMITS = {
    "tpot": "speed SLO",
    "ttft": "TTFT SLO",
    "max_chunk": "chunk cap",
    "max_batch": "batch cap",
}


def pools_table(plan: PlanDocument) -> Markup:
    rows = [
        {
            "Pool": p.phase,
            "Instances × GPUs": f"{p.instances:,} × {p.gpus}",
            "EP": str(p.ep),
            "DP × TP": f"{p.dp} × {p.attention_tp}",
            "Redundant experts": str(p.redundant_experts),
            "Micro\N{SOFT HYPHEN}batches": str(p.microbatches),
            "Comm SMs": str(p.comm_sms or "–"),
            "MTP drafts": str(p.draft_tokens or "–"),
            "Load per GPU": f"{p.batch_per_gpu:g} req" if p.batch_per_gpu else f"{p.tokens_per_gpu:,g} tok",
            "tok/s per GPU": f"{p.tok_s_per_gpu:,.0f}",
            "Used": f"{p.utilization:.0%}",
            "Imbalance": f"{p.imbalance:.2f}",
            "Memory GiB": f"{p.memory_gib:.1f} / {p.memory_limit_gib:.1f}",
            "Load limited by": LIMITS.get(p.batch_limited_by, p.batch_limited_by.replace("_", " ")),
        }
        for p in plan.pools
    ]
    return table([list(rows[0]), *(list(row.values()) for row in rows)], words=(0, len(rows[0]) - 1))


def phase_sections(plan: PlanDocument) -> Iterator[Markup]:
    """The pool with the most GPUs is open, and the phase's others fold away."""
    explained = list(zip(plan.pools, plan.explanation.pools, strict=False))
    for phase in dict.fromkeys(pool.phase for pool, _ in explained):
        own = [(pool, why) for pool, why in explained if pool.phase == phase]
        (pool, why), *others = sorted(own, key=lambda pair: -pair[0].instances * pair[0].gpus)
        folds = [tag("details", tag("summary", _title(p)), _inside(p, its)) for p, its in others]
        yield section(_title(pool), _inside(pool, why), *folds)


def _title(pool: Pool) -> str:
    return f"Inside {'an' if pool.phase == 'aggregated' else 'a'} {pool.phase} instance: {pool_text(pool)}"


def _inside(pool: Pool, why: PoolExplanation) -> Markup:
    times = why.breakdown
    step = "prefill pass" if pool.phase == "prefill" else "decode step"
    causes = sorted(times.causes_ms.items(), key=lambda cause: -cause[1])
    shares = ", ".join(f"{abs(ms) / times.step_ms:.0%} {cause.replace('_', ' ')}" for cause, ms in causes)
    operators = chart(
        operators_figure(times),
        f"Time per operator in a {step} of {times.step_ms:,.1f} ms",
        f"Coloured by what binds each; hidden communication is drawn in full. The {step} itself is {shares}. "
        "Overhead is the fixed cost of kernels and of the host.",
    )
    memory = chart(
        memory_figure(times, pool.memory_limit_gib),
        f"Memory per GPU: {pool.memory_gib:.1f} of {pool.memory_limit_gib:.1f} GiB",
        "On the busiest GPU, at full load.",
    )
    own = ", ".join(f"{name} {duration(us)}" for name, us in zip(REGIMES, why.regimes.own_us, strict=True))
    regimes = chart(
        regimes_figure(why.regimes, pool.ep),
        "What binds the expert layer",
        f"The longest of three times for the routed experts in a {step}. The star is this pool: {own}. Overlap may "
        "hide communication behind attention. Weight reads include the activations' traffic, and tokens include "
        "drafts. Memory limits and engine rules are left aside.",
    )
    return joined(
        [
            note(f"{pool.instances:,} × {pool.gpus} GPU{'s' * (pool.gpus > 1)}: {settings(pool)}."),
            *map(_timeline, why.timelines),
            columns(operators, memory),
            columns(_balance(pool, why.balance), regimes),
        ]
    )


def _timeline(timeline: Timeline) -> Markup:
    computing = sum(span.length_us for span in timeline.spans if span.lane == "compute") / timeline.layer_us
    caption = f"The busiest GPU computes for {computing:.0%} of the layer's time."
    if timeline.microbatches > 1:
        caption += " A gap in both lanes is what compute and transfers lose to contention."
    title = f"One MoE layer in {'prefill' if timeline.prefill else 'decode'}: {duration(timeline.layer_us)}"
    return chart(timeline_figure(timeline), title, caption)


def _balance(pool: Pool, balance: Balance) -> Markup:
    title = "Load per GPU, before and after placement"
    if pool.ep == 1:
        return tag("figure", tag("h3", title), note("At EP1 every GPU works on every expert: nothing to balance."))
    return chart(
        balance_figure(balance),
        title,
        f"On {'your recorded' if balance.recorded else 'synthetic'} expert loads, ranked in each layer and averaged "
        f"over the layers. With drift and one step's noise, the plan counts on {pool.imbalance:.2f} for the busiest.",
    )
