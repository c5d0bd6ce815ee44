"""The table of results."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import get_args

from costmodel.specs import GIB
from engine_check.checking import Node, Result, Verdict

NAME_WIDTH = 56


def rows(result: Result, details: bool) -> Iterator[str]:
    """The case with its verdict and each pool's planned weights against the built ones; then the reasons."""
    gaps = [f"{node.started.pool} {node.gap:+.1%}" for node in result.leaders if node.gap is not None]
    yield f"{result.name:{NAME_WIDTH}} {result.verdict:10} {', '.join(gaps)}".rstrip()
    yield from (f"    {reason}" for reason in result.reasons)
    for node in result.leaders:
        yield from (f"    {node.started.pool}, not reached: {what}" for what in dict.fromkeys(node.answer.unreached))
        if details:
            yield from (f"      {line}" for line in _details(node))


def _details(node: Node) -> Iterator[str]:
    started, answer = node.started, node.answer
    yield f"{started.pool}: " + shlex.join([*(f"{name}={value}" for name, value in started.env.items()), *started.argv])
    yield "  chose " + "; ".join(f"{name}: {value}" for name, value in answer.chosen.items())
    if answer.weights:
        yield "  built GiB: " + ", ".join(f"{kind} {size / GIB:.3f}" for kind, size in sorted(answer.weights.items()))
    if answer.weights and node.service:
        experts = answer.weights["experts"] + answer.weights.get("draft experts", 0)
        built = experts, sum(answer.weights.values()) - experts
        pairs = zip(("experts", "other"), node.planned_bytes, built, strict=True)
        yield "  planned/built GiB: " + ", ".join(f"{kind} {a / GIB:.3f}/{b / GIB:.3f}" for kind, a, b in pairs)


def counts(results: Sequence[Result]) -> str:
    verdicts = Counter(result.verdict for result in results)
    leaders = [node for result in results for node in result.leaders]
    text = f"{len(results)} cases: " + ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in get_args(Verdict))
    text += f". {len(leaders)} pools, {sum(bool(node.answer.unreached) for node in leaders)} with a step not reached."
    if gaps := [node.gap for node in leaders if node.gap is not None]:
        text += f" Planned weights are {min(gaps):+.1%} to {max(gaps):+.1%} from the built ones"
        text += f", and {median(map(abs, gaps)):.2%} at the median."
    return text
