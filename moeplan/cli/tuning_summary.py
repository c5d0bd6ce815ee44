"""The steps of `tune` on the screen."""

import shlex
from pathlib import Path

from moeplan.api.tuning.outcome import Tuning
from moeplan.cli.common import table, wrapped
from moeplan.documents.tuning_words import evidence, layout_text, result_rows
from moeplan.documents.wording import figure_text, plural
from studies.tune.benchmark import Benchmark
from studies.tune.record import Standing


def step_text(outcome: Tuning, is_running: bool) -> str:
    """What has just ended, the plan that follows, and what a program runs next."""
    parts = [_ended(benchmark) for benchmark in outcome._benchmarks if benchmark.number in outcome._is_new]
    if outcome.best_id:
        speed = figure_text(outcome.best_tok_s_per_gpu or 0)
        parts.append(f"Best row so far: {outcome.best_id}, within the SLOs at {speed} tok/s per GPU.")
    if outcome.plan:
        earlier = outcome.standings[-2] if outcome._is_new and len(outcome.standings) > 1 else None
        parts.append(_plan(outcome.standings[-1], earlier))
    elif outcome._is_new:
        parts.append("No row has been measured within the SLOs.")
    waiting = _waiting(outcome)
    if is_running and waiting:
        parts.append(wrapped(f"Running {_purpose(waiting)}"))
    return "\n".join(parts)


def closing_text(outcome: Tuning, out: Path) -> str:
    quoted_out = shlex.quote(str(out))
    waiting = _waiting(outcome)
    if waiting:
        folder = out / Path(waiting.folder).name
        readme = folder / "launch/README.md"
        how = f"Run it as {readme} says" if readme.exists() else f"Measure the rows of {folder / 'points.csv'}"
        then = f"  moeplan tune --out {quoted_out} --results FILE    # or --failed REASON"
        return f"{wrapped(f'Next: {_purpose(waiting)}')}\n{how}, and then:\n{then}"
    lines = [f"Done. {outcome.reason}"]
    others = [str(benchmark.number) for benchmark in outcome.benchmarks if benchmark.status == "waiting"]
    if others:
        lines.append(f"Other workers still have benchmark {' and '.join(others)}. Call tune again when they are done.")
    if not outcome.plan:
        return "\n".join(map(wrapped, lines))
    lines += evidence(outcome.plan)[:-1]
    if outcome.unmeasured:
        lines.append(f"Not measured: {'; '.join(outcome.unmeasured)}.")
    wrote = f"Wrote the plan, calibration.json and report.html to {out}."
    return "\n".join([*map(wrapped, lines), wrote, f"Next: moeplan export {quoted_out} --out {quoted_out}"])


def _waiting(outcome: Tuning) -> Benchmark | None:
    return next((benchmark for benchmark in outcome._benchmarks if benchmark.number == outcome.next), None)


def _purpose(benchmark: Benchmark) -> str:
    text = f"benchmark {benchmark.number}, {layout_text(benchmark)}: {plural(benchmark.gpus, 'GPU')}"
    if benchmark.pool:
        text += f" for about {5 * round(12 * benchmark.hours):,} minutes"
    return f"{text}. It repeats benchmark {benchmark.repeats}." if benchmark.repeats else f"{text}."


def _ended(benchmark: Benchmark) -> str:
    title = f"Benchmark {benchmark.number}, {layout_text(benchmark)}"
    if benchmark.status == "failed":
        return wrapped(f"{title}, failed: {benchmark.reason}. Layouts like it now count as less likely to run.")
    if benchmark.status == "refused":
        return wrapped(f"{title}, was refused: {benchmark.reason}")
    lines = [f"{title}:", *(f"  {line}" for line in table(result_rows(benchmark), left=0).splitlines())]
    if benchmark.is_wild:
        lines.append("An outlier is far outside its predicted interval, or far from the other runs. It is ignored.")
    return "\n".join(lines)


def _plan(now: Standing, before: Standing | None) -> str:
    figures = (
        f"{now.tok_s:,.0f} tok/s (80% interval {now.tok_s_low:,.0f} to {now.tok_s_high:,.0f}) on {now.gpus:,} GPUs"
    )
    if before is None:
        return "\n".join([f"Plan: predicted {figures}", *(f"  {pool}" for pool in now.fleet.split("; "))])
    lines = [f"Plan: predicted {figures}; it was {before.tok_s:,.0f} on {before.gpus:,}"]
    old = before.fleet.split("; ")
    new = now.fleet.split("; ")
    lines += [f"  {pool}" for pool in new if pool in old]
    lines += [f"- {pool}" for pool in old if pool not in new] + [f"+ {pool}" for pool in new if pool not in old]
    if abs(now.node_loss - before.node_loss) >= 0.05:
        lines.append(
            f"If a node fails, {now.node_loss:.0%} of the throughput is now lost; it was {before.node_loss:.0%}."
        )
    return "\n".join(lines)
