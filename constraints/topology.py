"""Whether an instance fits the cluster's nodes and NVLink domains."""

import numpy as np

from constraints.check import Check, at_most, forbid, multiple
from costmodel.candidates import Candidates
from costmodel.system import System


def topology_checks(system: System, c: Candidates) -> list[Check]:
    gpu = system.gpu
    groups = system.model.groups
    node = system.gpu.gpus_per_node
    nodes = np.ceil(c.stage_gpus / node)
    uneven = c.node_limited & ((groups % nodes > 0) | (c.ep % nodes > 0))
    stage = c.stage_gpus
    straddles = (c.pp > 1) & (np.maximum(stage, node) % np.minimum(stage, node) > 0)
    message = "{groups} routing groups and EP{ep:g} do not divide among {nodes:g} nodes"
    return [
        multiple("whole_nodes", c.gpus, node, "{value:g} GPUs are not whole nodes of {unit}", c.gpus > node),
        multiple("whole_nodes", node, c.gpus, "{unit:g} GPUs do not divide a node of {value}", c.gpus < node),
        forbid("whole_nodes", straddles, "a stage of {stage:g} GPUs would straddle two nodes", stage=stage),
        at_most("domain", c.rank_gpus, 2 * gpu.domain_gpus, "an attention rank of {need:g} spans over two domains"),
        forbid("node_limited", uneven, message, groups=groups, ep=c.ep, nodes=nodes),
    ]
