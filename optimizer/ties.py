"""Of fleets with the same output on the same GPUs, the plainest.

Ties are common: one phase limits a fleet, and the other's fastest layout is faster than it needs to be.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from constraints import Slo
from costmodel.specs import GIB
from optimizer.fleet import Fleet, breaks_no_rule, in_racks
from optimizer.option import UNITS_PER_TOK_S, Option
from optimizer.placer import Effort
from optimizer.search import Part, Search

AS_FAST = 0.98  # free memory decides only between layouts this near the fastest, since spare capacity has its uses too


def plainest(search: Search, fleet: Fleet, effort: Effort) -> Fleet:
    """Fewer kinds of instance, then fewer redundant experts, then more free memory; placed with this effort."""
    for stage in sorted({Effort.QUICK, effort}):
        plain = search.until_placed(partial(_plainer, search, fleet), stage) or fleet
    return in_racks(plain) if effort == Effort.FINAL and not plain.flows else plain


def _plainer(search: Search, fleet: Fleet) -> Fleet:
    """With the placements known so far."""
    score = search.objective.score
    for part in search.arrangement_of(fleet).parts:
        pools = [option for option in fleet.options if option.phase == part.space.phase]
        for number in range(len(pools), 0, -1):
            for replaced in itertools.combinations(pools, number):
                if set(replaced) <= fleet.counts.keys():
                    others = _with_one_layout(fleet, replaced, part)
                    fleet = next((f for f in others if f.tok_s >= fleet.tok_s and score(f) >= score(fleet)), fleet)
    return fleet


def _with_one_layout(fleet: Fleet, replaced: Sequence[Option], part: Part) -> Iterator[Fleet]:
    """The fleets that run one layout on the GPUs of some pools, plainest first."""
    gpus = sum(option.gpus * fleet.counts[option] for option in replaced)
    kept = Counter({option: count for option, count in fleet.counts.items() if option not in replaced})
    for option in _plainest_first(fleet, replaced, part, gpus):
        if [option] == list(replaced):
            yield fleet
        counts = kept + Counter({option: gpus // option.gpus})
        order = sorted(counts, key=lambda own: (list(fleet.phase_tok_s).index(own.phase), own.gpus))
        other = replace(fleet, counts={own: counts[own] for own in order}, shared=None)
        if len(replaced) == 1 and option.gpus == replaced[0].gpus and option.fewest <= replaced[0].fewest:
            yield other  # on the same nodes of the same racks
        elif breaks_no_rule(other):
            yield replace(other, flows=())


def _plainest_first(fleet: Fleet, replaced: Sequence[Option], part: Part, gpus: int) -> Iterator[Option]:
    """The layouts that fill those GPUs and keep up with the fleet. None grows its instances for memory alone."""
    sweep, space, first = part.sweep, part.space, replaced[0]
    tok_s = sum(option.capacity * fleet.counts[option] for option in replaced) / UNITS_PER_TOK_S
    needed = (tok_s - fleet.phase_tok_s[space.phase] + fleet.tok_s) * (1 - 1e-6)
    rate = sweep.tok_s_per_gpu[part.rows] * space.output_per_token
    rows = part.rows[(gpus % space.gpus[part.rows] == 0) & (rate > 0) & (gpus * rate >= needed)]
    if len(rows) > 1:
        redundant, rate = space.layouts.column("redundant_experts")[rows], sweep.tok_s_per_gpu[rows]
        larger = space.gpus[rows] > max(option.gpus for option in replaced)
        alike = np.unique(2 * redundant + larger, return_inverse=True)[1]
        fastest = np.zeros(len(rows))
        np.maximum.at(fastest, alike, rate)
        e, _ = space.batcher.score(sweep.candidates(rows), sweep.batch[rows], Slo())
        free_gib = np.floor(space.system.memory_limit_gib - e.memory.total / GIB)
        rows = rows[np.lexsort((-rate, rows != first.row, -free_gib, rate < AS_FAST * fastest[alike], alike))]
    return map(sweep.option, rows)
