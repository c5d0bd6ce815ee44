"""The groups of GPUs in an instance. Attention and the routed experts each have one; today both use all its GPUs."""

from typing import NamedTuple

import numpy as np

from costmodel.arrays import Condition, Values
from costmodel.candidates import Candidates
from costmodel.system import System


class GpuGroup(NamedTuple):
    system: System  # with this group's kind of GPU
    gpus: Values
    ranks: Values  # attention DP, or EP
    tp: Values  # GPUs that split the weights of one rank
    layers: int


class Groups(NamedTuple):
    attention: GpuGroup  # also runs the router, the shared expert, the dense layers and the head
    experts: GpuGroup
    all_to_all: Condition  # how tokens pass between the two
    gathers: Condition  # several attention ranks without an all-to-all: each GPU collects the tokens of all
    ffn_tp: Values  # GPUs that the shared expert and the dense layers are split over


def gpu_groups(system: System, c: Candidates) -> Groups:
    attention = GpuGroup(system, c.gpus, c.dp, c.attention_tp, system.model.layers)
    experts = GpuGroup(system, c.gpus, c.ep, c.gpus / c.ep, system.model.moe_layers)
    all_to_all = uses_all_to_all(system, c)
    gathers = np.logical_not(all_to_all) & (attention.ranks > 1)
    return Groups(attention, experts, all_to_all, gathers, np.where(all_to_all, 1.0, attention.gpus))


def uses_all_to_all(system: System, c: Candidates) -> Condition:
    """Otherwise every GPU sees every token, and the results are all-reduced."""
    engine = system.engine
    spread = c.gpus > 1 if system.a2a_library and engine.all_to_all_without_dp else c.attention_tp < c.gpus
    offered = system.library.has_all_to_all and engine.has_all_to_all(system.model, system.role)
    return (c.ep == c.gpus) & spread & offered
