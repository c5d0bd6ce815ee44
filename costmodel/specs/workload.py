"""Traffic: a trace of requests, and the few moments of it that the cost model needs."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import Field, PositiveFloat

from costmodel.arrays import Floats, Ints, Values
from costmodel.specs.base import Spec


@dataclass(frozen=True)
class Blocks:
    """Which prompts share a prefix: those with the same leading ids. A prompt's are `ids[start:stop]`."""

    ids: Ints  # numbered from 0
    start: Ints  # [request]
    stop: Ints  # [request]
    tokens: int  # prompt tokens per id

    @classmethod
    def of(cls, ids: Ints, counts: Ints, tokens: int) -> Self:
        """Builds them from every prompt's ids in a row, of any numbering, and how many each prompt has."""
        stop = np.cumsum(counts, dtype=np.int64)
        return cls(np.unique(ids, return_inverse=True)[1].astype(np.int64), stop - counts, stop, tokens)

    def __getitem__(self, index: Ints) -> "Blocks":
        return Blocks(self.ids, self.start[index], self.stop[index], self.tokens)


@dataclass(frozen=True)
class Trace:
    """Requests by rising arrival time; every field is [request]."""

    arrival_s: Floats
    input_len: Ints
    output_len: Ints
    cached_len: Ints  # the prefix found in a cache that never evicts; always less than input_len
    blocks: Blocks | None = None
    home: Floats | None = None  # in a replay, the rank that has its prefix, as a share of all ranks; NaN if any will do

    def __len__(self) -> int:
        return len(self.arrival_s)

    @property
    def rate(self) -> float:
        """Requests per second; infinite where all come at once."""
        span_s = float(self.arrival_s[-1] - self.arrival_s[0])
        return (len(self) - 1) / span_s if span_s else math.inf


def contexts(tokens: Values, summed: Values, squared: Values) -> tuple[Values, Values]:
    """The mean context of some prompt tokens and its relative deviation, from their count and sums."""
    return summed / tokens, np.sqrt(np.maximum(squared * tokens / summed**2 - 1, 0))


class Workload(Spec):
    input_len: PositiveFloat
    output_len: PositiveFloat
    cache_hit: float = Field(ge=0, lt=1)  # share of prompt tokens that need no prefill
    decode_context: PositiveFloat  # cached tokens behind the mean output token
    prefill_context: PositiveFloat  # tokens that the mean new prompt token attends to
    longest: PositiveFloat  # input plus output of the longest request
    context_spread: float = Field(0.0, ge=0)  # the deviation of a new prompt token's context, over `prefill_context`
    length_spread: float = Field(0.0, ge=0)  # the deviation of a prompt's new tokens, over their mean

    @property
    def new_len(self) -> float:
        return self.input_len * (1 - self.cache_hit)

    @classmethod
    def fixed(cls, input_len: float, output_len: float, cache_hit: float = 0.0) -> Self:
        return cls(
            input_len=input_len,
            output_len=output_len,
            cache_hit=cache_hit,
            decode_context=input_len + output_len / 2,
            prefill_context=input_len * (1 + cache_hit) / 2,
            longest=input_len + output_len,
        )

    @classmethod
    def of_trace(cls, trace: Trace) -> Self:
        """Contexts are weighted by tokens: long outputs stay in the batch longer, and long prompts attend to more."""
        prompt = trace.input_len
        output = trace.output_len
        cached = trace.cached_len
        first, last = cached.astype(float), prompt.astype(float)
        _, spread = contexts(*((last**power - first**power).sum() / power for power in (1, 2, 3)))
        return cls(
            input_len=float(prompt.mean()),
            output_len=float(output.mean()),
            cache_hit=float(cached.sum() / prompt.sum()),
            decode_context=float(np.average(prompt + output / 2, weights=output)),
            prefill_context=float(np.average((prompt + cached) / 2, weights=prompt - cached)),
            context_spread=float(spread),
            length_spread=float(np.std(last - first) / np.mean(last - first)),
            longest=float((prompt + output).max()),
        )


DEFAULT_WORKLOAD = Workload.fixed(4383, 1210, 0.563)  # the mean request of DeepSeek's published day
