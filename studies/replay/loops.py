"""The event loops of one instance, compiled by Numba, since a search replays a hundred million requests.

They share one file because Numba renews its cache only when the file of a function changes, not that of its callees.
Arrays are [request], in the order of arrival, unless they say otherwise.
"""

import heapq
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np

from costmodel.arrays import Floats

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    return cast(F, numba.njit(cache=True, forceinline=True)(function))


class StepTimes(NamedTuple):
    running: Floats
    context: Floats
    seconds: Floats  # [running, context]
    assumed: Floats  # [running]: the fullest rank's context over the mean rank's, as the cost model takes it


class PassTimes(NamedTuple):
    tokens: Floats  # on the busiest rank
    ranks: Floats  # the instance's tokens over those
    context: Floats
    seconds: Floats  # [tokens, ranks, context]


@compiled
def _locate(points: Floats, x: float) -> tuple[int, float]:
    """The interval that holds `x`, and how far along it `x` lies."""
    low, high = 0, len(points) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if points[middle] <= x else (low, middle)
    return low, (x - points[low]) / (points[high] - points[low])


@compiled
def _between(plane: Floats, i: int, u: float, j: int, v: float) -> float:
    low, high = (1 - v) * plane[i, j] + v * plane[i, j + 1], (1 - v) * plane[i + 1, j] + v * plane[i + 1, j + 1]
    return (1 - u) * low + u * high


@compiled
def step_s(times: StepTimes, running: float, context: float, longest: float) -> float:
    """Given the instance's requests, their mean context, and the fullest rank's context over the mean rank's."""
    i, u = _locate(times.running, running)
    j, v = _locate(times.context, context * max(1.0, longest / times.assumed[i]))
    return _between(times.seconds, i, u, j, v)


@compiled
def pass_s(times: PassTimes, rank_tokens: float, instance_tokens: float, context: float) -> float:
    """Given the tokens on the busiest rank and on all, and what the mean one attends to."""
    i, u = _locate(times.tokens, rank_tokens)
    j, v = _locate(times.ranks, instance_tokens / rank_tokens)
    k, w = _locate(times.context, context)
    return (1 - u) * _between(times.seconds[i], j, v, k, w) + u * _between(times.seconds[i + 1], j, v, k, w)


@compiled
def _least(values: Any) -> int:
    least = 0
    for i in range(len(values)):
        least = i if values[i] < values[least] else least
    return least


@compiled
def _most(values: Any) -> float:
    most = 0.0
    for value in values:
        most = max(most, value)
    return most


@compiled
def queued(ready_s: Floats, seconds: Floats, free_s: Floats) -> Floats:
    """When each job ends, if it takes the first server to come free. `free_s` is [server]."""
    end_s = ready_s.copy()
    for job in range(len(ready_s)):
        server = _least(free_s)
        end_s[job] = free_s[server] = max(ready_s[job], free_s[server]) + seconds[job]
    return end_s


class Prompts(NamedTuple):
    arrival_s: Floats
    length: Floats
    cached: Floats
    times: PassTimes
    ranks: int
    chunk: float  # tokens per rank and pass


@compiled
def prefill(p: Prompts) -> Floats:
    """When each prompt is done, on a prefill instance.

    Waiting prompts go in order to the rank with the fewest tokens in the pass. One that overflows the rank's chunk is
    cut there, and goes on first in the next pass, on the same rank. A pass waits for the rank with the most
    tokens, and for the one with the most attention.
    """
    done_s, computed, held, attended = p.arrival_s.copy(), p.cached.copy(), np.zeros(p.ranks), np.zeros(p.ranks)
    taken = np.zeros(len(done_s), np.int64)  # the requests of a pass, with those that the last one cut first
    now_s, waiting, cut = 0.0, 0, 0  # `waiting` is the first request that no pass has taken
    while waiting < len(done_s) or cut:
        now_s = now_s if cut else max(now_s, p.arrival_s[waiting])
        for rank in range(p.ranks):
            held[rank] = attended[rank] = 0.0
        count, total, rank = 0, 0.0, 0
        while held[rank] < p.chunk:  # the cut prompts find one empty rank each
            if count >= cut:
                if waiting == len(done_s) or p.arrival_s[waiting] > now_s:
                    break
                taken[count], waiting = waiting, waiting + 1
            request = taken[count]
            tokens = min(p.length[request] - computed[request], p.chunk - held[rank])
            attended[rank] += tokens * (computed[request] + tokens / 2)
            held[rank] += tokens
            computed[request] += tokens
            count, total, rank = count + 1, total + tokens, _least(held)
        now_s, cut = now_s + pass_s(p.times, _most(held), total, _most(attended) / _most(held)), 0
        for request in taken[:count]:
            done_s[request] = now_s
            if computed[request] < p.length[request]:
                taken[cut], cut = request, cut + 1
    return done_s


REQUEST = np.dtype(
    [
        *((name, float) for name in ("prompt", "tokens", "cache_bytes")),
        *((name, int) for name in ("steps", "rank")),
        ("joined_s", float),
        ("left_s", float),
        ("decoded_before", float),  # the instance's tokens when it joined
        ("decoded_after", float),  # and when it left
    ]
)
STATE = np.dtype(
    [
        *((name, float) for name in ("now_s", "decoded", "free_bytes")),
        *((name, float) for name in ("contexts", "mean_contexts", "tokens_per_step")),  # summed over the batch
        *((name, int) for name in ("slots", "step")),
    ]
)


