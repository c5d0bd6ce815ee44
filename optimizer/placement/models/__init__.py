"""The CP-SAT models. One model of every replica on every GPU is hopeless at real sizes, so each takes a small part.

Each works on one layer for about `seconds` at most, and returns the seconds that it took. Importing this package
imports OR-Tools and pandas, which is slow.
"""

from optimizer.placement.models.counts import heaviest_replicas, paired_counts
from optimizer.placement.models.whole import whole_layer
