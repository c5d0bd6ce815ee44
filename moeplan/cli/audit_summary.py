"""An audit on one screen."""

from collections.abc import Iterator
from pathlib import Path

from moeplan.api.auditing.changes import AuditAdvice
from moeplan.api.auditing.health import Speed
from moeplan.api.auditing.outcome import Audit
from moeplan.api.auditing.proposals import BEST_FOLDER
from moeplan.cli.common import table
from moeplan.cli.summary import wrapped
from moeplan.documents.tuning_words import instance_text
from moeplan.documents.units import NO_SLO
from moeplan.documents.wording import chance_text, figure_text

LIMITS = {
    "batch_limit": "its batch limit",
    "chunk": "its speed at its chunk size",
    "memory": "the memory for its KV cache",
    "tpot": "the SLO",
    "ttft": "the limit on TTFT",
    "max_chunk": "its speed on full passes",
    "max_batch": "its speed on the largest batch",
}
PACES = {
    "slower": "That is slower than such a deployment should be. Check for an old engine release, CUDA graphs or "
    "kernels that are switched off, preemptions, a slow network or a throttled GPU.",
    "usual": "That is usual.",
    "faster": "That is faster than most. Check that the files and --gpu describe what was measured.",
}


def summary(audit: Audit, out: Path) -> str:
    w = audit.workload
    running = [f"{audit.model} with {audit.engine} on {sum(p.instances * p.gpus for p in audit.pools):,} x {audit.gpu}"]
    running += [f"  {p.phase} {p.instances:,} x {instance_text(p)}, from {p.where}" for p in audit.pools]
    running.append(f"Requests: {w.input_len:,.0f} tokens in ({w.cache_hit:.0%} cached), {w.output_len:,.0f} out")
    advice = [line for number, own in enumerate(audit.advice, 1) for line in _advice(number, own, out)]
    notes = [*audit.assumptions]
    if audit.unread_flags:
        notes.append(f"These flags are unknown to moeplan, and do not count: {', '.join(audit.unread_flags)}.")
    parts = [
        running,
        [_speeds(audit), *map(wrapped, _health(audit))],
        ["What to change", *advice] if advice else ["No change is predicted to give 2% more."],
        list(map(wrapped, _placements(audit, out))),
        ["Assumptions", *(wrapped(note, "  ") for note in notes)],
        [f"Wrote audit.json{', and plan.json for the deployment as it runs,' if audit.plan else ''} to {out}"],
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _speeds(audit: Audit) -> str:
    def row(name: str, speed: Speed) -> list[str | None]:
        return [name, *(figure_text(own) if own else None for own in (speed.tok_s, speed.tpot_ms, speed.ttft_ms))]

    if audit.measured is None:
        return table([["At full load", "tok/s", "TPOT ms", "TTFT ms"], row("Predicted", audit.predicted)])
    is_loaded = audit.measured.tok_s and audit.measured.tpot_ms
    predicted = row("Predicted" if is_loaded else "Predicted at full load", audit.predicted)
    return table([["", "tok/s", "TPOT ms", "TTFT ms"], row("Measured", audit.measured), predicted])


def _health(audit: Audit) -> Iterator[str]:
    yield from audit.findings
    if pace := audit.pace:
        yield (
            f"By the {pace.of}, it takes {pace.slowdown:.2f} times the predicted time; "
            f"80% of clusters take {pace.low:.2f} to {pace.high:.2f}. {PACES[pace.verdict]}"
        )
    limit = audit.limited_by
    if not audit.tok_s:
        yield f"The {limit.pool} pool misses {LIMITS[limit.by]} at any load."
        return
    capacity = f"{audit.tok_s:,.0f} tok/s (80% interval {audit.tok_s_low:,.0f} to {audit.tok_s_high:,.0f})"
    if audit.headroom == 0:
        capacity += ", and takes no more load"
    elif audit.headroom is not None:
        capacity += f", which is {abs(audit.headroom):.0%} {'more' if audit.headroom > 0 else 'less'} than its load"
    yield f"{'It' if audit.slo == NO_SLO else 'Within the SLO it'} can deliver {capacity}."
    yield (
        f"The {limit.pool} pool limits it, by {LIMITS.get(limit.by, limit.by)}. "
        f"Most of that pool's time goes to {limit.bottleneck.replace('_', ' ')}."
    )


def _advice(number: int, advice: AuditAdvice, out: Path) -> Iterator[str]:
    gain = "" if advice.gain is None else f" ({advice.gain:+.0%})"
    chance = "" if advice.chance is None else f"; the chance of a gain is {chance_text(advice.chance)}"
    yield f"{number:>3}. {advice.change[0].upper()}{advice.change[1:]}: {advice.tok_s:,.0f} tok/s{gain}{chance}"
    yield wrapped(advice.note, " " * 5)
    if advice.options.startswith("--config"):
        yield f"     Next: moeplan tune --config {out / BEST_FOLDER}, or moeplan export {out / BEST_FOLDER}"
    if advice.flags_of and len(advice.pools) > 1:
        yield f"     In the {advice.flags_of} pool's line:"
    if advice.flags is None:
        return
    for verb in ("add", "change", "remove"):
        if flags := getattr(advice.flags, verb):
            yield f"     {verb.capitalize():<7}" + f"\n{' ' * 12}".join(flags)
    if advice.flags.unmet:
        yield wrapped(
            f"The checkpoint or the installation, and no flag, sets {', '.join(advice.flags.unmet)}.", " " * 5
        )
    yield from (wrapped(note, " " * 5) for note in advice.flags.notes)


def _placements(audit: Audit, out: Path) -> Iterator[str]:
    for own in audit.placements:
        speeds = f", and {own.tok_s_before:,.0f} tok/s to {own.tok_s:,.0f}" if own.tok_s_before and own.tok_s else ""
        yield (
            f"Experts in {own.pool}: from {own.today} to our placement, the imbalance goes from "
            f"{own.imbalance_before:.2f} to {own.imbalance:.2f}{speeds}. {own.experts_moved:,} experts move; "
            f"{out / own.file} lists them."
        )
