"""A placement against what it would replace: the running one, or the experts in checkpoint order."""

from dataclasses import replace

import numpy as np

from costmodel.arrays import Ints
from costmodel.errors import InputError
from moeplan.documents.placement import Before, Placement
from moeplan.files.loads.counts import Loads
from optimizer.placement import checkpoint_order, imbalance
from optimizer.placement.validity import first_fault


def placement_before(loads: Loads, placement: Placement, running: Ints | None) -> Before:
    """The imbalance that `running`, [MoE layer, slot], has on the loads, and the experts that `placement` moves.

    `running` is on the same GPUs, and may have another number of redundant experts. None stands for checkpoint order.
    """
    layers = len(placement.layers)
    experts = placement.num_experts
    gpus = placement.gpus
    slots = checkpoint_order(layers, experts, placement.redundant) if running is None else running
    if len(slots) != layers or slots.shape[1] % gpus or slots.shape[1] < experts:
        raise InputError(
            f"the running placement must hold {layers} layers of {experts} experts, in slots that divide among "
            f"{gpus} GPUs. Check that it is of this model and instance."
        )
    topology = replace(placement.topology, redundant=slots.shape[1] - experts, groups=None)
    if fault := first_fault(slots, experts, topology, allow_twice=True):
        raise InputError(f"in layer {placement.layers[fault[0]]} of the running placement, {fault[1]}.")
    stays = np.isin(_holdings(placement.slots, gpus, experts), _holdings(slots, gpus, experts))
    moved = int(np.count_nonzero(~stays))
    model = loads.model
    expert_bytes = None if model is None else round(model.expert_params * model.precision.formats.experts.bytes)
    return Before(
        placement="checkpoint order" if running is None else "running",
        imbalance=imbalance(loads.counts, slots, topology),
        moved_experts=moved,
        moved_bytes=None if expert_bytes is None else moved * expert_bytes,
    )


def _holdings(slots: Ints, gpus: int, experts: int) -> Ints:
    """A number for each slot, which is equal only for one expert of one layer on one GPU."""
    by_gpu = slots.reshape(len(slots) * gpus, -1)
    return by_gpu + experts * np.arange(len(by_gpu))[:, None]
