"""The largest batch that each layout can run.

Here a batch is a whole number of units: requests per microbatch and attention rank, or pages of prompt tokens.
Throughput, time per token and memory all rise with it, so the best batch is the largest that passes the checks.
They rise almost in proportion, so Newton's method finds it in a few steps, and bisection takes over where it does not.
Each step tries neighbouring batches: two, or more where the layouts are so few that this costs nothing.
A prefill instance's TTFT first falls with its chunk and then rises, so it bars a larger one only where it rises.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from constraints import TOLERANCE, Check, Slo, batch_checks, excesses
from constraints.check import at_most
from costmodel.arrays import Floats, Ints, Values
from costmodel.candidates import Candidates
from costmodel.hits.curve import HitCurve
from costmodel.memory import memory
from costmodel.prefix_cache import prefix_tokens_per_gpu
from costmodel.serving import CHUNK, Estimates, estimate, requests_per_gpu_s
from costmodel.system import System

PAGE_TOKENS = 256  # a multiple of every engine's page size
MAX_RANK_REQUESTS = 4096  # per attention rank
FIRST_REQUESTS = 32.0
NEWTON_STEPS = 5
FREE_CANDIDATES = 2000  # a pass over so many takes about as long as one over a few
MOST_PROBES = 16


class Scored(NamedTuple):
    estimates: Estimates
    checks: list[Check]
    rate: Values  # requests per second and GPU


@dataclass(frozen=True)
class Batcher:
    """Chooses and scores batches for the layouts of one system."""

    system: System
    pinned: bool = False  # the layouts come with their batch, which counts as one unit
    hit_curve: HitCurve | None = None  # with one, each candidate must hold the prefixes for its own hit rate

    def limit(self, c: Candidates) -> Floats:
        """The largest batch that is tried."""
        if self.pinned:
            return np.ones(len(c))
        if self.system.role.decodes:
            return MAX_RANK_REQUESTS // c.column("microbatches")
        return np.zeros(len(c)) + self.system.engine.largest_chunk(c.prompt_cp) // PAGE_TOKENS

    def quickest_chunks(self, c: Candidates) -> list[Floats]:
        """The prefill batches that may have the least TTFT: those around one prompt, and a pipeline's smaller one."""
        pages = np.clip(c.new_len / PAGE_TOKENS, 1, self.limit(c))
        pipelined = [np.maximum(self._largest(c, Slo(ttft_s=1e-9))[0], 1)] if np.any(c.pp > 1) else []
        return [np.floor(pages), np.ceil(pages), *pipelined]

    def with_batch(self, c: Candidates, batch: Values) -> Candidates:
        if self.pinned:
            return c
        unit = c.microbatches if self.system.role.decodes else PAGE_TOKENS
        return c.replace(**{self.system.role.batch_field: batch * unit / (c.stage_gpus / c.dp)})

    def score(self, c: Candidates, batch: Values, slo: Slo) -> Scored:
        """`batch` may be [probe, layout]; what depends on the layout alone is then computed once.

        Where prefixes would be evicted too soon, a prefill instance gets fewer prompts, and others a lower cap.
        """
        system = self.system
        c = self.with_batch(c.compact(), batch)
        e = estimate(system, c)
        if with_all_hits := self._with_all_hits(c, slo):
            e = replace(e, ttft_s=np.maximum(e.ttft_s, with_all_hits.ttft_s))
        checks = batch_checks(system, c, e, slo)
        rate = requests_per_gpu_s(system, c, e)
        if not self.hit_curve or math.isinf(self.hit_curve.base_rate):
            return Scored(e, checks, rate)
        held = prefix_tokens_per_gpu(system, c, e.memory) / np.maximum(self._tokens_needed(c), 1e-9)
        most_rate = held * self.hit_curve.base_rate
        if not system.role.decodes:
            return Scored(e, checks, np.minimum(rate, most_rate))
        message = "serves {need:.3g} requests/s per GPU, and keeps their prefixes long enough only at {limit:.3g}"
        return Scored(e, [*checks, at_most("prefix_cache", rate, most_rate + 1e-12, message)], rate)

    def _with_all_hits(self, c: Candidates, slo: Slo) -> Estimates | None:
        """The estimates at the highest hit rate, where a lighter load has more hits that could break the TTFT SLO."""
        curve = self.hit_curve
        if not curve or curve.source == "trace" or math.isinf(curve.base_rate) or math.isinf(slo.ttft_s) or self.pinned:
            return None
        return estimate(self.system, curve.at_hits(c, curve.ceiling))

    def fewest_instances(self, c: Candidates, batch: Floats) -> Values:
        """The fewest instances that hold the prefixes for each candidate's hit rate."""
        if not self.hit_curve:
            return 1.0
        used = memory(self.system, self.with_batch(c, np.maximum(batch, 1)))
        held = prefix_tokens_per_gpu(self.system, c, used) * c.gpus
        return np.maximum(np.ceil(self._tokens_needed(c) / np.maximum(held, 1) - 1e-9), 1)

    def _tokens_needed(self, c: Candidates) -> Values:
        return self.hit_curve.tokens_for(1 - c.new_len / c.input_len, 0.0) if self.hit_curve else 0.0

    def max_batch(self, c: Candidates, slo: Slo, near: Floats | None = None) -> tuple[Floats, Floats]:
        """Each layout's batch, and its requests per second and GPU with it; both 0 where no batch passes.

        `near` only saves steps: it is where the search starts.
        """
        batch, rate = self._largest(c, slo, near)
        return batch * (rate > 0), rate

    def _largest(self, c: Candidates, slo: Slo, near: Floats | None = None) -> tuple[Floats, Floats]:
        """The largest batch that no check bars, and its rate; that is 0 if it fails one all the same."""
        low, rate = np.zeros((2, len(c)))
        high = self.limit(c) + 1  # the batch is at least `low`, and less than this
        usual = FIRST_REQUESTS if self.system.role.decodes else np.inf
        guess = np.full(len(c), usual if near is None else near)
        for step in itertools.count():
            undecided = np.flatnonzero(high - low > 1)
            if not len(undecided):
                break
            if step >= NEWTON_STEPS:
                guess = (low + high) / 2
            probes = min(max(FREE_CANDIDATES // len(undecided), 2), MOST_PROBES)
            for chunk in chunks(len(undecided), CHUNK // probes):
                rows = undecided[chunk]
                first = np.minimum(np.floor(guess[rows]) - (probes // 2 - 1), high[rows] - probes)
                first = np.maximum(first, low[rows] + 1)
                batches = first + np.arange(probes)[:, None]  # [probe, row]
                excess, rates = self._probe(c, rows, batches, slo)
                allowed = (excess.max(axis=0) <= 0) & (batches < high[rows])
                passed = np.cumprod(allowed, axis=0).sum(axis=0)  # the probes before the first that is barred
                rate[rows] = np.where(passed > 0, rates[passed - 1, np.arange(len(rows))], rate[rows])
                low[rows] = np.where(passed > 0, first + passed - 1, low[rows])
                high[rows] = np.where(passed < probes, first + passed, high[rows])
                slopes = np.maximum(excess[:, -1] - excess[:, 0], 1e-30) / (probes - 1)
                guess[rows] = first - (excess[:, 0] / slopes).max(axis=0)
        return low, rate

    def _probe(self, c: Candidates, rows: Ints, batch: Floats, slo: Slo) -> tuple[Floats, Floats]:
        """By how much each check bars a larger batch: [check, probe, row]. And the rates, 0 where a check fails."""
        c = c[rows]
        tpot_s, receive_s = (np.take(limit, rows, mode="clip") for limit in (slo.tpot_s, slo.receive_s))
        e, checks, rate = self.score(c, batch, Slo(tpot_s, slo.ttft_s, receive_s))
        excess = excesses(checks, batch.shape) - TOLERANCE
        rate = np.where(excess.max(axis=0) <= 0, rate, 0.0)
        if self.system.role.sends_cache and not self.pinned:
            falls = np.diff(np.broadcast_to(e.ttft_s, batch.shape), axis=0) < 0
            still_falling = np.concatenate([falls[:1], falls])
            too_few = np.where(c.pp > 1, still_falling, batch * PAGE_TOKENS < c.new_len)
            excess[[check.name for check in checks].index("ttft"), too_few] = -1
        return excess, rate

    def limited_by(self, c: Candidates, batch: Floats, slo: Slo) -> list[str]:
        """The check that one more unit would fail by the most."""
        if self.pinned:
            return ["pin"] * len(c)
        checks = self.score(c, batch + 1, slo).checks
        excess = excesses(checks, len(c))
        top = "max_batch" if self.system.role.decodes else "max_chunk"
        return [checks[worst].name if excess[worst, i] > 0 else top for i, worst in enumerate(excess.argmax(axis=0))]


def chunks(size: int, each: int = CHUNK) -> Iterator[slice]:
    return (slice(start, start + each) for start in range(0, size, each))
