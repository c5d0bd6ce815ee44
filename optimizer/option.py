"""An option: one layout with its batch, and the output that an instance of it supports. Fleets are made of options."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from costmodel.calibration.evidence import Trust
from costmodel.candidates import Candidates
from costmodel.roles import Phase
from optimizer.placer import Placing
from optimizer.space import Space

UNITS_PER_TOK_S = 100  # capacity is counted in integers, so that ties are exact


@dataclass(frozen=True)
class Option:
    space: Space
    row: int  # of the space's layouts
    packing: float  # the placement's imbalance that it was scored with
    batch: int  # in the units of max_batch.py; 0 if no batch meets the limits
    tok_s_per_gpu: float
    fewest: int = 1  # instances that hold the task's prefixes

    @property
    def phase(self) -> Phase:
        return self.space.phase

    @cached_property
    def gpus(self) -> int:
        return int(self.space.gpus[self.row])

    @property
    def placing(self) -> Placing:
        return self.space.placings[self.space.placing_of[self.row]]

    @property
    def trust(self) -> Trust:
        return self.space.trust[self.row]

    @property
    def measured(self) -> bool:
        return bool(self.space.measured[self.row])

    def value(self, field: str) -> float:
        return float(self.space.layouts.column(field)[self.row])

    @cached_property
    def capacity(self) -> int:
        """The output that one instance supports."""
        return int(self.gpus * self.tok_s_per_gpu * self.space.output_per_token * UNITS_PER_TOK_S)


def least_count(option: Option, survive: int) -> int:
    """Of a pool's instances, so that those that survive still hold the prefixes."""
    return option.fewest + lost_instances(option, survive) * (option.fewest > 1)


def lost_instances(option: Option, nodes: int) -> int:
    """The most that so many lost nodes can take."""
    return nodes * max(option.space.system.gpu.gpus_per_node // option.gpus, 1)


Menu = Sequence[Sequence[Option]]  # [phase][option]: what a fleet may be made of


def candidates_of(options: Sequence[Option]) -> Candidates:
    """Options of one space as the cost model takes them, without their batches."""
    layouts = options[0].space.layouts[[option.row for option in options]]
    return layouts.replace(packing=np.array([option.packing for option in options]))
