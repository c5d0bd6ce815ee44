"""The table of results."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import get_args

from costmodel.specs import GIB
from engine_check.batch import Batch
from engine_check.checking import Node, Result, Verdict

NAME_WIDTH = 56


def rows(result: Result, details: bool) -> Iterator[str]:
    """The case with its verdict and each pool's figures; then the reasons."""
    gaps = [_figures(node) for node in result.leaders if node.gap is not None]
    yield f"{result.name:{NAME_WIDTH}} {result.verdict:10} {', '.join(gaps)}".rstrip()
    yield from (f"    {reason}" for reason in result.reasons)
    for node in result.leaders:
        yield from (f"    {node.started.pool}, not reached: {what}" for what in dict.fromkeys(node.answer.unreached))
        if details:
            yield from (f"      {line}" for line in _details(node))


def _figures(node: Node) -> str:
    """The planned weights against the built ones, and the engine's limit on requests over the plan's batch."""
    batch = f" {node.batch.limit}/{node.batch.planned}" if node.batch else ""
    return f"{node.started.pool} {node.gap:+.1%}{batch}"


def _details(node: Node) -> Iterator[str]:
    started = node.started
    answer = node.answer
    yield f"{started.pool}: " + shlex.join([*(f"{name}={value}" for name, value in started.env.items()), *started.argv])
    yield "  chose " + "; ".join(f"{name}: {value}" for name, value in answer.chosen.items())
    if answer.weights:
        yield "  built GiB: " + ", ".join(f"{kind} {size / GIB:.3f}" for kind, size in sorted(answer.weights.items()))
    if answer.weights and node.service:
        experts = answer.weights["experts"] + answer.weights.get("draft experts", 0)
        built = experts, sum(answer.weights.values()) - experts
        pairs = zip(("experts", "other"), node.planned_bytes, built, strict=True)
        yield "  planned/built GiB: " + ", ".join(f"{kind} {a / GIB:.3f}/{b / GIB:.3f}" for kind, a, b in pairs)
    if node.batch:
        yield from (f"  {line}" for line in _cache_details(node.batch))


def _cache_details(batch: Batch) -> Iterator[str]:
    answer = batch.answer
    for name, room in answer.rooms.items():
        parts = f"{room.fixed:,.0f} fixed and {room.per_request:,.0f} a request"
        yield f"pool of {name}: {room.size:,.0f} bytes, with {parts}, holds {room.requests:,}"
    yield f"allocated beside the pools: {batch.other_bytes:,.0f} bytes"
    yield (
        f"cache GiB: planned {batch.planned_bytes / GIB:.3f}, the engine needs {batch.needed_bytes / GIB:.3f}"
        f" and allocates {answer.cache_bytes / GIB:.3f}; {batch.spare_bytes / GIB:.3f} of the GPU stay free"
    )
    yield (
        f"requests: planned {batch.planned:,}, flag and caps {answer.max_requests:,}, memory alone {batch.held:,};"
        f" the longest has {answer.longest:,} tokens"
    )


def counts(results: Sequence[Result]) -> str:
    verdicts = Counter(result.verdict for result in results)
    leaders = [node for result in results for node in result.leaders]
    text = f"{len(results)} cases: " + ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in get_args(Verdict))
    text += f". {len(leaders)} pools, {sum(bool(node.answer.unreached) for node in leaders)} with a step not reached."
    if gaps := [node.gap for node in leaders if node.gap is not None]:
        text += f" Planned weights are {min(gaps):+.1%} to {max(gaps):+.1%} from the built ones"
        text += f", and {median(map(abs, gaps)):.2%} at the median."
    batches = [node.batch for node in leaders if node.batch and node.batch.service.role.decodes]
    if batches:
        limits = [batch.limit / batch.planned for batch in batches]
        held = [batch.held / batch.planned for batch in batches]
        text += f" In {len(batches)} pools that decode, the engine's limit is {min(limits):.2f} to {max(limits):.2f}"
        text += f" times the planned batch, and memory alone holds {min(held):.2f} to {max(held):.2f} times it."
    return text
