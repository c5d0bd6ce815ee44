"""How many instances of each option to run, and on which nodes."""

from optimizer.fleet.counts import best_counts, breaks_no_rule, fluid_tok_s, in_racks
from optimizer.fleet.fleet import Fleet
