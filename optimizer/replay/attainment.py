"""Whether a deployment keeps a promise on a share of its requests, and up to which rate.

Misses come in spells, so one run that keeps the promise says little of the next. A rate must therefore hold with a
margin, and a confirmed one in several runs.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from costmodel.arrays import Floats
from optimizer.promise import Promise
from optimizer.replay.run import Run
from optimizer.replay.simulation import LONG, SHORT, Simulation

RATE_MARGIN = 1.02  # runs are made at this multiple of the rate
MISS_MARGIN = 1.25  # the misses that the load causes count this many times
STRICT_SHARE = 0.95  # above it, misses are rare enough to need more runs
RUNS, STRICT_RUNS = 2, 4
CLEARLY_HOLDS = 0.05  # after a long run with less than this share of the allowed misses, no other is made
RARE_SHARE = 0.999  # above this share, no run is long enough to see the allowed misses
RARE_RATE_MARGIN = 1.25  # takes the place of RATE_MARGIN there
MOST_MISSED_WHEN_IDLE = 0.6  # a promise for the rest would be nearly empty
RATE_STEP, ROUGH_RATE_STEP = 1.01, 1.03  # the ratio between two rates that are tried
LIGHTEST_LOAD = 0.01  # the lowest rate that is tried, as a share of the highest stable one
LOWER_RATES = (0.93, 0.85, 0.75, 0.6, 0.4, 0.2)  # these shares of the highest rate must hold too


@dataclass
class Attainment:
    """Misses are counted for each stage, as parts of what the promise allows: a rate holds if they sum to at most 1."""

    simulation: Simulation
    promise: Promise
    confirms: bool  # with several long runs; otherwise one short run decides
    misses: dict[float, Floats] = field(default_factory=dict)  # by rate: [stage], in the worst run
    runs: dict[float, list[Run]] = field(default_factory=dict)  # the long runs, by rate

    def holds(self, rate: float) -> bool:
        if rate > self._top * (1 + 1e-9) or self.idle_misses.sum() > 1:
            return False
        misses_are_rare = self._share > RARE_SHARE
        tried = rate * (RARE_RATE_MARGIN if misses_are_rare else RATE_MARGIN)
        if not self._holds_in(self.simulation.measured(tried, SHORT), rate):
            return False
        if not self.confirms:
            return True
        for simulation in self._reseeded:
            run = simulation.measured(tried, LONG)
            self.runs.setdefault(rate, []).append(run)
            if not self._holds_in(run, rate):
                return False
            if self.misses[rate].sum() < CLEARLY_HOLDS and not misses_are_rare:
                break
        return True

    def highest_rate(self, near: float = math.inf) -> float:
        """The highest rate that holds, as the rates below it do; 0 if not even a light load does.

        A guess that is `near` saves runs.
        """
        top = self._top
        step = RATE_STEP if self.confirms else ROUGH_RATE_STEP
        rates = top * step ** -np.arange(math.log(1 / LIGHTEST_LOAD, step))
        while top and (rate := self._first_that_holds(rates, near)):
            if not (failing := self._fails_below(rate)):
                return rate
            near = failing
            rates = rates[rates < near]
        return 0.0

    def _first_that_holds(self, rates: Floats, near: float) -> float:
        """The first of some falling rates that holds. It steps away from `near` in growing strides, then bisects."""
        fails = -1  # the index of a rate that fails
        holds = len(rates)  # the index of one that holds
        probe = int((rates[:-1] > near).sum())
        stride = 2
        while holds - fails > 1:
            if self.holds(rates[probe]):
                holds, probe = probe, max(probe - stride, (fails + probe) // 2)
            else:
                fails, probe = probe, min(probe + stride, (probe + holds) // 2)
            stride *= 2
        return float(rates[holds]) if holds < len(rates) else 0.0

    def _fails_below(self, rate: float) -> float | None:
        """The lowest of some lower rates that does not hold. Only a confirmed rate is checked for one."""
        lower = [share * rate for share in reversed(LOWER_RATES)] if self.confirms else []
        return next((r for r in lower if not self._holds_in(self.simulation.measured(r, SHORT), r)), None)

    def _holds_in(self, run: Run, rate: float) -> bool:
        caused = np.maximum(run.missed(self.promise.slo) - self._missed_when_idle, 0.0)
        misses = self.idle_misses + MISS_MARGIN * caused / self._allowed
        self.misses[rate] = np.maximum(misses, self.misses.get(rate, 0.0))
        return self.misses[rate].sum() <= 1

    @cached_property
    def idle_misses(self) -> Floats:
        """The misses of an idle fleet: [stage].

        A promise for the requests that an idle fleet serves in time counts none, unless most requests miss.
        """
        missed = self._missed_when_idle
        if self.promise.of_idle and missed.sum() <= MOST_MISSED_WHEN_IDLE:
            return np.zeros_like(missed)
        return missed / self._allowed

    @cached_property
    def _missed_when_idle(self) -> Floats:
        return self.simulation.idle.missed(self.promise.slo)

    @property
    def _top(self) -> float:
        return self.promise.most_load * self.simulation.delivery.requests_per_s

    @property
    def _share(self) -> float:
        return self.promise.share or 0.0

    @property
    def _allowed(self) -> float:
        """The share of all requests that may miss."""
        counted = 1 - self._missed_when_idle.sum() if self.promise.of_idle else 1.0
        return max(counted * (1 - self._share), 1e-9)

    @cached_property
    def _reseeded(self) -> list[Simulation]:
        first = self.simulation.requests.seed + 1
        count = STRICT_RUNS if self._share > STRICT_SHARE else RUNS
        return [self.simulation.with_seed(seed) for seed in range(first, first + count)]
