"""Finds the size of a block, and the hits of a cache that never evicts, from the block ids of a trace's prompts."""

import warnings
from pathlib import Path

import numpy as np

from costmodel.arrays import Ints
from costmodel.errors import InputError, InputWarning
from costmodel.specs import Blocks

_SIZES = [2**power for power in range(17)]
_FITTING = 0.9  # the share of prompts whose count of ids must fit a size
_SAMPLE = 100_000


def block_tokens(input_len: Ints, counts: Ints, stated: int | None, usual: int | None, path: Path) -> int:
    """The tokens that an id covers: as `stated`, or as the ids per prompt show. `usual` settles a tie."""
    taken = np.flatnonzero(counts)[:: max(1, len(counts) // _SAMPLE)]
    length, count = input_len[taken], counts[taken]

    def fitting(size: int) -> float:
        return float(np.mean(np.abs(count - length / size) < 1))  # the last, partial block may have an id or not

    def score(size: int) -> float:
        return max(np.mean(count == -(-length // size)), np.mean(count == length // size))

    per_id = f"{length.sum() / count.sum():,.0f} prompt tokens for each block id"
    if stated:
        if fitting(stated) < _FITTING:
            warnings.warn(f"{path} has {per_id}, not {stated}, so cache hits may be wrong.", InputWarning, stacklevel=2)
        return stated
    sizes = [size for size in _SIZES if fitting(size) >= _FITTING]
    best = [size for size in sizes if score(size) == max(map(score, sizes))]
    if usual and usual in best:
        return usual
    if len(best) == 1:
        return best[0]
    least = max(1, int(np.max(-(-length // count))))
    if not best and score(least) == 1 > score(least + 1):  # no power of two, but the only size that fits
        return least
    if usual and not best:
        message = f"{path} has {per_id}, and no one size fits its prompts. {usual} are assumed, so hits may be wrong"
        warnings.warn(f"{message}; give --trace-block-size.", InputWarning, stacklevel=2)
        return usual
    why = f"blocks of {best[0]} or of {best[1]} tokens would both fit" if best else "no one size fits its prompts"
    raise InputError(f"{path} has {per_id}, and {why}. Give the tokens in a block with --trace-block-size.")


def cached_tokens(blocks: Blocks, input_len: Ints) -> Ints:
    """The leading blocks that an earlier request had. One token is always computed."""
    counts = blocks.stop - blocks.start
    start = np.cumsum(counts) - counts  # among the ids in the order of the requests
    ids = blocks.ids[np.repeat(blocks.start - start, counts) + np.arange(counts.sum())]
    owner = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    first_owner = np.full(len(blocks.ids), len(counts), np.int32)
    np.minimum.at(first_owner, ids, owner)
    misses = np.flatnonzero(np.append(first_owner[ids] == owner, True))
    hits = np.minimum(misses[np.searchsorted(misses, start)] - start, counts)
    return np.minimum(hits * blocks.tokens, input_len - 1)
