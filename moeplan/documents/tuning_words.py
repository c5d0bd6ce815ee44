"""Sentences about benchmarks that the screen, the plan and the report share."""

from collections.abc import Sequence

from moeplan.documents.plan import PlanDocument
from moeplan.documents.wording import figure_text, pool_text
from studies.pools import MeasuredPool, PlannedPool, PoolSummary
from studies.tune.benchmark import Benchmark, Figures, unconfirmed

FIGURES = {"tpot_ms": "TPOT ms", "tok_s_per_gpu": "tok/s/GPU", "output_tok_s": "tok/s", "ttft_ms": "TTFT ms"}


def instance_text(pool: PoolSummary) -> str:
    """With all that tells it from another layout of its size."""
    settings = [
        (pool.draft_tokens, f"MTP {pool.draft_tokens}"),
        (pool.microbatches > 1, "two-batch overlap"),
        (pool.redundant_experts, f"{pool.redundant_experts} redundant experts"),
    ]
    used = ", ".join(text for applies, text in settings if applies)
    return f"{pool_text(pool)} ({used})" if used else pool_text(pool)


def layout_text(benchmark: Benchmark) -> str:
    if benchmark.pool is None:
        return str(benchmark.asked[0].columns["id"])
    return f"{benchmark.pool.phase} {instance_text(benchmark.pool)}"


def fleet_text(pools: Sequence[PoolSummary]) -> str:
    return "; ".join(f"{p.phase} {p.instances:,} x {instance_text(p)} at {_limit_text(p)}" for p in pools)


def _limit_text(pool: PoolSummary) -> str:
    if pool.batch_per_gpu and pool.batch_per_gpu % 1:
        return f"{pool.batch_per_gpu * pool.gpus:,.0f} requests each"
    return _batch_text(pool)


def _batch_text(own: PoolSummary | MeasuredPool) -> str:
    return (
        f"{own.batch_per_gpu:.4g} requests per GPU" if own.batch_per_gpu else f"{own.tokens_per_gpu:,g} tokens per GPU"
    )


def result_rows(benchmark: Benchmark) -> list[list[str]]:
    """A table with its heading: each run as predicted and as measured."""
    runs = [(run, run.measured or Figures()) for run in benchmark.rows]
    shown = [name for name in FIGURES if any(getattr(measured, name) for _, measured in runs)]
    rows = [["Streams", *(title for name in shown for title in (f"{FIGURES[name]} predicted", "measured")), ""]]
    for run, measured in runs:
        columns = run.columns
        streams = columns.get("concurrency") or columns["batch_per_gpu"] * (columns.get("gpus") or benchmark.gpus)
        figures = (getattr(side, name) for name in shown for side in (run.predicted, measured))
        rows.append([f"{streams:,.0f}", *(figure_text(own) if own else "-" for own in figures), "wild" * run.wild])
    return rows


def mark(pool: PlannedPool) -> str:
    if not (measured := pool.measured):
        return "no"
    return f"in benchmark {measured.benchmark}" + ("" if measured.covers_batch else ", at other batches")


def evidence(plan: PlanDocument) -> list[str]:
    """Which of a tuned plan's figures were measured."""
    notes = []
    for pool in plan.pools:
        if measured := pool.measured:
            figures = [f"{figure_text(measured.tok_s_per_gpu)} tok/s per GPU"] if measured.tok_s_per_gpu else []
            figures += [f"TPOT {measured.tpot_ms:.1f} ms"] if measured.tpot_ms else []
            figures += [f"TTFT {measured.ttft_ms:,.0f} ms"] if measured.ttft_ms and not figures else []
            notes.append(
                f"Measured in benchmark {measured.benchmark}: one {pool.phase} instance at {_batch_text(measured)}, "
                f"{', '.join(figures)}."
            )
    if not notes:
        return ["Predicted; no pool was measured alone. `moeplan replay` gives the percentiles at any rate."]
    return [*notes, "The other figures are predicted from those. `moeplan replay` gives the percentiles at any rate."]


def unmeasured(plan: PlanDocument, most_gpus: int | None) -> list[str]:
    benchmarks = plan.tuning.benchmarks if plan.tuning else []
    if any(benchmark.pool is None for benchmark in benchmarks):  # a candidate is measured whole
        return []
    found = []
    for pool in plan.pools:
        layout = f"{pool.phase} {instance_text(pool)}"
        if not pool.measured and most_gpus and pool.gpus > most_gpus:
            found.append(f"{layout}, whose {pool.gpus:,} GPUs are more than a benchmark may take")
        elif not pool.measured:
            found.append(layout)
        elif not pool.measured.covers_batch:
            found.append(f"{layout} at its planned batch")
    found += [f"the wild runs of benchmark {own.number}, which count for nothing" for own in unconfirmed(benchmarks)]
    if plan.mode == "disaggregated":
        found.append("the KV transfer and the router")
    if any(pool.draft_tokens for pool in plan.pools):
        found.append("the drafts' acceptance on your prompts")
    return found
