"""The requests of one instance, from their arrival to their last token."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.cache import CACHE_SLACK
from costmodel.specs import Trace
from optimizer.replay import loops
from optimizer.replay.routing import home_among
from optimizer.replay.server import Server


class Decoded(NamedTuple):
    joined_s: Floats  # [request]
    left_s: Floats  # [request]
    clock_s: Floats  # [event]: each joining and leaving, in no order
    tokens: Floats  # [event]: what all steps had yielded by then


def serve(server: Server, queue: Trace, rng: np.random.Generator, sent_s: Floats) -> tuple[Floats, Decoded | None]:
    """When each request's first token has passed this instance, and how the rest were decoded.

    `sent_s` is how long an earlier instance took to send its cache.
    """
    if server.role.sends_cache:
        return _transferred(server, loops.prefill(_prompts(server, queue)), server.transfer_s(queue)), None
    batch = _batch(server, queue, rng)
    if server.role.prefills:
        first_s = loops.prefill_and_decode(batch, _prompts(server, queue), server.stall_share)
    else:  # with a NIC free, a cache is received while it is sent
        seconds = server.transfer_s(queue)
        first_s = np.maximum(
            queue.arrival_s, _transferred(server, queue.arrival_s - np.minimum(sent_s, seconds), seconds)
        )
        loops.decode(batch, first_s)
    joined_s, left_s, *tokens = (batch.requests[n] for n in ("joined_s", "left_s", "decoded_before", "decoded_after"))
    return first_s, Decoded(joined_s, left_s, np.concatenate([joined_s, left_s]), np.concatenate(tokens))


def steps_needed(tokens: Ints, chances: Sequence[float], rng: np.random.Generator) -> Ints:
    """Steps until each request has its tokens, where a step yields one and the drafts before the first rejection.

    No request can finish in fewer steps than if all drafts were accepted, so that many are drawn at once.
    """
    steps = np.zeros_like(tokens)
    left = tokens.copy()
    while len(active := np.flatnonzero(left > 0)):
        accepted = -(-left[active] // (1 + len(chances)))
        steps[active] += accepted
        left[active] -= accepted
        for chance in chances:
            accepted = rng.binomial(accepted, chance)
            left[active] -= accepted
    return steps


def _transferred(server: Server, ready_s: Floats, seconds: Floats) -> Floats:
    """Each attention rank moves one cache at a time, on the sending side and on the receiving one."""
    order = np.argsort(ready_s, kind="stable")
    end_s = np.empty_like(ready_s)
    end_s[order] = loops.queued(ready_s[order], seconds[order], np.full(server.ranks, -np.inf))
    return end_s


def _prompts(server: Server, queue: Trace) -> loops.Prompts:
    lengths = queue.input_len.astype(float), queue.cached_len.astype(float)
    prefix = server.host_load_s(queue), home_among(queue, server.ranks)
    return loops.Prompts(queue.arrival_s, *lengths, *prefix, server.pass_times, server.ranks, float(server.chunk))


def _batch(server: Server, queue: Trace, rng: np.random.Generator) -> loops.Batch:
    requests = np.zeros(len(queue), loops.REQUEST)
    state = np.zeros(1, loops.STATE)[0]
    requests["prompt"] = queue.input_len
    requests["tokens"] = queue.output_len - 1
    requests["steps"] = steps_needed(queue.output_len - 1, server.chances, rng) + 1
    requests["cache_bytes"] = CACHE_SLACK * server.cache_bytes(queue.input_len + queue.output_len / 2)
    state["slots"] = server.slots
    state["free_bytes"] = server.ranks * server.rank_cache_bytes
    return loops.Batch(requests, state, server.step_times, np.zeros(server.ranks), np.zeros(server.ranks))
