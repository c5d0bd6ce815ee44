from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from costmodel.hits.curve import HitCurve
from costmodel.hits.lru import through_ranks
from costmodel.specs import Blocks, Trace, Workload

TOKENS = 16
paths = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=2, max_size=40)


def trace_of(paths):
    """Each prompt is a path in a tree of blocks, so equal ids mean equal prefixes."""
    names = {}
    prompts = [[names.setdefault(tuple(path[: i + 1]), len(names)) for i in range(len(path))] for path in paths]
    counts = np.array(list(map(len, prompts)))
    cached = np.minimum(np.array(plain_lru(prompts, 10**6)) * TOKENS, counts * TOKENS - 1)
    blocks = Blocks.of(np.concatenate(prompts), counts, TOKENS)
    return Trace(np.arange(len(paths), dtype=float), counts * TOKENS, np.ones_like(counts), cached, blocks), prompts


def plain_lru(prompts, capacity):
    cache = OrderedDict()
    found = []
    for prompt in prompts:
        found.append(next((i for i, block in enumerate(prompt) if block not in cache), len(prompt)))
        for block in reversed(prompt):
            cache[block] = cache.pop(block, True)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return found


@given(paths, st.integers(0, 30))
def test_the_curve_and_one_rank_are_a_plain_lru_cache(paths, capacity):
    trace, prompts = trace_of(paths)
    blocks = trace.blocks
    found = plain_lru(prompts, capacity)
    cached = np.minimum(np.array(found) * TOKENS, trace.input_len - 1)
    expected = Workload.of_trace(Trace(trace.arrival_s, trace.input_len, trace.output_len, cached))
    curve = HitCurve.of_trace(trace, blocks)
    mixed = curve.workload(Workload.of_trace(trace), float(curve.hit_with(capacity * TOKENS, 0.0)))
    kept = {"length_spread"}  # the curve leaves it as it is without eviction
    assert mixed.model_dump(exclude=kept) == pytest.approx(expected.model_dump(exclude=kept), abs=1e-6)
    assert through_ranks(blocks.ids, blocks.start, blocks.stop, 1, capacity)[0].tolist() == found


def test_a_busier_trace_needs_as_many_times_the_capacity():
    trace, _ = trace_of([[0, 0], [1, 0], [0, 0, 1], [1, 0, 1]])
    curve = HitCurve.of_trace(trace, trace.blocks)
    assert curve.tokens_for(curve.ceiling, 0.5) == curve.tokens_for(curve.ceiling, 1) == 5 * TOKENS
    assert curve.tokens_for(curve.ceiling, 3) == 15 * TOKENS
    assert curve.hit_with(15 * TOKENS, 3) == curve.ceiling > curve.hit_with(14 * TOKENS, 3)


def test_half_the_conversations_fit_so_half_the_requests_are_cold():
    warm = Workload.fixed(1000, 10, 0.8)
    curve = HitCurve.of_conversations(50, warm)
    assert curve.hit_with(25_000, 1e6) == pytest.approx(0.4)
    # Of 1,200 tokens to compute, a cold prompt has 1,000 at a mean context of 500, and a warm one 200 at 900.
    assert curve.workload(warm, 0.4).prefill_context == pytest.approx((1000 * 500 + 200 * 900) / 1200)


def test_prompts_follow_their_prefix_but_a_common_one_reaches_every_rank():
    conversations = np.random.default_rng(0).integers(40, size=2000)
    trace, _ = trace_of([[0, int(conversation), 0] for conversation in conversations])
    found, _ = through_ranks(trace.blocks.ids, trace.blocks.start, trace.blocks.stop, 4, 50)  # 81 blocks in all
    assert np.mean(found == 3) > 0.9
