"""What `moeplan place` shows to people."""

import click

from moeplan.cli.common import WIDTH, table
from moeplan.documents.placement import Before, Move, Placement, Throughput
from moeplan.documents.wording import plural

_MOVES_SHOWN = 5


def summary(placement: Placement, windows: int) -> str:
    p = placement
    groups = f"{p.groups} routing groups on {p.nodes} nodes" if p.groups else "any expert may go on any node"
    rows = [
        ("Loads", f"{len(p.layers)} MoE layers of {p.num_experts} experts, {plural(windows, 'window')}"),
        ("Slots", f"{p.slots_per_gpu} on each of {p.gpus} GPUs, with {plural(p.redundant, 'redundant expert')}"),
        ("Rules", f"{p.dispatch} dispatch among replicas; {groups}"),
        ("Imbalance", f"{p.imbalance:.4f}  (busiest GPU over the mean, on these loads)"),
        (
            "Lower bound",
            f"{p.lower_bound:.4f}  (no placement can do better; the gap is {p.imbalance / p.lower_bound - 1:.2%})",
        ),
    ]
    if p.before:
        rows += _before_rows(p.before)
    rows.append(("Throughput", _throughput_text(p.throughput)))
    parts = [table(rows, left=2)]
    if p.throughput:
        parts.append(click.wrap_text(_assumptions(p.throughput, p.gpus), WIDTH))
    if p.moves:
        parts.append(_first_moves(p.moves))
    return "\n\n".join(parts)


def _before_rows(before: Before) -> list[tuple[str, str]]:
    what = "the running placement" if before.placement == "running" else "checkpoint order"
    size = "; give --model for their bytes" if before.moved_bytes is None else f", {before.moved_bytes / 1e9:,.2f} GB"
    return [("Before", f"{before.imbalance:.4f}  ({what})"), ("Moves", f"{before.moved_experts:,}{size}")]


def _throughput_text(throughput: Throughput | None) -> str:
    if throughput is None:
        return "give --model, with your --gpu and --engine, for tok/s before and after"
    before = throughput.tok_s_before
    after = throughput.tok_s
    if before is None or after is None:
        return "not predicted"
    return f"{before:,.0f} tok/s before, {after:,.0f} after ({after / before - 1:+.1%})"


def _assumptions(throughput: Throughput, gpus: int) -> str:
    instance = f"decode instance of {gpus:,} x {throughput.gpu} with {throughput.engine}"
    if throughput.kv_dtype is None:
        return f"A {instance} would not run with this placement: {throughput.note}. Check --gpu and --engine."
    text = (
        f"Predicted for one {instance}: a batch of {throughput.batch_per_gpu:,} per GPU, {throughput.context:,} tokens "
        f"of context, {throughput.kv_dtype.upper()} cache, DP attention and no MTP."
    )
    return f"{text} But {throughput.note}." if throughput.note else text


def _first_moves(moves: list[Move]) -> str:
    shown = [(m.layer, m.gpu, m.slot, m.old_expert, m.new_expert) for m in moves[:_MOVES_SHOWN]]
    rest = f"\n... placement.json lists all {len(moves):,}" if len(moves) > len(shown) else ""
    return table([("Layer", "GPU", "Slot", "Old expert", "New expert"), *shown], left=0) + rest
