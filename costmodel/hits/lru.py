"""LRU caches of prompt blocks, compiled by Numba. A prompt's blocks are `ids[start:stop]`.

Only leading blocks count as hits. A prompt's blocks are touched from last to first, so that its tail is evicted before
its head, as in an engine's radix tree.
"""

import numba
import numpy as np

from costmodel.arrays import Floats, Ints

MAX_LEAD = 32  # requests by which a rank may be ahead of the least used one, and still be sent its own prefixes


@numba.njit(cache=True)
def savings_by_capacity(ids: Ints, start: Ints, stop: Ints, tokens: int, cached: Ints) -> Floats:
    """The tokens that each further block of capacity finds, their contexts summed, and squared: [blocks, 3].

    It takes one pass. A block is still there if no more blocks than fit were touched since (Mattson's stack distance),
    and a Fenwick tree over the touches counts those that are each block's latest.
    """
    touches = (stop - start).sum()
    distinct = ids.max() + 1
    tree = np.zeros(touches + 1, np.int32)
    latest = np.zeros(distinct, np.int64)
    found = np.zeros((distinct + 1, 3))
    now = 0
    seen = 0
    for request in range(len(start)):
        capacity = 0
        for position, block in enumerate(ids[start[request] : stop[request]]):
            gain = min(tokens, cached[request] - position * tokens)
            if latest[block] == 0 or gain <= 0:
                break
            capacity = max(capacity, seen - _count_to(tree, latest[block] - 1))
            first = float(position * tokens)
            for power in range(1, 4):
                found[capacity, power - 1] += ((first + gain) ** power - first**power) / power
        for block in ids[start[request] : stop[request]][::-1]:
            if latest[block]:
                _add(tree, latest[block], -1)
            else:
                seen += 1
            now += 1
            latest[block] = now
            _add(tree, now, 1)
    return found


@numba.njit(cache=True)
def _add(tree: Ints, at: int, change: int) -> None:
    while at < len(tree):
        tree[at] += change
        at += at & -at


@numba.njit(cache=True)
def _count_to(tree: Ints, at: int) -> int:
    count = 0
    while at:
        count += tree[at]
        at -= at & -at
    return count


@numba.njit(cache=True)
def through_ranks(ids: Ints, start: Ints, stop: Ints, ranks: int, capacity: int) -> tuple[Ints, Ints]:
    """Routes each prompt to one of some private caches: the blocks that it finds, and the rank that it had to go to.

    It goes where its longest prefix last went, if more of it is there than on the least used rank. Else its rank is -1.
    """
    held = numba.typed.Dict.empty(numba.int64, numba.int64)  # by block and rank: its latest touch
    touched = np.zeros((stop - start).sum() + ranks, np.int64)
    after = np.zeros((stop - start).sum() + ranks, np.int64)
    oldest = np.arange(ranks)  # each rank's touches are a list, linked by `after`
    newest = np.arange(ranks)
    now = ranks
    size = np.zeros(ranks, np.int64)
    load = np.zeros(ranks, np.int64)
    home = np.zeros(ids.max() + 1, np.int64)
    found = np.zeros(len(start), np.int64)
    followed = np.full(len(start), -1)
    for request in range(len(start)):
        prompt = ids[start[request] : stop[request]]
        rank = int(load.argmin())
        prefix_rank = 0
        for block in prompt:
            if block * ranks + home[block] in held:
                prefix_rank = home[block]
        if load[prefix_rank] <= load[rank] + MAX_LEAD and (
            _leading(held, prompt * ranks + prefix_rank) > _leading(held, prompt * ranks + rank)
        ):
            followed[request] = rank = prefix_rank
        found[request] = _leading(held, prompt * ranks + rank)
        load[rank] += 1
        for block in prompt[::-1]:
            size[rank] += block * ranks + rank not in held
            held[block * ranks + rank] = now
            touched[now] = block * ranks + rank
            home[block] = rank
            after[newest[rank]] = now
            newest[rank] = now
            now += 1
        while size[rank] > capacity:
            oldest[rank] = after[oldest[rank]]
            if held[touched[oldest[rank]]] == oldest[rank]:
                del held[touched[oldest[rank]]]
                size[rank] -= 1
    return found, followed


@numba.njit(cache=True)
def _leading(held: dict[int, int], keys: Ints) -> int:
    count = 0
    while count < len(keys) and keys[count] in held:
        count += 1
    return count
