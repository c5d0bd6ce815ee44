"""The hit rate against the capacity of one LRU cache."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from costmodel.arrays import Floats, Values
from costmodel.specs import Blocks, Trace, Workload

CONVERSATION_STEPS = 1000


@dataclass(frozen=True)
class HitCurve:
    """Arrays are [step] of capacity, from none to where the hits stop rising.

    Past its own rate, a trace stands for several like it that share no prompt, and needs as many times the capacity.
    """

    source: Literal["trace", "conversations"]
    step_tokens: float
    hit: Floats
    prefill_context: Floats  # of the tokens that are left to compute
    own_rate: float = math.inf

    @classmethod
    def of_trace(cls, trace: Trace, blocks: Blocks) -> Self:
        from studies.prefix_cache.lru import savings_by_capacity

        found, spared = savings_by_capacity(blocks.ids, blocks.start, blocks.stop, blocks.tokens, trace.cached_len)
        steps, prompt = len(np.trim_zeros(found, "b")) or 1, trace.input_len.astype(float)
        found, spared = found[:steps].cumsum(), spared[:steps].cumsum()
        context = ((prompt**2).sum() / 2 - spared) / (prompt.sum() - found)
        return cls("trace", blocks.tokens, found / prompt.sum(), context, trace.rate)

    @classmethod
    def of_conversations(cls, count: int, workload: Workload) -> Self:
        """Any is as likely to speak next, so a request is warm as often as its conversation is among those kept."""
        warm, share = np.linspace(0, 1, CONVERSATION_STEPS + 1), workload.cache_hit
        context = workload.input_len / 2 * (1 - warm * share**2) / (1 - warm * share)
        return cls("conversations", count * workload.input_len / CONVERSATION_STEPS, warm * share, context)

    @property
    def ceiling(self) -> float:
        return float(self.hit[-1])

    def copies(self, rate: Values) -> Values:
        return np.maximum(1.0, rate / self.own_rate)

    def hit_with(self, tokens: Values, rate: float) -> Floats:
        steps = tokens / self.copies(rate) / self.step_tokens * (1 + 1e-9)
        return self.hit[np.minimum(steps, len(self.hit) - 1).astype(int)]

    def tokens_for(self, hit: Values, rate: Values) -> Values:
        steps = np.searchsorted(self.hit, np.minimum(hit, self.ceiling) - 1e-12)
        return np.asarray(steps * self.step_tokens * self.copies(rate))

    def most_rate(self, hit: Floats, tokens: Values) -> Floats:
        """At which so many tokens still give these hit rates; 0 where they are too few at any."""
        copies = tokens / np.maximum(self.tokens_for(hit, 0.0), 1e-9)
        return np.where(copies >= 1, np.maximum(copies, 1) * self.own_rate, 0.0)

    def context_at(self, hit: Values) -> Floats:
        return np.asarray(np.interp(hit, self.hit, self.prefill_context))

    def workload(self, like: Workload, hit: float) -> Workload:
        """Warm and cold requests mixed. The cold ones have most of the tokens to compute, and shorter contexts."""
        return like.replace(cache_hit=hit, prefill_context=float(self.context_at(hit)))
