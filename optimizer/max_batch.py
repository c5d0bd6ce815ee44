"""The heaviest load that each layout bears.

A load is a whole number of steps: requests per microbatch and attention rank, or pages of prompt tokens. Throughput,
time per token and memory all rise with it, so the best load is the largest that passes, and bisection finds it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from constraints.check import Check, passing
from constraints.load import Slo, load_checks
from costmodel.candidates import Array, Candidates
from costmodel.serving.estimates import CHUNK, Estimates, estimate
from costmodel.system import System

PAGE_TOKENS = 256  # a multiple of every engine's page size
MAX_REQUESTS = 4096  # per attention rank


@dataclass(frozen=True)
class Loader:
    """Puts loads on the layouts of one system."""

    system: System
    pinned: bool = False  # the layouts come with their load, which counts as one step

    @property
    def field(self) -> str:
        return "tokens_per_gpu" if self.system.phase == "prefill" else "batch_per_gpu"

    def most_steps(self, c: Candidates) -> Array:
        if self.pinned:
            return np.ones(len(c))
        prefill = self.system.phase == "prefill"
        return np.zeros(len(c)) + (
            self.system.engine.max_chunk // PAGE_TOKENS if prefill else MAX_REQUESTS // c.microbatches
        )

    def steps_near_one_prompt(self, c: Candidates) -> list[Array]:
        pages = np.clip(c.new_len / PAGE_TOKENS, 1, self.most_steps(c))
        return [np.floor(pages), np.ceil(pages)]

    def loaded(self, c: Candidates, steps: Array) -> Candidates:
        if self.pinned:
            return c
        step = PAGE_TOKENS if self.system.phase == "prefill" else c.microbatches
        return c.replace(**{self.field: steps * step / c.attention_tp})

    def score(self, c: Candidates, steps: Array, slo: Slo) -> tuple[Estimates, list[Check]]:
        c = self.loaded(c, steps)
        e = estimate(self.system, c)
        return e, load_checks(self.system, c, e, slo)

    def heaviest(self, c: Candidates, slo: Slo, at_most: Array = None) -> tuple[Array, Array]:
        """Each layout's steps and its tokens per second and GPU at them; both 0 where no load passes."""
        at_most = self.most_steps(c) if at_most is None else at_most
        steps, rate = np.zeros(len(c)), np.zeros(len(c))
        for rows in chunks(len(c)):
            limits = Slo(*(limit[rows] if np.ndim(limit) else limit for limit in (slo.tpot_s, slo.ttft_s)))
            steps[rows], rate[rows] = self._bisect(c[rows], limits, at_most[rows])
        return steps, rate

    def _bisect(self, c: Candidates, slo: Slo, high: Array) -> tuple[Array, Array]:
        low, rate, probe = np.zeros(len(c)), np.zeros(len(c)), high
        while np.any(undecided := low < high):
            probe = np.maximum(probe, 1)
            e, checks = self.score(c, probe, slo)
            passes = rises = passing(checks, len(c))
            if self.system.phase == "prefill":  # until one pass holds a whole prompt, more tokens shorten the TTFT
                too_few = (probe * PAGE_TOKENS < c.new_len) & (not self.pinned)
                rises = passes | (too_few & passing([k for k in checks if k.name != "ttft"], len(c)))
            rate = np.where(undecided & rises, e.tok_s_per_gpu * passes, rate)
            low, high = np.where(undecided & rises, probe, low), np.where(undecided & ~rises, probe - 1, high)
            probe = np.ceil((low + high) / 2)
        return low * (rate > 0), rate

    def limited_by(self, c: Candidates, steps: Array, slo: Slo) -> list[str]:
        """The constraint that one more step would break by the most."""
        if self.pinned:
            return ["pin"] * len(c)
        _, checks = self.score(c, steps + 1, slo)
        excess = np.array([np.broadcast_to(check.excess, len(c)) for check in checks])
        top = "max_chunk" if self.system.phase == "prefill" else "max_batch"
        return [checks[worst].name if excess[worst, i] > 0 else top for i, worst in enumerate(excess.argmax(axis=0))]


def chunks(size: int) -> Iterator[slice]:
    return (slice(start, start + CHUNK) for start in range(0, size, CHUNK))
