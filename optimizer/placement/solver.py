"""Shares the solver's effort among the layers that can still gain, and among the ways of gaining."""

import math
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from optimizer.placement.descent import descend
from optimizer.placement.layer import TOLERANCE, Layer
from optimizer.placement.repack import repack

Method = Callable[[Layer, float], float]  # works for about so many seconds, and returns how many it took

_FIRST_TRY_S = 0.12
_REPACK_S = 0.02
_PATIENCE = 8  # tries in a row without a gain, after which a layer is left alone
_MOST_EXACT_CHOICES = 1_200
_DESCENT_STEPS = 40


def refine(layers: Sequence[Layer], seconds: float, report: Callable[[float], None]) -> None:
    """Improve the layers and their bounds for `seconds` of work, reporting the share of it that is spent."""
    jobs = [_Job(layer, proves=seconds >= _FIRST_TRY_S) for layer in layers if seconds > 0 and layer.gap > TOLERANCE]
    left = seconds
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:  # layers share nothing, so threads change no result
        while left > 0:
            jobs = [job for job in jobs if job.open]
            if not jobs:
                break
            jobs.sort(key=lambda job: -job.layer.gap / (1 + job.misses))
            batch = []
            unpromised = left
            for job in jobs:
                if unpromised > 0:
                    batch.append((job, min(job.allowance_s, max(unpromised, _REPACK_S))))
                    unpromised -= batch[-1][1]
            for work in pool.map(lambda task: task[0].attempt(task[1]), batch):
                left -= work
                report(min(1, 1 - left / seconds))


class _Job:
    """Stays with a method while it gains, then turns to the next. A try that ran out of time gets twice as much."""

    def __init__(self, layer: Layer, proves: bool) -> None:
        provers = _provers(layer) if proves else {}  # a shorter time would go into importing them
        self.layer = layer
        self.methods: deque[Method] = deque([*provers, _polish])
        self.conclusive = [method for method, conclusive in provers.items() if conclusive]
        self.allowance_s = _FIRST_TRY_S
        self.misses = 0

    @property
    def open(self) -> bool:
        return self.layer.gap > TOLERANCE and self.misses < _PATIENCE

    def attempt(self, seconds: float) -> float:
        gains = self.layer.gains
        work = self.methods[0](self.layer, seconds)
        self.misses = 0 if self.layer.gains > gains else self.misses + 1
        out_of_time = work >= seconds
        if out_of_time:
            self.allowance_s = max(self.allowance_s, 2 * seconds)
        if self.methods[0] in self.conclusive and not out_of_time:
            self.methods.popleft()
        elif self.misses:
            self.methods.rotate(-1)
        return max(work, 1e-3)


def _provers(layer: Layer) -> dict[Method, bool]:
    """The models that suit the layer and prove a bound, and whether each has nothing to add once it has finished."""
    topology = layer.topology
    windows = len(layer.loads)
    per_gpu = topology.slots_per_gpu(layer.experts)
    unrestricted = not topology.node_limited and layer.limit is None
    small = _is_small(layer)
    paired = unrestricted and per_gpu == 2 and windows == 1
    heaviest = unrestricted and per_gpu <= 2 and windows > 1 and topology.redundant > 0
    if not (small or paired or heaviest):
        return {}
    from optimizer.placement.models import heaviest_replicas, paired_counts, whole_layer

    suits = {whole_layer: small, paired_counts: paired, heaviest_replicas: heaviest}
    return {method: method is not paired_counts for method, suited in suits.items() if suited}


def _is_small(layer: Layer) -> bool:
    topology = layer.topology
    nodes = topology.nodes if topology.node_limited else 1
    sizes = range(1, min(topology.redundant + 1, 12) + 1)  # sets of 12 are past the limit already
    sets = nodes * sum(math.comb(topology.gpus // nodes, size) for size in sizes)
    return sets * layer.experts <= _MOST_EXACT_CHOICES


def _polish(layer: Layer, seconds: float) -> float:
    """A descent with a sharpness of its own, then a repacking. Under a limit on moves the descent starts over."""
    usual_steps = math.ceil(_DESCENT_STEPS * min(1, seconds / _FIRST_TRY_S))
    start, steps = (layer.first, layer.limit.steps) if layer.limit else (layer.slots, usual_steps)
    work = descend(layer, start, steps, sharpness=2 ** layer.rng.uniform(0.5, 4))
    return work + (repack(layer, _REPACK_S) if len(layer.slots) > layer.topology.gpus else 0)