class Batch(NamedTuple):
    """The running requests of an instance. Each joins with its first token, and holds the cache of its mean context.

    It goes to the attention rank with the fewest requests, and a step waits for the rank with the most context.
    """

    requests: Any  # of REQUEST
    state: Any  # one STATE
    times: StepTimes
    rank_requests: Floats  # [rank]
    rank_contexts: Floats  # [rank]


Running = list[int]  # a heap of each request's last step and the request, as one number


@compiled
def _has_room(b: Batch, running: Running, start: int, stop: int) -> bool:
    """For these requests together. An empty batch takes any one, since the router saw that it fits."""
    size, needed = len(running) + stop - start, 0.0
    for request in range(start, stop):
        needed += b.requests[request].cache_bytes
    return size == 1 or (size <= b.state.slots and needed <= b.state.free_bytes)


@compiled
def _count(b: Batch, request: Any, sign: float) -> None:
    mean_context = sign * (request.prompt + (request.tokens + 1) // 2)
    b.state.free_bytes -= sign * request.cache_bytes
    b.state.tokens_per_step += sign * request.tokens / request.steps
    b.state.mean_contexts += mean_context
    b.rank_requests[request.rank] += sign
    b.rank_contexts[request.rank] += mean_context


@compiled
def _join(b: Batch, running: Running, index: int) -> None:
    request = b.requests[index]
    request.joined_s = request.left_s = b.state.now_s
    request.decoded_before = request.decoded_after = b.state.decoded
    if request.steps:
        heapq.heappush(running, (b.state.step + request.steps) * len(b.requests) + index)
        request.rank = _least(b.rank_requests)
        b.state.contexts += request.prompt
        _count(b, request, 1.0)


@compiled
def _mean_step_s(b: Batch, size: int, steps: int) -> float:
    longest = _most(b.rank_contexts) * min(size, len(b.rank_contexts)) / b.state.mean_contexts
    return step_s(b.times, float(size), (b.state.contexts + b.state.tokens_per_step * steps / 2) / size, longest)


@compiled
def _run(b: Batch, running: Running, until_s: float) -> None:
    """Step until a request leaves or `until_s` has passed. The steps between two events are timed as one."""
    if not len(running):
        b.state.now_s = until_s
        return
    state, count = b.state, len(b.requests)
    steps = running[0] // count - state.step
    each_s = _mean_step_s(b, len(running), steps)
    if state.now_s + (steps - 1) * each_s > until_s:
        steps = max(1, math.ceil((until_s - state.now_s) / each_s))
        each_s = _mean_step_s(b, len(running), steps)
    state.step += steps
    state.contexts += steps * state.tokens_per_step
    state.decoded += steps * state.tokens_per_step
    state.now_s += steps * each_s
    while len(running) and running[0] // count == state.step:
        request = b.requests[heapq.heappop(running) % count]
        request.left_s, request.decoded_after = state.now_s, state.decoded
        state.contexts -= request.prompt + request.tokens
        _count(b, request, -1.0)


@compiled
def decode(b: Batch, arrival_s: Floats) -> None:
    """Requests arrive with their cache and first token, and join in order between two steps."""
    running = [0][:0]  # empty, with a type that Numba can see
    for request in range(len(arrival_s)):
        while b.state.now_s < arrival_s[request]:
            _run(b, running, arrival_s[request])
        while not _has_room(b, running, request, request + 1):
            _run(b, running, math.inf)
        _join(b, running, request)
    while len(running):
        _run(b, running, math.inf)


@compiled
def _wave_s(p: Prompts, start: int, stop: int) -> float:
    """A prompt stays on one rank, which takes it a chunk at a time."""
    total = longest = attended = most_attended = 0.0
    for request in range(start, stop):
        new = p.length[request] - p.cached[request]
        own = new * (p.cached[request] + new / 2)
        total, longest, attended, most_attended = (
            total + new,
            max(longest, new),
            attended + own,
            max(most_attended, own),
        )
    rank_tokens = max(longest, total / p.ranks)
    passes, context = max(1.0, rank_tokens / p.chunk), max(most_attended, attended / p.ranks) / rank_tokens
    return passes * pass_s(p.times, rank_tokens / passes, total / passes, context)


@compiled
def prefill_and_decode(b: Batch, p: Prompts, wave: float, hold_s: float, stall_share: float) -> Floats:
    """Waiting prompts are prefilled in waves, which stall the batch. Returns when each is done.

    A wave has at most `wave` prompts, on average. While others decode, it is held back to fill, for at most `hold_s`.
    Then it waits until all of it has room.
    """
    done_s, running, start, owed = p.arrival_s.copy(), [0][:0], 0, 0.0
    while start < len(done_s):
        while b.state.now_s < p.arrival_s[start]:
            _run(b, running, p.arrival_s[start])
        limit, owed = min(start + int(owed + wave), len(done_s)), (owed + wave) % 1
        held_s, stop = min(p.arrival_s[limit - 1], p.arrival_s[start] + hold_s), start
        while len(running) and b.state.now_s < held_s:
            _run(b, running, held_s)
        while True:
            while stop < limit and p.arrival_s[stop] <= b.state.now_s:
                stop += 1
            if _has_room(b, running, start, stop):
                break
            if len(running):
                _run(b, running, math.inf)
            else:
                limit = stop = stop - 1
        wave_s = _wave_s(p, start, stop)
        for request in range(start, stop):
            done_s[request] = b.state.now_s + wave_s
        b.state.now_s += stall_share * wave_s
        for request in range(start, stop):
            _join(b, running, request)
        start = stop
    while len(running):
        _run(b, running, math.inf)
    return done_s
