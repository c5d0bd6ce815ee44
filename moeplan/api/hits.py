"""Where a problem says which prompts repeat: in its trace's block ids, or as a count of conversations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from costmodel.specs import Trace, Workload
from moeplan.documents.problem import Problem
from studies.prefix_cache import HitCurve

if TYPE_CHECKING:
    from studies.replay import Reuse


def hit_curve(problem: Problem, trace: Trace | None, workload: Workload) -> HitCurve | None:
    """None where the hit rate is taken as given."""
    if trace and trace.blocks and trace.cached_len.any():
        return HitCurve.of_trace(trace, trace.blocks)
    return HitCurve.of_conversations(problem.conversations, workload) if problem.conversations else None


def reuse(problem: Problem, trace: Trace | None, workload: Workload, seed: int) -> Reuse | None:
    """The same, as requests to replay."""
    from studies.replay import Reuse

    if trace:
        return Reuse(trace, trace.blocks) if trace.blocks and trace.cached_len.any() else None
    if problem.conversations and problem.cache_hit:
        return Reuse.of_conversations(problem.conversations, problem.cache_hit, workload, seed)
    return None
