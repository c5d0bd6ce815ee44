"""The options that one layout gives: at each hit rate that a pool of it could hold, and with smaller batches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from constraints import passing
from costmodel.arrays import Floats
from optimizer.option import Option, candidates_of, slos_of, undominated

HIT_RATIO = 1.05  # two hit rates that are tried differ by this ratio in the tokens left to compute
FEW_FAMILIES = 16  # so few, as under pins, are tried at every hit rate that `predict` tries
# The ratios by which a batch is cut. A decode batch never is, since a request that waits for a place misses its TPOT.
PREFILL_CUT = 0.5
AGGREGATED_CUT = 0.8
MOST_CUTS = 3


def refitted(options: Sequence[Option]) -> list[Option]:
    """Options of one space, each with the largest batch that its own limits and cache hits allow."""
    if not options:
        return []
    space = options[0].space
    c = candidates_of(options)
    near = np.array([option.batch for option in options], float)
    batch, rate = space.batcher_with_hits.max_batch(c, slos_of(options), near)
    fewest = np.broadcast_to(space.batcher_with_hits.fewest_instances(c, batch), len(options))
    return [
        option._replace(batch=int(units), capacity=per_gpu * option.gpus, fewest=int(least))
        for option, units, per_gpu, least in zip(options, batch.tolist(), rate.tolist(), fewest.tolist(), strict=True)
    ]


def at_hits(options: Sequence[Option], hits: Floats) -> list[Option]:
    """More hits make a layout faster, but take more of its instances. A rate that gains nothing for them is dropped."""
    by_layout = defaultdict(list)
    for option in refitted([option._replace(hit=hit) for option in options for hit in hits.tolist()]):
        by_layout[option.row].append(option)
    return [option for layout_options in by_layout.values() for option in undominated(layout_options[::-1])]


def with_cuts(options: Sequence[Option]) -> list[Option]:
    """Options that prefill, and the same with smaller batches, which have less capacity but keep waits shorter."""
    if not options or options[0].space.batcher.pinned:
        return list(options)
    space = options[0].space
    ratio = AGGREGATED_CUT if space.system.role.decodes else PREFILL_CUT
    smaller = []
    for option in options:
        for cuts in range(1, MOST_CUTS + 1):
            batch = round(option.batch * ratio**cuts)
            if 1 <= batch < round(option.batch * ratio ** (cuts - 1)):
                smaller.append(option._replace(cuts=cuts, batch=batch))
    if not smaller:
        return list(options)
    batches = np.array([option.batch for option in smaller], float)
    scored = space.batcher_with_hits.score(candidates_of(smaller), batches, slos_of(smaller))
    rates = scored.rate * passing(scored.checks, len(smaller))
    cut = (option._replace(capacity=rate * option.gpus) for option, rate in zip(smaller, rates.tolist(), strict=True))
    return [*options, *(option for option in cut if option.capacity)]


def variants(options: Sequence[Option], receive_s: float) -> list[Option]:
    """The variants of a sweep's options that prefill, for decode instances that take so long to receive a cache."""
    space = options[0].space
    options = [option._replace(slo=replace(option.slo, receive_s=receive_s)) for option in options]
    if space.hit_curve:
        options = at_hits(options, space.hit_curve.levels(1.0 if space.family.max() < FEW_FAMILIES else HIT_RATIO))
    elif receive_s:
        options = [option for option in refitted(options) if option.batch]
    return with_cuts(options) if space.task.promise.share else options
