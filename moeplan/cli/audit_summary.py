"""An audit on one screen."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from moeplan.api.auditing.changes import AuditAdvice
from moeplan.api.auditing.health import Pace, Speed
from moeplan.api.auditing.outcome import Audit
from moeplan.api.auditing.proposals import BATCH_LIMIT, BEST_FOLDER
from moeplan.cli.common import WIDTH, listed, paragraphs, table, wrapped
from moeplan.documents import remarks
from moeplan.documents.tuning_words import instance_text
from moeplan.documents.units import NO_SLO
from moeplan.documents.wording import chance_text, figure_text, more_or_less, plural

CHANGES_SHOWN = 2  # without --verbose; the batch limit and the best plan are shown as well
INDENT = " " * 5
LIMITS = {
    "batch_limit": "its batch limit",
    "chunk": "its chunk size",
    "memory": "the memory for its KV cache",
    "tpot": "the SLO",
    "ttft": "the limit on TTFT",
    "max_chunk": "its speed on the largest chunks",
    "max_batch": "its speed on the largest batch",
}
PACES = {
    "slower": "That is slower than such a deployment should be. Check for an old engine release, CUDA graphs or "
    "kernels that are switched off, preemptions, a slow network or a throttled GPU.",
    "usual": "That is usual.",
    "faster": "That is faster than most. Check that the files and --gpu describe what was measured.",
}


def summary(audit: Audit, out: Path, verbose: bool) -> str:
    notes = list(audit.assumptions)
    if audit.unread_flags:
        notes.append(f"These flags are unknown to moeplan, and do not count: {', '.join(audit.unread_flags)}.")
    files = "audit.json, and plan.json for the deployment as it runs," if audit.plan else "audit.json"
    return paragraphs(
        _running(audit),
        "\n".join([_speeds(audit), *map(wrapped, _health(audit))]),
        _changes(audit, out, verbose),
        "\n".join(map(wrapped, _placements(audit, out))),
        listed("Assumptions", notes),
        f"Wrote {files} to {out}",
    )


def _running(audit: Audit) -> str:
    gpus = sum(pool.instances * pool.gpus for pool in audit.pools)
    workload = audit.workload
    lines = [
        f"{audit.model} with {audit.engine} on {gpus:,} x {audit.gpu}",
        *(f"  {pool.phase} {pool.instances:,} x {instance_text(pool)}, from {pool.where}" for pool in audit.pools),
        f"Requests: {workload.input_len:,.0f} tokens in ({workload.cache_hit:.0%} cached), "
        f"{workload.output_len:,.0f} out",
    ]
    return "\n".join(lines)


def _speeds(audit: Audit) -> str:
    def row(name: str, speed: Speed) -> list[str | None]:
        return [name, *(figure_text(value) if value else None for value in (speed.tok_s, speed.tpot_ms, speed.ttft_ms))]

    rows: list[list[str | None]] = [["", "tok/s", "TPOT ms", "TTFT ms"]]
    if audit.measured:
        rows.append(row("Measured", audit.measured))
    is_loaded = audit.measured and audit.measured.tok_s and audit.measured.tpot_ms
    rows.append(row("Predicted at that load" if is_loaded else "Predicted at full load", audit.predicted))
    return table(rows)


def _health(audit: Audit) -> Iterator[str]:
    yield from audit.findings
    if audit.pace:
        yield _pace(audit.pace)
    limit = audit.limited_by
    if not audit.tok_s:
        yield f"The {limit.pool} pool misses {LIMITS[limit.by]} at any load."
        return
    capacity = f"{audit.tok_s:,.0f} tok/s (80% interval {audit.tok_s_low:,.0f} to {audit.tok_s_high:,.0f})"
    if audit.headroom == 0:
        capacity += ", and takes no more load"
    elif audit.headroom is not None:
        capacity += f", which is {more_or_less(audit.headroom)} than its load"
    yield f"{'It' if audit.slo == NO_SLO else 'Within the SLO it'} can deliver {capacity}."
    cause = f"is limited by {LIMITS.get(limit.by, limit.by)}, and most of its time goes to"
    subject = f"The {limit.pool} pool fills first. It" if len(audit.pools) > 1 else "It"
    yield f"{subject} {cause} {limit.bottleneck.replace('_', ' ')}."


def _pace(pace: Pace) -> str:
    measured, low, high = (more_or_less(slowdown - 1) for slowdown in (pace.slowdown, pace.low, pace.high))
    return (
        f"It takes {measured} time than predicted, going by the {pace.of}. Four clusters in five take between {low} "
        f"and {high}. {PACES[pace.verdict]}"
    )


def _changes(audit: Audit, out: Path, verbose: bool) -> str:
    if not audit.advice:
        return "No change is predicted to give 2% more."
    shown = [
        advice
        for rank, advice in enumerate(audit.advice)
        if verbose or rank < CHANGES_SHOWN or _is_best_plan(advice) or advice.change.startswith(BATCH_LIMIT)
    ]
    lines = ["What to change"]
    for number, advice in enumerate(shown, 1):
        lines += [f"{number:>3}. {_title(advice)}", wrapped(advice.note, INDENT)]
        if _is_best_plan(advice):
            if audit.best and (caution := remarks.extrapolation_in_short(audit.best)):
                lines.append(wrapped(caution, INDENT))
            best = shlex.quote(str(out / BEST_FOLDER))
            lines.append(f"{INDENT}Next: moeplan tune --config {best} --out {shlex.quote(str(out / 'tuned'))}")
            lines.append(f"{INDENT}  or: moeplan export {best} --out {best}")
        if verbose or not _is_best_plan(advice) or len(shown) == 1:
            lines += _flags(advice)
    if len(shown) < len(audit.advice):
        lines.append(f"--verbose shows all {plural(len(audit.advice), 'change')}.")
    return "\n".join(lines)


def _is_best_plan(advice: AuditAdvice) -> bool:
    return advice.options.startswith("--config")


def _title(advice: AuditAdvice) -> str:
    title = f"{advice.change[0].upper()}{advice.change[1:]}: {advice.tok_s:,.0f} tok/s"
    if advice.gain is not None:
        title += f" ({advice.gain:+.0%})"
    if advice.chance is not None:
        title += f"; the chance of a gain is {chance_text(advice.chance)}"
    return title


def _flags(advice: AuditAdvice) -> Iterator[str]:
    if advice.flags_of and len(advice.pools) > 1:
        yield f"{INDENT}In the {advice.flags_of} pool's launch command:"
    if advice.flags is None:
        return
    for verb in ("add", "change", "remove"):
        yield from _filled(f"{INDENT}{verb.capitalize():<6}", getattr(advice.flags, verb))
    if advice.flags.unmet:
        yield wrapped(f"The checkpoint or the installation, and no flag, sets {', '.join(advice.flags.unmet)}.", INDENT)
    for note in advice.flags.notes:
        yield wrapped(note, INDENT)


def _filled(label: str, flags: list[str]) -> list[str]:
    """Lines with as many flags as fit. A flag is never parted from its value."""
    lines: list[str] = []
    for flag in flags:
        if lines and len(lines[-1]) + len(flag) < WIDTH:
            lines[-1] += f" {flag}"
        else:
            lines.append(f"{' ' * len(label) if lines else label} {flag}")
    return lines


def _placements(audit: Audit, out: Path) -> Iterator[str]:
    for change in audit.placements:
        text = (
            f"Experts in {change.pool}: from {change.today} to our placement, the imbalance goes from "
            f"{change.imbalance_before:.2f} to {change.imbalance:.2f}"
        )
        if change.tok_s_before and change.tok_s:
            text += f", and {change.tok_s_before:,.0f} tok/s to {change.tok_s:,.0f}"
        yield f"{text}. {change.experts_moved:,} experts move; {out / change.file} lists them."
