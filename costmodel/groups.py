"""The groups of GPUs in a pipeline stage. Attention and the routed experts each have one, usually of all its GPUs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Condition, Flags, Values
from costmodel.candidates import Candidates
from costmodel.support import Supports, supports
from costmodel.system import System


class GpuGroup(NamedTuple):
    system: System  # with this group's kind of GPU
    gpus: Values
    ranks: Values  # attention DP times prefill's context parallelism; or EP
    tp: Values  # GPUs that split the weights of one rank
    layers: int  # in all stages


class Groups(NamedTuple):
    attention: GpuGroup  # also runs the router, the shared expert, the dense layers and the head
    experts: GpuGroup
    supports: Supports
    all_to_all: Condition  # how tokens pass between the two
    gathers: Condition  # several attention ranks without an all-to-all: each GPU collects the tokens of all
    scatters: Condition  # after attention, each GPU of a rank goes on with its own share of the rank's tokens
    ffn_tp: Values  # GPUs that split the work of the shared expert and the dense layers on the same tokens
    dense_tp: Values  # GPUs that the dense layers' weights are split over


def gpu_groups(system: System, c: Candidates) -> Groups:
    gpus = c.attention_gpus
    routed = c.routed_gpus
    attention = GpuGroup(system, gpus, gpus / c.attention_tp, c.attention_tp, system.model.layers)
    experts = GpuGroup(system.of_experts, routed, c.ep, routed / c.ep, system.model.moe_layers)
    table = supports(system, c)
    all_to_all = table.each(lambda support: support.library.has_all_to_all)
    gathers = ~all_to_all & (attention.ranks > 1)
    within_rank = system.engine.splits_dense_within_rank
    scatters = (all_to_all | (gathers & (c.ep > 1) & within_rank)) & table.each(lambda support: support.scatters)
    ffn_tp = np.where(scatters, 1.0, attention.tp if within_rank else attention.gpus)
    dense_tp = np.where(table.copies("dense"), ffn_tp, attention.tp) if within_rank else ffn_tp
    copies = table.each(lambda support: support.copies_uneven_shared)
    if copies.any():
        uneven = system.model.shared_width % (ffn_tp * system.formats.shared.block) > 0
        ffn_tp = np.where(copies & uneven, 1.0, ffn_tp)
    return Groups(attention, experts, table, all_to_all, gathers, scatters, ffn_tp, dense_tp)


def stage_share(system: System, c: Candidates) -> Values:
    """The share of the layers in the pipeline stage that has the most."""
    return np.ceil(system.model.layers / c.pp) / system.model.layers


def stage_layers(system: System, stages: int) -> list[int]:
    """The layers of each pipeline stage. Those left over go one each to the late stages."""
    each, spare = divmod(system.model.layers, stages)
    end = stages if system.engine.spare_layers_last else stages - 1
    return [each + (end - spare <= stage < end) for stage in range(stages)]


def uses_all_to_all(system: System, c: Candidates) -> Flags:
    """Whether there is an all-to-all. Without one, every GPU sees every token, and the results are all-reduced."""
    return supports(system, c).each(lambda support: support.library.has_all_to_all)


def balancing(system: System, c: Candidates) -> NDArray[np.str_]:
    """How each candidate's experts are placed: a value of Balancing."""
    return supports(system, c).each(lambda support: system.balancing or support.balancing(system.recorded_loads))
