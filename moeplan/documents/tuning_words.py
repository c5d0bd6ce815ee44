"""Sentences about benchmarks that the screen, the plan and the report share."""

from collections.abc import Sequence

from moeplan.documents.plan import PlanDocument
from moeplan.documents.wording import feature_words, figure_text, plural, pool_text
from studies.pools import MeasuredPool, PlannedPool, PoolSummary
from studies.tune.benchmark import Benchmark, Figures, unconfirmed

FIGURES = {"tpot_ms": "TPOT ms", "tok_s_per_gpu": "tok/s/GPU", "output_tok_s": "tok/s", "ttft_ms": "TTFT ms"}


def instance_text(pool: PoolSummary) -> str:
    """A layout's name, with all that tells it from another layout of its size."""
    features = ", ".join(feature_words(pool))
    return f"{pool_text(pool)} ({features})" if features else pool_text(pool)


def layout_text(benchmark: Benchmark) -> str:
    if benchmark.pool is None:
        return str(benchmark.asked[0].columns["id"])
    return f"{benchmark.pool.phase} {instance_text(benchmark.pool)}"


def fleet_text(pools: Sequence[PoolSummary]) -> str:
    return "; ".join(f"{p.phase} {p.instances:,} x {instance_text(p)} at {batch_text(p, p.gpus)}" for p in pools)


def batch_text(pool: PoolSummary | MeasuredPool, gpus: int) -> str:
    """A batch in words. Requests are counted for a whole instance of `gpus`, as a benchmark's concurrency is."""
    if pool.batch_per_gpu:
        return f"{plural(round(pool.batch_per_gpu * gpus), 'request')} per instance"
    return f"{pool.tokens_per_gpu:,g} tokens per GPU"


def result_rows(benchmark: Benchmark) -> list[list[str]]:
    """A table with its heading: each run as predicted and as measured."""
    runs = [(run, run.measured or Figures()) for run in benchmark.rows]
    shown = [name for name in FIGURES if any(getattr(measured, name) for _, measured in runs)]
    rows = [["Concurrency", *(title for name in shown for title in (f"{FIGURES[name]} predicted", "measured")), ""]]
    for run, measured in runs:
        columns = run.columns
        concurrency = columns.get("concurrency") or columns["batch_per_gpu"] * (columns.get("gpus") or benchmark.gpus)
        figures = (getattr(side, name) for name in shown for side in (run.predicted, measured))
        cells = [figure_text(figure) if figure else "-" for figure in figures]
        rows.append([f"{concurrency:,.0f}", *cells, "outlier" if run.wild else ""])
    return rows


def mark(pool: PlannedPool) -> str:
    """Whether the pool was measured, as a table's cell."""
    measured = pool.measured
    if not measured:
        return "no"
    return f"in benchmark {measured.benchmark}" + ("" if measured.covers_batch else ", at other batches")


def evidence(plan: PlanDocument) -> list[str]:
    """Which of a tuned plan's figures were measured."""
    notes = []
    for pool in plan.pools:
        if measured := pool.measured:
            figures = []
            if measured.tok_s_per_gpu:
                figures.append(f"{figure_text(measured.tok_s_per_gpu)} tok/s per GPU")
            if measured.tpot_ms:
                figures.append(f"TPOT {measured.tpot_ms:.1f} ms")
            if measured.ttft_ms and not figures:
                figures.append(f"TTFT {measured.ttft_ms:,.0f} ms")
            notes.append(
                f"Measured in benchmark {measured.benchmark}: {pool.phase} at {batch_text(measured, pool.gpus)}, "
                f"{', '.join(figures)}."
            )
    if not notes:
        return ["Predicted; no pool was measured alone. `moeplan replay` gives the percentiles at any rate."]
    return [*notes, "The other figures are predicted from those. `moeplan replay` gives the percentiles at any rate."]


def unmeasured(plan: PlanDocument, most_gpus: int | None) -> list[str]:
    """What a tuned plan relies on that no benchmark has measured."""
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
    for benchmark in unconfirmed(benchmarks):
        found.append(f"the outliers of benchmark {benchmark.number}, which are ignored")
    if plan.mode == "disaggregated":
        found.append("the KV transfer and the router")
    if any(pool.draft_tokens for pool in plan.pools):
        found.append("the MTP acceptance rate on your prompts")
    return found
