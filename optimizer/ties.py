"""Chooses the plainest of the fleets that have the same output on the same GPUs.

Ties are common: one phase limits a fleet, and the other's fastest layout is faster than it needs to be.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from constraints import Slo
from costmodel.specs import GIB
from optimizer.arrangements import Part
from optimizer.fleet import Fleet, Preference
from optimizer.option import Option
from optimizer.placer import Effort
from optimizer.search import Search

AS_FAST = 0.98  # free memory decides only between layouts this near the fastest, since spare capacity has its uses too


def plainest(search: Search, fleet: Fleet, preference: Preference) -> Fleet:
    """The tied fleet with the fewest redundant experts, then the most free memory, in instances of the same sizes."""
    search.place(fleet.options, Effort.FINAL)
    for effort in (Effort.QUICK, Effort.FINAL):
        plain = search.until_placed(partial(_plainer, search, fleet, preference), effort)
    return plain or fleet


def _plainer(search: Search, fleet: Fleet, preference: Preference) -> Fleet:
    """The plainest tied fleet under the placements known so far."""
    for pool, part in enumerate(search.arrangement_of(fleet).parts):
        for option in _plainest_first(part, fleet.options[pool], fleet.rate() / fleet.counts[pool]):
            other = fleet._replace(options=(*fleet.options[:pool], option, *fleet.options[pool + 1 :]))
            if other.rate() >= fleet.rate() and preference.score(other) >= preference.score(fleet):
                fleet = other
                break
    return fleet


def _plainest_first(part: Part, chosen: Option, needed: float) -> Iterator[Option]:
    """The layouts of the chosen one's size that may take so many requests per second."""
    sweep = part.sweep
    space = part.space
    keeps_up = sweep.rate[part.rows] * chosen.gpus >= needed * (1 - 1e-9)
    rows = part.rows[(space.gpus[part.rows] == chosen.gpus) & keeps_up]
    if len(rows) > 1:
        rate = sweep.rate[rows]
        redundancy = np.unique(space.layouts.column("redundant_experts")[rows], return_inverse=True)[1]
        fastest = np.zeros(len(rows))
        np.maximum.at(fastest, redundancy, rate)
        used = space.batcher.score(sweep.candidates(rows), sweep.batch[rows], Slo()).estimates.memory
        free_gib = np.floor(space.system.memory_limit_gib - used.total / GIB)
        rows = rows[
            np.lexsort((-rate, rows != chosen.row, -free_gib, rate < AS_FAST * fastest[redundancy], redundancy))
        ]
    return (option for row in rows for option in part.options(np.array([row])))
