"""A day of traffic: equal windows, each with a rate and mean lengths. The last is followed by the first."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.specs import Trace, Workload
from costmodel.traffic import Scale, Traffic

MOST_LENGTHS = 600  # the most pairs of mean lengths; every layout is timed at each pair


@dataclass(frozen=True)
class Day:
    """Arrays are [window]. It may be of any length, such as a week."""

    window_s: float
    requests_per_s: Floats
    input_len: Floats
    output_len: Floats
    cache_hit: float = 0.0
    trace: Trace | None = None  # gives the cache hits instead, the bursts, and the spread of the lengths
    max_context: int = 0  # the longest request that is promised, if any is
    conversations: int | None = None  # that are live in every window
    scale: Scale = "rate"
    tpot_s: float | None = None  # the pace of the answers, where the caches must make room for those that run
    _traffic: dict[int, Traffic] = field(default_factory=dict, init=False)

    @property
    def hours(self) -> float:
        return len(self.requests_per_s) * self.window_s / 3600

    @cached_property
    def busiest(self) -> int:
        """The window with the most output tokens."""
        return int(np.argmax(self.requests_per_s * self.output_len))

    @property
    def extremes(self) -> list[int]:
        """The windows with the longest prompts and answers, and with the shortest answers."""
        return [int(self.input_len.argmax()), int(self.output_len.argmax()), int(self.output_len.argmin())]

    @cached_property
    def workloads(self) -> list[Workload]:
        """One workload for each distinct pair of mean lengths."""
        if self.trace:
            return [Workload.of_trace(_stretched(self.trace, *means)) for means in self._distinct[0]]
        return [Workload.fixed(prompt, output, self.cache_hit) for prompt, output in self._distinct[0]]

    @property
    def workload_of(self) -> Ints:
        """[window]: its place in `workloads`."""
        return self._distinct[1]

    def workload(self, window: int) -> Workload:
        """The window's workload as an instance must be set up for it: with room for the day's longest request."""
        longest = self.max_context or max(w.longest for w in self.workloads)
        return self.workloads[self.workload_of[window]].replace(longest=longest)

    def traffic(self, window: int) -> Traffic:
        """The window's traffic, which does not depend on its rate."""
        lengths = int(self.workload_of[window])
        if lengths not in self._traffic:
            trace = _stretched(self.trace, *self._distinct[0][lengths]) if self.trace else None
            traffic = Traffic.of(self.workload(window), trace, self.conversations, self.scale)
            self._traffic[lengths] = traffic.answered_at(self.tpot_s) if self.tpot_s else traffic
        return self._traffic[lengths]

    @cached_property
    def longest_output(self) -> float:
        spread = self.trace.output_len.max() / self.trace.output_len.mean() if self.trace else 1.0
        return float(self.output_len.max() * spread)

    @cached_property
    def _distinct(self) -> tuple[Floats, Ints]:
        """Windows of nearly equal lengths count as one, with the longest of theirs. The busiest keeps its own."""
        lengths = np.column_stack([self.input_len, self.output_len])
        group = grouped(np.log(lengths), MOST_LENGTHS, finest=1e-6)
        longest = np.zeros((group.max() + 1, 2))
        np.maximum.at(longest, group, lengths)
        rounded = longest[group]
        rounded[self.busiest] = lengths[self.busiest]
        means, index = np.unique(rounded, axis=0, return_inverse=True)
        return means, index.ravel()


def grouped(points: Floats, most: int, finest: float) -> Ints:
    """The cell of each point, in the finest grid where they fill at most `most` cells: [point, axis] -> [point]."""
    width = finest
    while True:
        cells = ((points - points.min(axis=0)) // width).astype(np.int64)
        group = np.unique(np.ravel_multi_index(tuple(cells.T), tuple(cells.max(axis=0) + 1)), return_inverse=True)[1]
        if group.max() < most:
            return group
        width *= 1.2


def _stretched(trace: Trace, input_len: float, output_len: float) -> Trace:
    """The trace's requests with these mean lengths."""
    longer = input_len / trace.input_len.mean()
    prompt = np.rint(trace.input_len * longer).astype(np.int64).clip(1)
    output = np.rint(trace.output_len * output_len / trace.output_len.mean()).astype(np.int64).clip(1)
    cached = np.minimum(np.rint(trace.cached_len * longer).astype(np.int64), prompt - 1)
    blocks = trace.blocks
    if blocks:
        blocks = replace(blocks, tokens=max(1, round(blocks.tokens * longer)))
    return Trace(trace.arrival_s, prompt, output, cached, blocks)
