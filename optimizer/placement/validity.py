"""What makes a placement valid."""

import numpy as np

from costmodel.arrays import Flags, Ints
from optimizer.placement.dispatch import Siblings, tally
from optimizer.placement.topology import Topology


def second_copies(slots: Ints, topology: Topology) -> Flags:
    """Whether an earlier slot of the same GPU holds the same expert: [layer, slot]."""
    return ~Siblings(slots, topology.gpus).first


def first_fault(slots: Ints, experts: int, topology: Topology, allow_twice: bool = False) -> tuple[int, str] | None:
    """The first row that breaks a rule, and how. Engines' own balancers may put an expert twice on a GPU."""
    per_gpu = topology.slots_per_gpu(experts)
    if at := _first_true((slots < 0) | (slots >= experts)):
        row, slot = at
        return row, f"slot {slot} holds expert {slots[row, slot]}, but experts run from 0 to {experts - 1}"
    if at := _first_true(tally(slots, experts) == 0):
        row, expert = at
        return row, f"no slot holds expert {expert}"
    if not allow_twice and (at := _first_true(second_copies(slots, topology))):
        row, slot = at
        return row, f"GPU {slot // per_gpu} holds expert {slots[row, slot]} twice"
    if groups := topology.groups:
        held = tally(slots.reshape(len(slots) * topology.nodes, -1) // (experts // groups), groups) > 0
        held = held.reshape(len(slots), topology.nodes, groups)
        if at := _first_true(held.sum(axis=1) > 1):
            row, group = at
            return row, f"group {group} lies on several nodes"
        if at := _first_true(held.sum(axis=2) > groups // topology.nodes):
            row, node = at
            return row, f"node {node} holds more than its {groups // topology.nodes} groups"
    return None


def _first_true(flags: Flags) -> tuple[int, int] | None:
    """The row and column of the first true flag, if there is one."""
    found = np.argwhere(flags)
    return tuple(found[0]) if len(found) else None
