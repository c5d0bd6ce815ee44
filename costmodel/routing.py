"""Where tokens go: how many experts they touch, how unevenly they load the GPUs, and how many copies travel."""

from functools import cache
from math import comb

import numpy as np

from costmodel.arrays import Floats, Values
from costmodel.specs import Model


def expected_max(count: Values) -> Values:
    """The expected largest of `count` standard normal values; within 0.05 of it from 1 to 1,000."""
    log = np.log(count)
    return np.sqrt(2 * log) * (log + 0.25) / (log + 1.25)


def touched_share(rows_per_slot: Values, skew: Values) -> Values:
    """Share of the slots that get a row. Loads are gamma-distributed with variance `skew`; 0 gives 1 - exp(-rows)."""
    skew = np.maximum(skew, 1e-6)
    return 1 - np.exp(-np.log1p(skew * rows_per_slot) / skew)


def busiest_touched(slots: Values, share: Values, peak: Values) -> Values:
    """Experts that the busiest GPU reads: the mean, plus `peak` binomial deviations."""
    mean = slots * share
    return np.minimum(slots, mean + peak * np.sqrt(mean * (1 - share)))


def imbalance(packing: Values, drift: Values, slots: Values, rows_per_gpu: Values, peak: Values) -> Values:
    """Rows on the busiest GPU over the mean.

    Three independent causes add in quadrature: what the placement leaves, the drift of each expert's load since then,
    which averages out over a GPU's slots, and the sampling noise of one step's rows.
    """
    return 1 + np.sqrt((packing - 1) ** 2 + peak * peak * (drift * drift / slots + 1 / rows_per_gpu))


def copies(top_k: Values, ep: Values) -> Values:
    """Copies of a token that leave its GPU, at one per expert."""
    return top_k * (1 - 1 / ep)


def deduplicated_copies(top_k: Values, places: Values) -> Values:
    """Copies of a token that leave its GPU or node, at one per destination."""
    return (places - 1) * (1 - (1 - 1 / places) ** top_k)


def node_limited_copies(model: Model, nodes: Values) -> Values:
    """Copies of a token that leave its node, where each node holds whole routing groups."""
    hit = _node_hit_chances(model.groups, model.groups_per_token, model.top_k)
    return (nodes - 1) * hit[np.clip(model.groups // np.ceil(nodes), 1, model.groups).astype(int)]


@cache
def _node_hit_chances(groups: int, picked: int, top_k: int) -> Floats:
    """Chance that a token needs a node, by the groups that it holds: the token picks groups, then experts in them."""
    return np.array(
        [
            sum(
                comb(held, picked_here)
                * comb(groups - held, picked - picked_here)
                * (1 - (1 - picked_here / picked) ** top_k)
                for picked_here in range(picked + 1)
            )
            / comb(groups, picked)
            for held in range(groups + 1)
        ]
    )
