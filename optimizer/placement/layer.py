"""One layer while the solver works on it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Flags, Floats, Ints
from optimizer.placement.dispatch import peaks, slot_loads
from optimizer.placement.topology import Topology

TOLERANCE = 1e-4  # a layer this close to its bound is done
SCALE = 1e6  # the solver's integer units per mean GPU


def units(loads: Floats) -> Ints:
    """Loads in the solver's integer units. They are rounded down, which keeps the bounds true."""
    return np.floor(loads * SCALE).astype(np.int64)


def holdings(slots: Ints, gpus: int, experts: int) -> Flags:
    """Whether each GPU holds each expert: [slot] -> [gpu, expert]."""
    held = np.zeros((gpus, experts), dtype=bool)
    np.put_along_axis(held, slots.reshape(gpus, -1), True, axis=1)
    return held


@dataclass(frozen=True)
class MoveLimit:
    """At most `most` slots may hold an expert that their GPU does not hold in `running`."""

    running: Ints  # [slot]
    most: int

    @property
    def steps(self) -> int:
        """Enough steps of a descent to spend the moves, with free ones between them."""
        return 2 * min(self.most, len(self.running)) + 8


class Layer:
    def __init__(
        self,
        loads: Floats,
        slots: Ints,
        bound: float,
        topology: Topology,
        rng: np.random.Generator,
        limit: MoveLimit | None = None,
        peak: float | None = None,  # the peak of `slots`, where it is known
    ) -> None:
        self.loads = loads  # [window, expert]
        self.topology = topology
        self.rng = rng
        self.limit = limit
        self.gpu_of = np.arange(len(slots)) // (len(slots) // topology.gpus)  # [slot]
        self.first = slots
        self.slots = slots  # the best placement so far
        self.peak = peak or self.peak_of(slots)
        self.bound = bound  # holds for every valid placement
        self.floor = bound  # holds for those that the search can reach
        self.gains = 0  # how often the peak fell or the floor rose

    @property
    def experts(self) -> int:
        return self.loads.shape[1]

    @property
    def gap(self) -> float:
        return self.peak / self.floor - 1

    @property
    def most_moves(self) -> int:
        return self.limit.most if self.limit else 0

    def copies(self) -> NDArray[np.int8]:
        """The moves that it takes to have each expert on each GPU: [gpu, expert]. Without a limit, none."""
        if self.limit is None:
            return np.zeros((self.topology.gpus, self.experts), dtype=np.int8)
        return (~holdings(self.limit.running, self.topology.gpus, self.experts)).astype(np.int8)

    def peak_of(self, slots: Ints) -> float:
        return float(peaks(self.loads[:, None], slots[None], self.topology)[0])

    def sizes(self, slots: Ints) -> Floats:
        """The load of each slot: [window, slot]."""
        return slot_loads(self.loads[:, None], slots[None], self.topology)[:, 0]

    def offer(self, slots: Ints) -> None:
        """Keep this valid placement if it is better."""
        if (peak := self.peak_of(slots)) < self.peak - 1e-9:
            self.slots, self.peak = slots, peak
            self.gains += 1

    def rule_out(self, below: float, everywhere: bool) -> None:
        """Record that no lower peak exists: among all valid placements, or only among those searched."""
        if below > self.floor * (1 + 1e-9):
            self.gains += 1
        self.floor = max(self.floor, below)
        if everywhere:
            self.bound = max(self.bound, below)
