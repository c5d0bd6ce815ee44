"""How requests enter a batch: straight from the queue in a decode instance, by way of prefill in an aggregated one."""

from bisect import bisect_right

import numpy as np

from costmodel.arrays import Floats
from costmodel.specs import Trace
from studies.replay.batch import Batch
from studies.replay.server import Server


def decode(batch: Batch, arrivals_s: Floats) -> None:
    """Requests arrive with their cache and first token, and join in order between two steps."""
    for request, arrival_s in enumerate(arrivals_s.tolist()):
        while batch.now_s < arrival_s:
            batch.run(arrival_s)
        while not batch.has_room(request, request + 1):
            batch.run()
        batch.join(request)
    batch.drain()


def prefill_and_decode(server: Server, batch: Batch, requests: Trace) -> Floats:
    """Waiting prompts are prefilled in waves, which stall the batch. Returns when each is done: [request].

    A wave is at most as large as the cost model's. While others decode, it is held back to fill, for at most the time
    that a full one takes. Then it waits until all of it has room.
    """
    arrival_s, new = requests.arrival_s.tolist(), (requests.input_len - requests.cached_len).tolist()
    attended = (np.array(new) * (requests.input_len + requests.cached_len) / 2).tolist()
    done_s: list[float] = []
    owed = 0.0  # waves are whole, so the fraction of a prompt is carried to the next
    while (start := len(done_s)) < len(requests):
        while batch.now_s < arrival_s[start]:
            batch.run(arrival_s[start])
        size, owed = divmod(owed + server.wave, 1)
        limit = min(start + int(size), len(requests))
        held_s = min(arrival_s[limit - 1], arrival_s[start] + server.ttft_s)
        while len(batch) and batch.now_s < held_s:
            batch.run(held_s)
        while not batch.has_room(start, stop := bisect_right(arrival_s, batch.now_s, start, limit)):
            if len(batch):
                batch.run()
            else:
                limit = stop - 1
        wave_s = _wave_s(server, new[start:stop], attended[start:stop])
        done_s += [batch.now_s + wave_s] * (stop - start)
        batch.pause(server.stall_share * wave_s)
        for request in range(start, stop):
            batch.join(request)
    batch.drain()
    return np.array(done_s)


def _wave_s(server: Server, prompts: list[int], attended: list[float]) -> float:
    """A prompt stays on one rank, which takes it a chunk at a time."""
    total = sum(prompts)
    rank_tokens = max(*prompts, total / server.ranks)
    passes = max(1.0, rank_tokens / server.chunk)
    context = max(*attended, sum(attended) / server.ranks) / rank_tokens  # of the rank that attends to most
    return passes * server.pass_s(rank_tokens / passes, total / passes, context)
