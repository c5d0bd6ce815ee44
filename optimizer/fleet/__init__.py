"""How many instances of which options to run, and on which nodes."""

from optimizer.fleet.filling import best_within
from optimizer.fleet.fleet import Fleet
from optimizer.fleet.preference import Preference
from optimizer.fleet.sizing import cheapest_for
