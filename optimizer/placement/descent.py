"""Improves one layer a move at a time, always by the step that gains most for the weights that it copies.

A step either swaps two replicas, or gives the slot of a redundant replica to another expert. Steps are ranked as if
no other share changed by more than an even split would make it; the best few are then scored under the real rule.
"""

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Floats, Ints
from optimizer.placement.dispatch import gpu_loads
from optimizer.placement.layer import TOLERANCE, Layer, holdings
from optimizer.placement.validity import second_copies

_SOURCES = 16  # slots that a step considers swapping away
_GIVERS = 64  # slots that a step considers giving to another expert
_CHECKED, _CHECKED_UNEVEN = 4, 16  # steps of each kind that are scored
_FREE_STEP = 0.3  # what a step that copies nothing new counts as
_ROUNDING = 0.005  # what nearest dispatch may lose on a count that does not divide; smaller gaps keep their counts


def descend(layer: Layer, slots: Ints, steps: int, sharpness: float) -> float:
    """Take up to so many steps from `slots`, offer the result to the layer, and return the seconds of work.

    A step must lower a soft maximum of the GPU loads; `sharpness` says how little it heeds all but the busiest.
    """
    copies = layer.copies()
    peak = layer.peak_of(slots)
    done = 0
    while done < steps and peak > layer.floor * (1 + TOLERANCE) and sharpness < 500:
        done += 1
        step = _Step(layer, slots, copies, sharpness / (peak - layer.floor + 1e-3))
        if (better := step.best()) is None:
            sharpness *= 3
        else:
            slots, peak = better
            if peak < layer.peak:
                layer.offer(slots)
    return done * _step_seconds(layer)


def _step_seconds(layer: Layer) -> float:
    """The work of one step, fitted to a current core."""
    per_slot = (1 + len(layer.loads)) * (1e-6 if layer.topology.shares_evenly else 2.2e-6)
    return 2e-4 + len(layer.slots) * per_slot + layer.topology.gpus * layer.experts * 1e-9


def without_second_copies(layer: Layer) -> Ints:
    """The layer's slots, with every second copy on a GPU given to the expert that does most good there."""
    slots = layer.slots.copy()
    copies = layer.copies()
    for slot in np.flatnonzero(second_copies(slots[None], layer.topology)[0]):
        step = _Step(layer, slots, copies, 5 / (layer.peak - layer.floor + 1e-3))
        slots[slot] = step.replacements(np.array([slot]))[0].argmin()
    return slots


class _Step:
    def __init__(self, layer: Layer, slots: Ints, copies: NDArray[np.int8], sharpness: float) -> None:
        topology = layer.topology
        self.layer = layer
        self.slots = slots
        self.copies = copies
        self.sharpness = sharpness
        self.gpu = layer.gpu_of  # [slot]
        self.node = layer.gpu_of // topology.gpus_per_node  # [slot]
        self.holds = holdings(slots, topology.gpus, layer.experts)
        self.on_node = holdings(slots, topology.nodes, layer.experts)
        self.count = np.bincount(slots, minlength=layer.experts)
        self.size = layer.sizes(slots)  # [window, slot]
        self.load = self.size.reshape(len(self.size), topology.gpus, -1).sum(axis=2)  # [window, gpu]
        below = sharpness * (self.load - self.load.max(axis=1, keepdims=True))
        self.level = (below - np.log(np.exp(below).sum(axis=1, keepdims=True)))[:, self.gpu]  # log of its GPU's weight

    def _harm(self, level: Floats, added: Floats) -> Floats:
        """The rise of the soft maximum, up to a factor, when GPUs at `level` get `added` load; axis 0 is the window."""
        return (np.exp(np.clip(level + self.sharpness * added, -50, 20)) - np.exp(level)).sum(axis=0)

    def swaps(self, sources: Ints) -> Floats:
        """The harm of swapping each source with each slot: [source, slot]."""
        moved = self.size[:, sources, None] - self.size[:, None]
        harm = self._harm(self.level[:, sources, None], -moved) + self._harm(self.level[:, None], moved)
        barred = self.holds[self.gpu[sources]][:, self.slots] | self.holds[:, self.slots[sources]][self.gpu].T
        if self.layer.topology.node_limited:
            barred |= self.node[sources, None] != self.node
        return np.where(barred, np.inf, harm)

    def replacements(self, givers: Ints) -> Floats:
        """The harm of giving each of these slots to each expert: [giver, expert]."""
        count = self.count[self.slots]
        experts = self.layer.experts
        relief = np.bincount(self.slots, self._harm(self.level, -self.size / (count + 1)), experts)
        burden = self._harm(self.level, self.size / np.maximum(count - 1, 1))
        on_others = np.bincount(self.slots, burden, experts)[self.slots[givers]] - burden[givers]
        arriving = (self.layer.loads / (self.count + 1))[:, None] - self.size[:, givers, None]
        harm = self._harm(self.level[:, givers, None], arriving) + on_others[:, None] + relief
        barred = self.holds[self.gpu[givers]]
        if self.layer.topology.node_limited:
            barred |= ~self.on_node[self.node[givers]]
        return np.where(barred, np.inf, harm)

    def best(self) -> tuple[Ints, float] | None:
        """The placement after the best step and its peak, or None if no step gains."""
        layer = self.layer
        slots = self.slots
        copies = self.copies
        gpu = self.gpu
        rng = self.layer.rng
        paid = copies[gpu, slots]
        left = layer.most_moves - paid.sum()
        sources = np.argsort(-np.exp(self.level).sum(axis=0) * rng.uniform(0.7, 1, len(slots)))[:_SOURCES]
        givers = rng.permutation(np.flatnonzero(self.count[slots] > 1))[:_GIVERS]
        if not layer.topology.shares_evenly and layer.gap < _ROUNDING:
            givers = givers[:0]

        cost = copies[gpu[sources]][:, slots] + copies[:, slots[sources]][gpu].T - paid[sources, None] - paid
        i, j, swap_cost = self._shortlist(self.swaps(sources), cost, left)
        k, expert, give_cost = self._shortlist(
            self.replacements(givers), copies[gpu[givers]] - paid[givers, None], left
        )
        tried = np.tile(slots, (len(i) + len(k) + 1, 1))  # the last stays as it is
        rows = np.arange(len(i))
        tried[rows, sources[i]], tried[rows, j] = slots[j], slots[sources[i]]
        tried[len(i) + np.arange(len(k)), givers[k]] = expert

        load = gpu_loads(layer.loads[:, None], tried, layer.topology)
        peak = load.max(axis=2, keepdims=True)
        soft = (peak[..., 0] + np.log(np.exp(self.sharpness * (load - peak)).sum(axis=2)) / self.sharpness).mean(axis=0)
        gain = (soft[-1] - soft) / np.concatenate([swap_cost, give_cost, [1]])
        choice = gain.argmax()
        return (tried[choice], float(peak[:, choice].mean())) if gain[choice] > TOLERANCE / 100 else None

    def _shortlist(self, harm: Floats, cost: NDArray[np.integer], left: int) -> tuple[Ints, Ints, Floats]:
        """The row, column and cost of the affordable steps that promise most for their cost."""
        weight = np.maximum(cost, _FREE_STEP).ravel()
        rate = np.where(cost <= left, harm, np.inf).ravel() / weight
        most = _CHECKED if self.layer.topology.shares_evenly else _CHECKED_UNEVEN
        best = np.argpartition(rate, most)[:most] if len(rate) > most else np.arange(len(rate))
        best = best[np.isfinite(rate[best])]
        return best // harm.shape[1], best % harm.shape[1], weight[best]
