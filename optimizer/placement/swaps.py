"""Local search: pairs of GPUs trade one replica each, in all layers at once.

A trade is taken when it lowers the sum of squared GPU loads over all windows. With one window that lowers the busier
GPU of the two; with several it brings together experts that peak at different times.
"""

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Flags, Floats, Ints
from optimizer.placement.dispatch import Siblings, replicas, slot_loads
from optimizer.placement.topology import Topology

_OFFERED = 12  # slots of a GPU that one round looks at
_LEAST_GAIN = 1e-13
_HEAT = 3e-4  # in squared mean GPU loads
PINNED, IN_NODE, ANYWHERE = range(3)


def movable_range(slots: Ints, topology: Topology) -> Ints:
    """How far each replica may move without changing any share or leaving its group's node: [layer, slot]."""
    if topology.shares_evenly:
        return np.full(slots.shape, IN_NODE if topology.node_limited else ANYWHERE)
    count = replicas(slots)
    on_node = Siblings(slots, topology.nodes).total()
    return np.select([count == 1, (on_node == 1) | (on_node == count)], [ANYWHERE, IN_NODE], PINNED)


def swap(
    loads: Floats,
    slots: Ints,
    topology: Topology,
    rounds: int,
    rng: np.random.Generator,
    anneal: bool = False,
    enough: float = 0.0,
) -> Ints:
    """The placement after so many rounds of trades: [layer, slot]. Annealing also takes small losses at first.

    With one window, it stops once the busiest GPUs are within `enough` of the mean.
    """
    if not rounds or topology.gpus in (1, slots.shape[1]):
        return slots
    search = _SwapSearch(loads, slots, topology, rng)
    for turn in range(rounds):
        if len(loads) == 1 and search.excess < enough:
            break
        if len(loads) > 1:
            heat = _HEAT * max(0, 1 - 1.25 * turn / rounds) if anneal else 0.0
            search.trade_in_pairs(rng.random(search.load.shape[1]), turn, heat)
        elif turn % 3 == 2:
            search.relieve_busiest()
        else:
            search.trade_in_pairs(search.load[0], turn, 0)
    return search.expert.T.reshape(slots.shape).astype(np.int64)


class _SwapSearch:
    """The replicas on every GPU. The last axis runs over the GPUs of all layers, which keeps numpy's loops long."""

    def __init__(self, loads: Floats, slots: Ints, topology: Topology, rng: np.random.Generator) -> None:
        self.topology = topology
        self.rng = rng
        self.layers = len(slots)
        every_gpu = self.layers * topology.gpus
        self.expert = slots.reshape(every_gpu, -1).T.astype(np.int16, order="C")  # [slot, gpu]
        self.movable_range = movable_range(slots, topology).reshape(every_gpu, -1).T.astype(np.int8, order="C")
        self.node = np.arange(every_gpu) // topology.gpus_per_node
        self.size = slot_loads(loads, slots, topology).reshape(len(loads), every_gpu, -1).transpose(0, 2, 1).copy()
        self.load = self.size.sum(axis=1)  # [window, gpu]

    @property
    def excess(self) -> float:
        return float(self.load.reshape(-1, self.topology.gpus).max(axis=1).mean() / self.load.mean() - 1)

    def trade_in_pairs(self, key: Floats, turn: int, heat: float) -> None:
        """Pair the GPUs that rank high by `key` with those that rank low, and let every pair make its best trade."""
        topology = self.topology
        local = topology.node_limited or (not topology.shares_evenly and turn % 2 == 1)
        width = topology.gpus_per_node if local else topology.gpus
        ranked = np.argsort(key.reshape(-1, width), axis=1) + np.arange(0, key.size, width)[:, None]
        half = width // 2
        partner = np.arange(half) if turn < 2 else self.rng.permutation(half)
        a, b = ranked[:, ::-1][:, :half].ravel(), ranked[:, partner].ravel()
        gains, offered = self._gains(a, b)
        good = gains.max(axis=0) > _LEAST_GAIN - (heat * self.rng.exponential(size=len(a)) if heat else 0)
        self._trade(a[good], b[good], gains[:, good], offered)

    def relieve_busiest(self) -> None:
        """The busiest GPU of each layer makes its best trade with any other."""
        gpus = self.topology.gpus
        first = np.arange(self.layers) * gpus
        busiest = self.load[0].reshape(-1, gpus).argmax(axis=1) + first
        gains, offered = self._gains(np.repeat(busiest, gpus), np.arange(self.layers * gpus))
        most = gains.max(axis=0)
        best = most.reshape(-1, gpus).argmax(axis=1) + first
        good = most[best] > _LEAST_GAIN
        self._trade(busiest[good], best[good], gains[:, best[good]], offered)

    def _gains(self, a: Ints, b: Ints) -> tuple[Floats, Ints]:
        """Half the fall in squared load, [pair of offered slots, pair of GPUs]; and the offered slots."""
        slots = len(self.expert)
        offered = np.arange(slots) if slots <= _OFFERED else self.rng.permutation(slots)[:_OFFERED]
        sizes = self.size if slots <= _OFFERED else self.size[:, offered]
        gives, takes = sizes.take(a, axis=2), sizes.take(b, axis=2)
        gap = (self.load.take(a, axis=1) - self.load.take(b, axis=1))[:, None]
        # Moving d = gives - takes from a to b gains d × (gap - d); multiplied out, only one term needs both slots.
        gain = np.einsum("wip,wjp->ijp", 2 * gives, takes)
        reach = np.where(self.node[a] == self.node[b], np.int8(IN_NODE), np.int8(ANYWHERE))
        gain += np.where(self._may_move(offered, a, b, reach), (gives * (gap - gives)).sum(axis=0), -np.inf)[:, None]
        gain -= np.where(self._may_move(offered, b, a, reach), (takes * (gap + takes)).sum(axis=0), np.inf)
        return gain.reshape(len(offered) ** 2, -1), offered

    def _may_move(self, offered: Ints, source: Ints, target: Ints, reach: NDArray[np.int8]) -> Flags:
        is_new = (self.expert[offered].take(source, axis=1)[:, None] != self.expert.take(target, axis=1)).all(axis=1)
        return is_new & (self.movable_range[offered].take(source, axis=1) >= reach)

    def _trade(self, a: Ints, b: Ints, gains: Floats, offered: Ints) -> None:
        """Each pair of GPUs makes its best trade."""
        i, j = (offered[index] for index in np.divmod(gains.argmax(axis=0), len(offered)))
        moved = self.size[:, i, a] - self.size[:, j, b]
        self.load[:, a] -= moved
        self.load[:, b] += moved
        for table in (self.expert, self.movable_range, self.size):
            table[..., i, a], table[..., j, b] = table[..., j, b], table[..., i, a]
