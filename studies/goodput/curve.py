"""A pool's goodput, for each part of the allowed misses that it may use.

Long prompts miss in prefill and short answers in decode, at almost any load. So the phases' misses add up, and one
rate for each pool would not say what they carry together.
"""

import math
from collections.abc import Callable

import numpy as np

from costmodel.arrays import Floats
from studies.goodput.goal import Goal
from studies.replay import Steady

PARTS = np.linspace(0, 1, 41)  # of the allowed misses
NEXT_TO_NONE = 0.1  # of them; from there they are taken to fall with the load
UP, DOWN = 1.2, 0.7  # steps between the loads that are replayed
LIGHTEST_LOAD = 0.05  # of the highest stable one
HALVINGS = 2  # of the step in which the misses pass their limit


def goodput_curve(goal: Goal, steady: Steady, near: float | None = None) -> Floats:
    """Requests per second: [part]. It is 0 where even a light load misses more."""
    top, allowed = steady.highest_stable_rate, 1 - goal.aim
    if not top:
        return np.zeros_like(PARTS)
    misses = _probed(lambda rate: 1 - steady.attainment(rate, goal.task.slo), min(near or top, top), top, allowed)
    if misses[min(misses)] <= NEXT_TO_NONE * allowed:
        misses[0.0] = 0.0
    rates = sorted(misses)
    rising = np.maximum.accumulate([misses[rate] for rate in rates])
    # Queues grow faster than in proportion, so the root of the misses is nearer to a line.
    return np.interp(np.sqrt(PARTS * allowed), np.sqrt(rising), rates, left=0.0)


def _probed(replay: Callable[[float], float], first: float, top: float, allowed: float) -> dict[float, float]:
    """The share of misses by rate, from a load with next to none up to one with too many."""
    misses = {first: replay(first)}
    while misses[rate := max(misses)] <= allowed and rate < top:
        rate = min(UP * rate, top)
        misses[rate] = replay(rate)
    while misses[rate := min(misses)] > NEXT_TO_NONE * allowed and rate > LIGHTEST_LOAD * top:
        rate *= DOWN ** (1 if misses[rate] > allowed / 2 else 2)
        misses[rate] = replay(rate)
    for _ in range(HALVINGS):
        high = min((rate for rate in misses if misses[rate] > allowed), default=0.0)
        if (low := max((rate for rate in misses if rate < high), default=0.0)) and misses[high] > 1.5 * allowed:
            rate = math.sqrt(low * high)
            misses[rate] = replay(rate)
    return misses
