"""From the trials' pools to one fleet, by long replays."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from costmodel.arrays import Floats
from costmodel.roles import Phase
from optimizer.option import Option
from studies.goodput.counts import Candidate, Curves, ranked
from studies.goodput.curve import goodput_curve
from studies.goodput.goal import Counts, Goal
from studies.replay.steady import LONGEST

POOLS = 4  # of each phase go on to long replays,
CONTENDING = 0.8  # if their fleet comes this near to the best
FLEETS = 6  # are replayed whole under a budget,
DOUBT = 1.05  # if their curves, so much improved, would beat the best
LEAST_GAIN = 1.005
BACK_OFF = 0.97  # of the rate, each time that a fresh seed does not confirm it
SEEDS = 30  # fresh ones, for one fleet


class Confirmed(NamedTuple):
    rate: float
    attainment: float  # with a seed that chose nothing
    most_missed: list[str]  # the SLO, if any request missed one


def finalists(goal: Goal, curves: Curves) -> Iterator[Candidate]:
    """Fleets that hold their rate in a long replay, best first."""
    curves = _long_curves(goal, curves)
    if goal.demand:
        return _serving(goal, {option: DOUBT * curve for option, curve in curves.items()}, goal.demand)
    return iter(_fastest(goal, ranked(goal, curves)))


def confirm(goal: Goal, counts: Counts, rate: float, seeds: Iterator[int]) -> Confirmed | None:
    """Under a budget the rate may give way. A demand may not."""
    slo = goal.task.slo
    for _ in range(1 if goal.demand else SEEDS):
        steady = goal.steady(counts, LONGEST, next(seeds), rate)
        if steady.is_stable(rate) and (attainment := (run := steady.measured(rate)).within(slo).mean()) >= goal.share:
            misses = {"tpot": (run.tpot_s > slo.tpot_s).sum(), "ttft": (run.ttft_s > slo.ttft_s).sum()}
            return Confirmed(
                rate, float(attainment), [name for name, n in misses.items() if n == max(misses.values()) > 0]
            )
        rate *= BACK_OFF
    return None


def _long_curves(goal: Goal, curves: Curves) -> Curves:
    """Of the pools in the leading fleets."""
    long: dict[Option, Floats] = {}
    taken: Counter[Phase] = Counter()
    fleets = ranked(goal, curves)
    for fleet in fleets:
        if (fleets[0].gpus / fleet.gpus if goal.demand else fleet.rate / fleets[0].rate) < CONTENDING:
            break
        for option, count in fleet.counts.items():
            if option not in long and taken[option.phase] < POOLS:
                taken[option.phase] += 1
                long[option] = goodput_curve(goal, goal.steady({option: count}, LONGEST), fleet.rate) / count
    return long


def _serving(goal: Goal, curves: Curves, demand: float) -> Iterator[Candidate]:
    """A fleet is passed over if it is no stronger, in any phase, than one that was tried."""
    tried: list[dict[Phase, float]] = []
    for fleet in ranked(goal, curves):
        own = {option.phase: float(curves[option].mean()) * count for option, count in fleet.counts.items()}
        if not any(all(rate <= LEAST_GAIN * other.get(phase, 0) for phase, rate in own.items()) for other in tried):
            tried.append(own)
            if goal.holds(goal.steady(fleet.counts, LONGEST), demand):
                yield fleet._replace(rate=demand)


def _fastest(goal: Goal, fleets: list[Candidate]) -> list[Candidate]:
    held: list[Candidate] = []
    for fleet in fleets[:FLEETS]:
        steady = goal.steady(fleet.counts, LONGEST, rate=fleet.rate)
        to_beat = LEAST_GAIN * held[0].rate if held else 0.0
        if DOUBT * fleet.rate > to_beat and (not held or goal.holds(steady, to_beat)):
            rate = steady.highest_rate(goal.task.slo, goal.aim, near=max(fleet.rate, to_beat))
            held = [fleet._replace(rate=rate), *held] if rate > to_beat else held
    return held
