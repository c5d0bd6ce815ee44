"""Which experts each GPU holds. Loads are [window, layer, expert], of MoE layers only."""

from optimizer.placement.dispatch import gpu_loads
from optimizer.placement.incremental import rebalance
from optimizer.placement.search import Packing, default_effort, greedy, imbalance, lower_bounds, quick, solve
from optimizer.placement.topology import Dispatch, Topology, checkpoint_order
from optimizer.placement.windows import condensed, synthetic_loads
