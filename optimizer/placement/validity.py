"""What makes a placement valid."""

import numpy as np

from costmodel.arrays import Flags, Ints
from optimizer.placement.dispatch import Siblings, tally
from optimizer.placement.topology import Topology


def second_copies(slots: Ints, topology: Topology) -> Flags:
    """Whether an earlier slot of the same GPU holds the same expert: [layer, slot]."""
    return ~Siblings(slots, topology.gpus).first


def first_fault(slots: Ints, experts: int, topology: Topology, allow_twice: bool = False) -> tuple[int, str] | None:
    """A row that breaks a rule, and how. Engines' own balancers may put an expert twice on a GPU."""
    per_gpu = topology.slots_per_gpu(experts)
    for row, slot in np.argwhere((slots < 0) | (slots >= experts))[:1]:
        return row, f"slot {slot} holds expert {slots[row, slot]}, but experts run from 0 to {experts - 1}"
    for row, expert in np.argwhere(tally(slots, experts) == 0)[:1]:
        return row, f"no slot holds expert {expert}"
    if not allow_twice:
        for row, slot in np.argwhere(second_copies(slots, topology))[:1]:
            return row, f"GPU {slot // per_gpu} holds expert {slots[row, slot]} twice"
    if groups := topology.groups:
        held = tally(slots.reshape(len(slots) * topology.nodes, -1) // (experts // groups), groups) > 0
        held = held.reshape(len(slots), topology.nodes, groups)
        for row, group in np.argwhere(held.sum(axis=1) > 1)[:1]:
            return row, f"group {group} lies on several nodes"
        for row, node in np.argwhere(held.sum(axis=2) > groups // topology.nodes)[:1]:
            return row, f"node {node} holds more than its {groups // topology.nodes} groups"
    return None
