"""A day of traffic: equal windows, each with a rate and mean lengths. The last is followed by the first."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.specs import Trace, Workload
from studies.replay import Traffic


@dataclass(frozen=True)
class Day:
    """Arrays are [window]. It may be of any length, such as a week."""

    window_s: float
    requests_per_s: Floats
    input_len: Floats
    output_len: Floats
    cache_hit: float = 0.0
    trace: Trace | None = None  # gives the cache hits instead, and the spread of the lengths about their means
    max_context: int = 0  # the longest request that is promised, if any is

    @property
    def hours(self) -> float:
        return len(self.requests_per_s) * self.window_s / 3600

    @property
    def busiest(self) -> int:
        """The window with the most output tokens."""
        return int(np.argmax(self.requests_per_s * self.output_len))

    @property
    def extremes(self) -> list[int]:
        """The busiest window, and those at either end of the answers, the prompts and their ratio; no two alike."""
        measures = self.output_len, self.input_len, self.input_len / self.output_len
        ends = (int(end(measure)) for measure in measures for end in (np.argmin, np.argmax))
        return list({self.workload_of[window]: window for window in (*ends, self.busiest)}.values())

    @cached_property
    def workloads(self) -> list[Workload]:
        """One for each distinct pair of mean lengths."""
        if self.trace:
            return [Workload.of_trace(_stretched(self.trace, *means)) for means in self._distinct[0]]
        return [Workload.fixed(prompt, output, self.cache_hit) for prompt, output in self._distinct[0]]

    @property
    def workload_of(self) -> Ints:
        """[window]: its place in `workloads`."""
        return self._distinct[1]

    def workload(self, window: int) -> Workload:
        """As an instance must be set up for it: with room for the longest request of the whole day."""
        longest = self.max_context or max(w.longest for w in self.workloads)
        return self.workloads[self.workload_of[window]].replace(longest=longest)

    def traffic(self, window: int, seed: int) -> Traffic:
        """Its requests, without their times."""
        sample = self.trace and _stretched(self.trace, self.input_len[window], self.output_len[window], seed)
        return Traffic.of(sample, self.workload(window), seed)

    @cached_property
    def longest_output(self) -> float:
        spread = self.trace.output_len.max() / self.trace.output_len.mean() if self.trace else 1.0
        return float(self.output_len.max() * spread)

    @cached_property
    def _distinct(self) -> tuple[Floats, Ints]:
        means, index = np.unique(np.column_stack([self.input_len, self.output_len]), axis=0, return_inverse=True)
        return means, index.ravel()


def _stretched(trace: Trace, input_len: float, output_len: float, seed: int = 0) -> Trace:
    """The trace's requests with these mean lengths, in a random order and without their times."""
    order, longer = np.random.default_rng(seed).permutation(len(trace)), input_len / trace.input_len.mean()
    prompt = np.rint(trace.input_len[order] * longer).astype(np.int64).clip(1)
    output = np.rint(trace.output_len[order] * output_len / trace.output_len.mean()).astype(np.int64).clip(1)
    cached = np.minimum(np.rint(trace.cached_len[order] * longer).astype(np.int64), prompt - 1)
    return Trace(np.zeros(len(trace)), prompt, output, cached)
