"""The largest batch that each layout can run.

Here a batch is a whole number of units: requests per microbatch and attention rank, or pages of prompt tokens.
Throughput, time per token and memory all rise with it, so the best batch is the largest that passes the checks, and
bisection finds it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from constraints import Check, Slo, batch_checks, excesses, passing
from constraints.check import at_most
from costmodel.arrays import Floats, Values
from costmodel.candidates import Candidates
from costmodel.prefix_cache import tokens_per_gpu
from costmodel.serving import CHUNK, Estimates, estimate
from costmodel.system import System

PAGE_TOKENS = 256  # a multiple of every engine's page size
MAX_RANK_REQUESTS = 4096  # per attention rank
CHUNKS_PER_STAGE = 6  # past this, the cost of each pass outweighs a pipeline's shorter bubble


@dataclass(frozen=True)
class Batcher:
    """Chooses and scores batches for the layouts of one system."""

    system: System
    pinned: bool = False  # the layouts come with their batch, which counts as one unit
    retention: float = 0.0  # the task's

    def limit(self, c: Candidates) -> Floats:
        """The largest batch that is tried."""
        if self.pinned:
            return np.ones(len(c))
        if self.system.role.decodes:
            return MAX_RANK_REQUESTS // c.column("microbatches")
        return np.zeros(len(c)) + self.system.engine.largest_chunk(c.prompt_cp) // PAGE_TOKENS

    def near_one_prompt(self, c: Candidates) -> list[Floats]:
        """The prefill batches just below and above the mean prompt."""
        pages = np.clip(c.new_len / PAGE_TOKENS, 1, self.limit(c))
        return [np.floor(pages), np.ceil(pages)]

    def with_batch(self, c: Candidates, batch: Values) -> Candidates:
        if self.pinned:
            return c
        unit = c.microbatches if self.system.role.decodes else PAGE_TOKENS
        return c.replace(**{self.system.role.batch_field: batch * unit / (c.stage_gpus / c.dp)})

    def score(self, c: Candidates, batch: Values, slo: Slo) -> tuple[Estimates, list[Check]]:
        """Where prefixes would be evicted too soon, a prefill instance gets fewer prompts, and others a lower cap."""
        system, c = self.system, self.with_batch(c, batch)
        e = estimate(system, c)
        checks = batch_checks(system, c, e, slo)
        if not (self.retention and system.role.prefills):
            return e, checks
        rate = tokens_per_gpu(system, c, e.memory) / self.retention
        if system.role.decodes:
            message = "serves {need:.3g} requests/s per GPU, and keeps their prefixes long enough only at {limit:.3g}"
            return e, [*checks, at_most("prefix_cache", e.tok_s_per_gpu / c.output_len, rate + 1e-12, message)]
        return replace(e, tok_s_per_gpu=np.minimum(e.tok_s_per_gpu, rate * c.new_len)), checks

    def max_batch(self, c: Candidates, slo: Slo) -> tuple[Floats, Floats]:
        """Each layout's batch, and its tokens per second and GPU with it; both 0 where no batch passes."""
        batch, rate = np.zeros(len(c)), np.zeros(len(c))
        for rows in chunks(len(c)):
            limits = replace(slo, tpot_s=slo.tpot_s[rows]) if isinstance(slo.tpot_s, np.ndarray) else slo
            batch[rows], rate[rows] = self._bisect(c[rows], limits)
        return batch, rate

    def _bisect(self, c: Candidates, slo: Slo) -> tuple[Floats, Floats]:
        low, rate = np.zeros(len(c)), np.zeros(len(c))
        probe = high = self.limit(c)
        while np.any(undecided := low < high):
            probe = np.maximum(probe, 1)
            e, checks = self.score(c, probe, slo)
            passes = rises = passing(checks, len(c))
            if self.system.role.sends_cache:  # more tokens shorten the TTFT, until a prompt has too few chunks
                chunks_wanted = np.maximum(1, CHUNKS_PER_STAGE * (c.pp - 1))
                too_few = (probe * PAGE_TOKENS * chunks_wanted < c.new_len) & (not self.pinned)
                rises = passes | (too_few & passing([k for k in checks if k.name != "ttft"], len(c)))
            rate = np.where(undecided & rises, e.tok_s_per_gpu * passes, rate)
            low, high = np.where(undecided & rises, probe, low), np.where(undecided & ~rises, probe - 1, high)
            probe = np.ceil((low + high) / 2)
        return low * (rate > 0), rate

    def limited_by(self, c: Candidates, batch: Floats, slo: Slo) -> list[str]:
        """The check that one more unit would fail by the most."""
        if self.pinned:
            return ["pin"] * len(c)
        _, checks = self.score(c, batch + 1, slo)
        excess = excesses(checks, len(c))
        top = "max_batch" if self.system.role.decodes else "max_chunk"
        return [checks[worst].name if excess[worst, i] > 0 else top for i, worst in enumerate(excess.argmax(axis=0))]


def chunks(size: int) -> Iterator[slice]:
    return (slice(start, start + CHUNK) for start in range(0, size, CHUNK))
