"""How many instances of each option to run, and on which nodes."""

from optimizer.fleet.counts import best_counts, fluid_tok_s
from optimizer.fleet.fleet import Fleet
