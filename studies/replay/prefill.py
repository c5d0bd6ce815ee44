"""A prefill instance: its attention ranks run each pass together, each on a chunk of prompt tokens."""

import heapq

import numpy as np

from costmodel.arrays import Floats
from costmodel.specs import Trace
from studies.replay.server import Server


def prefill(server: Server, requests: Trace) -> Floats:
    """When each prompt is done: [request].

    Waiting prompts go in order to the rank with the fewest tokens in the pass. One that overflows the rank's chunk is
    cut there, and goes on first in the next pass, on the same rank. A pass waits for the rank with the most
    tokens, and for the one with the most attention.
    """
    arrival_s, length, computed = (a.tolist() for a in (requests.arrival_s, requests.input_len, requests.cached_len))
    count, chunk = len(requests), server.chunk
    done_s = [0.0] * count
    now_s, waiting = 0.0, 0  # the first request that no pass has taken
    cut: list[int] = []
    while waiting < count or cut:
        if not cut:
            now_s = max(now_s, arrival_s[waiting])
        resumed, cut = cut, []
        finished: list[int] = []
        ranks = [(0, 0.0)] * server.ranks  # a heap of their tokens, with what those attend to
        while ranks[0][0] < chunk:  # the resumed prompts find one empty rank each
            if resumed:
                request = resumed.pop()
            elif waiting < count and arrival_s[waiting] <= now_s:
                request, waiting = waiting, waiting + 1
            else:
                break
            held, attended = ranks[0]
            tokens = min(length[request] - computed[request], chunk - held)
            heapq.heapreplace(ranks, (held + tokens, attended + tokens * (computed[request] + tokens / 2)))
            computed[request] += tokens
            (finished if computed[request] == length[request] else cut).append(request)
        rank_tokens, rank_attended = zip(*ranks, strict=True)
        most = max(rank_tokens)
        now_s += server.pass_s(most, sum(rank_tokens), max(rank_attended) / most)
        for request in finished:
            done_s[request] = now_s
    return np.array(done_s)
