"""What a deployment is asked to serve: the requests, the prefixes that they share, and how they arrive."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from costmodel.hits.curve import HitCurve
from costmodel.specs import Trace, Workload

# How a trace is brought to another rate. `rate` keeps its clock, and so its bursts' length; `clock` rescales time.
Scale = Literal["rate", "clock"]
SHARED_PREFIX = 1  # as the count of conversations: all prompts start alike, so their hits need next to no room


@dataclass(frozen=True)
class Traffic:
    workload: Workload  # with the hits of a cache that never evicts
    trace: Trace | None = None  # without one, all requests have the workload's lengths and arrive at random
    conversations: int | None = None
    hit_curve: HitCurve | None = None  # None where the workload's hits are taken as given
    scale: Scale = "rate"
    rate: float = math.inf  # requests per second; without a limit, the deployment is saturated
    concurrency: float | None = None  # instead: so many clients, and each sends a request when its last one ends
    paced: bool = False  # those clients joined one by one, and the figures are those of the filled deployment

    @classmethod
    def of(
        cls, workload: Workload, trace: Trace | None = None, conversations: int | None = None, scale: Scale = "rate"
    ) -> Self:
        """Traffic whose hits follow from capacity, if a trace's block ids or a count of conversations tell how."""
        curve = None
        if trace and trace.blocks and trace.cached_len.any():
            curve = HitCurve.of_trace(trace, trace.blocks)
        elif conversations and conversations != SHARED_PREFIX and not trace:
            curve = HitCurve.of_conversations(conversations, workload)
        return cls(workload, trace, conversations, curve, scale)

    @property
    def requests_differ(self) -> bool:
        """Whether requests differ in their lengths, or in being warm or cold."""
        return bool(self.trace or (self.hit_curve and self.conversations))

    def at(self, rate: float) -> Self:
        return replace(self, rate=rate)

    def with_hits(self, share: float) -> Self:
        """The mean request with another share of its prompt cached."""
        workload = Workload.fixed(self.workload.input_len, self.workload.output_len, share)
        return replace(self, workload=workload.replace(longest=self.workload.longest), hit_curve=None)

    @property
    def needs_routing(self) -> bool:
        """Whether a prompt has its hits only in the cache that holds its own prefix.

        A shared prefix is in every cache, and a trace without block ids records the hits that it really had.
        """
        if self.trace:
            return self.hit_curve is not None
        return self.workload.cache_hit > 0 and self.conversations != SHARED_PREFIX

    def answered_at(self, tpot_s: float) -> Self:
        """This traffic, with room for the prefix of every request that is being answered at this pace.

        A conversation waits for its answer, so a rate takes at least that many of them, however few were given.
        """
        if self.trace or self.conversations == SHARED_PREFIX or not (self.workload.cache_hit and tpot_s):
            return self
        curve = self.hit_curve or HitCurve.of_one_prefix(self.workload)
        base_rate = (self.conversations or 1) / (tpot_s * self.workload.output_len)
        return replace(self, hit_curve=replace(curve, base_rate=base_rate))
