"""A replay of any length. To fit in memory, a long one is cut into parts that each start with an empty fleet."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from costmodel.specs import Trace
from optimizer.replay.requests import Requests
from optimizer.replay.run import Run
from optimizer.replay.simulation import Simulation

PART_REQUESTS = 2_000_000
FILLING_TURNOVERS = 20  # in a shorter run, the start and the drain flatter the percentiles

Arrivals = Callable[[Requests, int], Trace]  # so many of those requests, with their times


class Replayed(NamedTuple):
    run: Run  # all parts together, with only each request's times
    parts: int
    duration_s: float
    tokens: float
    steady_tok_s: float | None  # None where a part is too short to measure a filled fleet
    cache_hit: float

    @property
    def tok_s(self) -> float:
        return self.tokens / self.duration_s if self.duration_s else 0.0

    @classmethod
    def of(cls, simulation: Simulation, arrivals: Arrivals, count: int, rate: float) -> Self:
        parts = -(-count // max(PART_REQUESTS, FILLING_TURNOVERS * simulation.turnover(rate)))
        edges = [count * part // parts for part in range(parts + 1)]
        seed = simulation.requests.seed
        output_len = np.empty(count, np.int64)
        ttft_s, rest_s = np.empty((2, count), float if parts == 1 else "f4")
        totals = np.zeros(4)
        rates = []
        for part, (start, stop) in enumerate(itertools.pairwise(edges)):
            requests = arrivals(replace(simulation.requests, seed=seed + part, first=start), stop - start)
            run = simulation.cluster.run(requests, seed + part)
            output_len[start:stop], ttft_s[start:stop], rest_s[start:stop] = run.output_len, run.ttft_s, run.rest_s
            duration_s = max(run.end_s - requests.arrival_s[0], 0.0)
            tokens = float(run.tokens_by(run.end_s))
            totals += duration_s, tokens, requests.cached_len.sum(), requests.input_len.sum()
            if window := simulation.window(rate, stop - start):
                rates.append(run.tok_s(window))
        duration_s, tokens, cached, prompt = totals.tolist()
        untimed = np.broadcast_to(np.nan, count)
        times = Run(output_len, ttft_s, rest_s, untimed, untimed, [], 1.0)
        return cls(times, parts, duration_s, tokens, float(np.mean(rates)) if rates else None, cached / prompt)
