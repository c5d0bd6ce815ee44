"""The hit rate against the capacity of one LRU cache."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from costmodel.arrays import Floats, Values
from costmodel.candidates import Candidates
from costmodel.specs import Blocks, Trace, Workload
from costmodel.specs.workload import contexts

CONVERSATION_STEPS = 1000
LEVELS = 800  # the steps of the hit rates among which a deployment's is sought
POWERS = (1, 2, 3)  # of the sums that `contexts` takes


@dataclass(frozen=True)
class HitCurve:
    """Arrays are [step] of capacity, from none to where the hits stop rising.

    Past `base_rate`, traffic stands for copies of itself that share no prompt, and needs as many times the capacity.
    """

    source: Literal["given", "trace", "conversations"]
    step_tokens: float
    hit: Floats
    prefill_context: Floats  # of the tokens that are left to compute
    context_spread: Floats
    base_rate: float = math.inf  # requests per second of one copy of the traffic

    @classmethod
    def of_trace(cls, trace: Trace, blocks: Blocks) -> Self:
        from costmodel.hits.lru import savings_by_capacity

        found = savings_by_capacity(blocks.ids, blocks.start, blocks.stop, blocks.tokens, trace.cached_len)
        found = found[: len(np.trim_zeros(found[:, 0], "b")) or 1].cumsum(axis=0)
        cold = np.array([(trace.input_len.astype(float) ** power).sum() / power for power in POWERS])
        context, spread = map(np.asarray, contexts(*(cold - found).T))
        return cls("trace", blocks.tokens, found[:, 0] / cold[0], context, spread, trace.rate)

    @classmethod
    def of_conversations(cls, count: int, workload: Workload) -> Self:
        """Each conversation is as likely to speak next, so a request is warm as often as its own is in the cache."""
        warm = np.linspace(0, 1, CONVERSATION_STEPS + 1)
        share = workload.cache_hit
        left = (workload.input_len**power / power * (1 - warm * share**power) for power in POWERS)
        context, spread = map(np.asarray, contexts(*left))
        return cls("conversations", count * workload.input_len / CONVERSATION_STEPS, warm * share, context, spread)

    @classmethod
    def of_one_prefix(cls, workload: Workload) -> Self:
        """The cached part of one prompt. A cache that is too small drops its tail, so all requests stay alike."""
        hit = np.linspace(0, workload.cache_hit, CONVERSATION_STEPS + 1)
        step_tokens = workload.input_len * workload.cache_hit / CONVERSATION_STEPS
        return cls("given", step_tokens, hit, workload.input_len * (1 + hit) / 2, np.zeros_like(hit))

    @property
    def ceiling(self) -> float:
        return float(self.hit[-1])

    def copies(self, rate: Values) -> Values:
        return np.maximum(1.0, rate / self.base_rate)

    def hit_with(self, tokens: Values, rate: Values) -> Floats:
        steps = tokens / self.copies(rate) / self.step_tokens * (1 + 1e-9)
        return self.hit[np.minimum(steps, len(self.hit) - 1).astype(int)]

    def tokens_for(self, hit: Values, rate: Values) -> Values:
        steps = np.searchsorted(self.hit, np.minimum(hit, self.ceiling) - 1e-9)
        return np.asarray(steps * self.step_tokens * self.copies(rate))

    def levels(self, ratio: float = 1.0) -> Floats:
        """Hit rates from none to the ceiling, each leaving about `ratio` times fewer tokens to compute than the last.

        At 1 they are as fine as they come. Coarser ones are among those.
        """
        finest = np.append(1 - np.geomspace(1, 1 - self.ceiling, LEVELS + 1)[:-1], self.ceiling)
        stride = max(1, int(LEVELS * math.log(ratio) / max(-math.log1p(-self.ceiling), 1e-9)))
        return np.unique([0.0, *finest[::-stride]])

    def at_hits(self, c: Candidates, hit: Values) -> Candidates:
        return c.replace(new_len=c.input_len * (1 - hit), **self._contexts(hit))

    def workload(self, base: Workload, hit: float) -> Workload:
        return base.replace(cache_hit=hit, **{name: float(value) for name, value in self._contexts(hit).items()})

    def _contexts(self, hit: Values) -> dict[str, Floats]:
        """The contexts of warm and cold requests mixed. Cold ones have most tokens to compute, and shorter contexts."""
        names = "prefill_context", "context_spread"
        return {name: np.asarray(np.interp(hit, self.hit, getattr(self, name))) for name in names}
