"""An option: one layout with its batch, and the requests that one instance can take. Fleets are made of options."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from constraints import Slo
from costmodel.arrays import Floats
from costmodel.candidates import Candidates
from costmodel.roles import Phase
from optimizer.placer import Placing
from optimizer.space import Space


class Option(NamedTuple):
    space: Space
    row: int  # its index in the space's layouts
    gpus: int
    packing: float  # the placement's imbalance that it was scored with
    slo: Slo  # the limits that its batch was chosen for
    batch: int  # in the units of max_batch.py; 0 if no batch meets the limits
    capacity: float  # requests per second of one instance, at full load
    hit: float | None = None  # the cache hits that it counts on, where those follow from capacity
    fewest: int = 1  # instances that hold the prefixes for those hits
    cuts: int = 0  # how often its batch was cut below the largest, for the sake of the slowest requests
    load: float = 1.0  # the share of its capacity at which it is believed to keep the promise

    @property
    def phase(self) -> Phase:
        return self.space.phase

    @property
    def rate(self) -> float:
        return self.capacity * self.load

    @property
    def placing(self) -> Placing:
        return self.space.placings[self.space.placing_of[self.row]]

    @property
    def pinned_counts(self) -> list[int]:
        """The pinned numbers of instances, in rising order; empty if any number is allowed."""
        return [int(count) for count in self.space.pins.get("instances", ())]

    def value(self, field: str) -> float:
        return float(self.space.layouts.column(field)[self.row])


Menu = Sequence[Sequence[Option]]  # [phase][option]: a fleet takes one option of each phase


def candidates_of(options: Sequence[Option]) -> Candidates:
    """Options of one space as the cost model takes them, without their batches."""
    space = options[0].space
    layouts = space.layouts[[option.row for option in options]]
    layouts = layouts.replace(packing=np.array([option.packing for option in options]))
    if space.hit_curve and options[0].hit is not None:
        return space.hit_curve.at_hits(layouts, np.array([option.hit for option in options]))
    return layouts


def instances_of(options: Sequence[Option]) -> Candidates:
    """Options of one space as the cost model takes them, with their batches."""
    batch = np.array([option.batch for option in options], float)
    return options[0].space.batcher.with_batch(candidates_of(options), batch)


def slos_of(options: Sequence[Option]) -> Slo:
    """The options' SLOs as one, with an array for each limit that may differ between them."""
    tpot_s = np.array([option.slo.tpot_s for option in options])
    return Slo(tpot_s, options[0].slo.ttft_s, np.array([option.slo.receive_s for option in options]))


def undominated(options: Sequence[Option], loads: Floats | None = None, by_family: bool = False) -> list[Option]:
    """The fastest of each size, or family, at these loads. A slower one stays if fewer instances hold its prefixes."""
    if not options:
        return []
    rows, fewest, capacity, believed_loads = np.array([(o.row, o.fewest, o.capacity, o.load) for o in options]).T
    space = options[0].space
    if loads is None:
        loads = believed_loads
    groups = (space.family if by_family else space.size)[rows.astype(int)]
    rate = capacity * loads
    order = np.lexsort((-rate, fewest, groups))
    kept = []
    last_group = -1
    to_beat = 0.0
    for index, group, option_rate in zip(order.tolist(), groups[order].tolist(), rate[order].tolist(), strict=True):
        if group != last_group:
            last_group = group
            to_beat = 0.0
        if option_rate > to_beat:
            to_beat = option_rate
            kept.append(options[index]._replace(load=float(loads[index])))
    return kept
