"""Real prefix caches: which part of each prompt the fleet's attention ranks still have, and on which rank.

That depends on the order of the requests and not on their times, so it is settled before a run.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from costmodel.arrays import one
from costmodel.hits.lru import through_ranks
from costmodel.specs import Blocks, Trace, Workload
from costmodel.traffic import Traffic
from optimizer.replay.cluster import Stage
from optimizer.replay.requests import mean_request, subset

MOST_CONVERSATIONS = 2_000  # past this, they stand for several times as many
WARMING_TURNS = 6  # mean turns per conversation, after which all but 0.25% have spoken
MEASURED_REQUESTS = 20_000
BLOCKS_PER_PROMPT = 16


def sample_of(traffic: Traffic, predicted: Workload, prefilling: Stage, rate: float, seed: int) -> Trace:
    """The traffic's requests, with what they find cached in these instances at this rate.

    Where nothing tells their prefixes apart, each has the predicted hits.
    """
    if traffic.hit_curve and traffic.trace and traffic.trace.blocks:
        return Reuse(traffic.trace, traffic.trace.blocks).through(prefilling, rate, seed)
    if traffic.hit_curve and traffic.conversations:
        live = round(traffic.conversations * one(traffic.hit_curve.copies(rate)))
        return Reuse.of_conversations(live, traffic.workload, seed).through(prefilling, rate, seed)
    return traffic.trace or mean_request(predicted)


@dataclass(frozen=True)
class Reuse:
    """Requests whose prompts share prefixes. They may stand for several copies of themselves that share none."""

    trace: Trace
    blocks: Blocks
    least_copies: float = 1.0
    warming: int = 0  # requests at the start, which only fill the caches

    @classmethod
    def of_conversations(cls, count: int, workload: Workload, seed: int) -> Self:
        """Each request is from a random conversation, which has sent the cached share of its prompt before."""
        share = workload.cache_hit
        simulated = min(count, MOST_CONVERSATIONS)
        size = WARMING_TURNS * simulated + MEASURED_REQUESTS
        block_tokens = max(1, round(workload.input_len / BLOCKS_PER_PROMPT))
        prompt, output = (np.full(size, round(length)) for length in (workload.input_len, workload.output_len))
        # Rounded up, but without a last block that only the rounding of `block_tokens` would add.
        prompt_blocks = -(-prompt[0] * 100 // (block_tokens * 101))
        start = np.random.default_rng([seed, 2]).integers(simulated, size=size) * prompt_blocks
        trace = Trace(np.zeros(size), prompt, output, np.minimum(np.round(share * prompt).astype(int), prompt - 1))
        blocks = Blocks(np.arange(simulated * prompt_blocks), start, start + prompt_blocks, block_tokens)
        return cls(trace, blocks, count / simulated, WARMING_TURNS * simulated)

    def through(self, prefilling: Stage, rate: float, seed: int) -> Trace:
        """The requests with what they find cached. Each copy of them has its part of the ranks."""
        ranks = sum(server.ranks * count for server, count in prefilling.counts.items())
        tokens = sum(server.ranks * server.prefix_tokens * count for server, count in prefilling.counts.items())
        copies = max(self.least_copies, rate / self.trace.rate)
        blocks = self.blocks
        ranks_per_copy = max(1, round(ranks / copies))
        blocks_per_rank = int(tokens / copies / ranks_per_copy / blocks.tokens)
        found, followed = through_ranks(blocks.ids, blocks.start, blocks.stop, ranks_per_copy, blocks_per_rank)
        copy = np.random.default_rng([seed, 3]).random(len(found))
        home = np.where(followed < 0, np.nan, (followed + copy) / ranks_per_copy)
        requests = replace(self.trace, cached_len=np.minimum(found * blocks.tokens, self.trace.cached_len), home=home)
        return subset(requests, np.arange(self.warming, len(found)))
