"""Shares the solver's effort among the layers that can still gain, and among the ways of gaining."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from optimizer.placement.descent import descend
from optimizer.placement.layer import TOLERANCE, Layer

Method = Callable[[Layer, float], float]  # works for about so many seconds, and returns how many it took

_FIRST_TRY_S = 0.12
_REPACK_S = 0.02
_PATIENCE = 12  # tries in a row without a gain, after which a layer is left alone
_MOST_EXACT_CHOICES = 1_200
_DESCENT_STEPS = 40


def refine(layers: Sequence[Layer], seconds: float, report: Callable[[float], None]) -> None:
    """Improve the layers and their bounds for `seconds` of work, reporting the share of it that is spent."""
    jobs = [_Job(layer) for layer in layers if seconds > 0 and layer.gap > TOLERANCE]
    left = seconds
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:  # layers share nothing, so threads change no result
        while left > 0 and (jobs := [job for job in jobs if job.open]):
            jobs.sort(key=lambda job: -job.layer.gap / (1 + job.misses))
            batch, unpromised = [], left
            for job in jobs:
                if unpromised > 0:
                    batch.append((job, min(job.allowance_s, max(unpromised, _REPACK_S))))
                    unpromised -= batch[-1][1]
            for work in pool.map(lambda task: task[0].attempt(task[1]), batch):
                left -= work
                report(min(1, 1 - left / seconds))


class _Job:
    """Stays with a method while it gains, then turns to the next. A proof that ran out of time gets twice as much."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.methods = _methods(layer)
        self.allowance_s = _FIRST_TRY_S
        self.turn = self.misses = 0

    @property
    def open(self) -> bool:
        return self.layer.gap > TOLERANCE and self.misses < _PATIENCE

    def attempt(self, seconds: float) -> float:
        gains = self.layer.gains
        work = self.methods[self.turn % len(self.methods)](self.layer, seconds)
        gained = self.layer.gains > gains
        out_of_time = work > 0.9 * self.allowance_s
        if out_of_time:
            self.allowance_s *= 2
        self.misses = 0 if gained else self.misses + 1
        self.turn += not gained
        return max(work, 1e-3)


def _methods(layer: Layer) -> list[Method]:
    from optimizer.placement import models

    topology = layer.topology
    methods: list[Method] = [lambda layer, seconds: models.repack(layer, min(seconds, _REPACK_S)), _wander]
    paired = len(layer.slots) == 2 * topology.gpus and len(layer.loads) == 1
    if paired and not topology.node_limited and layer.limit is None:
        methods.insert(0, models.replica_counts)
    if _is_small(layer):
        methods.insert(0, models.whole_layer)
    return methods


def _is_small(layer: Layer) -> bool:
    topology = layer.topology
    nodes = topology.nodes if topology.node_limited else 1
    sizes = range(1, min(topology.redundant + 1, 12) + 1)  # sets of 12 are past the limit already
    sets = nodes * sum(math.comb(topology.gpus // nodes, size) for size in sizes)
    return sets * layer.experts <= _MOST_EXACT_CHOICES


def _wander(layer: Layer, _seconds: float) -> float:
    """A descent with a sharpness of its own. Under a limit on moves it starts over, to spend them another way."""
    sharpness = 2 ** layer.rng.uniform(0.5, 4)
    if layer.limit:
        return descend(layer, layer.first, layer.limit.steps, sharpness)
    return descend(layer, layer.slots, _DESCENT_STEPS, sharpness)
