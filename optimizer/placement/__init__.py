"""Which experts each GPU holds. Loads are [window, layer, expert], of MoE layers only."""

from optimizer.placement.dispatch import gpu_loads
from optimizer.placement.incremental import rebalance
from optimizer.placement.search import (
    PLAN_EFFORT,
    Packing,
    default_effort,
    greedy,
    imbalance,
    lower_bound,
    quick,
    solve,
)
from optimizer.placement.topology import Dispatch, Topology
from optimizer.placement.windows import condensed, synthetic_loads

__all__ = [
    "PLAN_EFFORT",
    "Dispatch",
    "Packing",
    "Topology",
    "condensed",
    "default_effort",
    "gpu_loads",
    "greedy",
    "imbalance",
    "lower_bound",
    "quick",
    "rebalance",
    "solve",
    "synthetic_loads",
]
