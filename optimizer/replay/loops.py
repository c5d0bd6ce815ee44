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

from costmodel.arrays import Floats, Ints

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
    seconds: Floats  # [tokens, ranks, context], through all the stages of a pipeline
    stage_share: float  # of that, on the slowest stage
    stall: float  # how much a full pipeline is slowed
    evens_chunks: bool  # the engine sizes a prompt's chunks so that all take equally long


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
    load_s: Floats  # of the cached part, from the host
    rank: Ints  # that has the cached part; -1 if any will do
    times: PassTimes
    ranks: int
    chunk: float  # tokens per rank and pass


class Ranks(NamedTuple):
    """The attention ranks of a prefill instance. Each has its own prompts in a linked list, and its part of a pass."""

    first: Ints  # [rank]; -1 if it has none
    last: Ints  # [rank]
    after: Ints  # -1 at the end
    computed: Floats  # tokens, with those that were cached
    held: Floats  # [rank]: tokens in this pass
    attended: Floats  # [rank]: their contexts, summed
    loading_s: Floats  # [rank]: for their prefixes to come from the host


@compiled
def _enqueue(r: Ranks, rank: int, request: int) -> None:
    if r.first[rank] < 0:
        r.first[rank] = request
    else:
        r.after[r.last[rank]] = request
    r.last[rank] = request


@compiled
def _fill(p: Prompts, r: Ranks, rank: int, finished: list[int]) -> None:
    """Add the rank's own prompts to the pass, until its chunk is full. One that is cut there stays first in line."""
    while r.first[rank] >= 0 and r.held[rank] < p.chunk:
        request = r.first[rank]
        start, cached, length = r.computed[request], p.cached[request], p.length[request]
        tokens = min(length - start, p.chunk - r.held[rank])
        r.attended[rank] += tokens * ((cached + length) / 2 if p.times.evens_chunks else start + tokens / 2)
        r.loading_s[rank] += p.load_s[request] * (start == cached)
        r.held[rank] += tokens
        r.computed[request] += tokens
        if r.computed[request] >= length:
            finished.append(request)
            r.first[rank] = r.after[request]


@compiled
def prefill(p: Prompts) -> Floats:
    """When each prompt is done, on a prefill instance.

    A rank first takes its own prompts: those whose prefix it has, and one that overflowed its last chunk. The others go
    in order to the rank with the fewest tokens in the pass. A pass waits for the rank with the most tokens, for the
    one with the most attention, and for prefixes from the host. In a pipeline, the next starts a stage behind it.
    """
    count, none, zeros = len(p.arrival_s), np.full(p.ranks, -1), np.zeros(p.ranks)
    r = Ranks(none, none.copy(), np.full(count, -1), p.cached.copy(), zeros, zeros.copy(), zeros.copy())
    done_s, finished = np.zeros(count), [0][:0]
    now_s, end_s, arrived, free, done = 0.0, 0.0, 0, 0, 0  # `free` is the first that may still need a rank
    while done < count:
        now_s = now_s if done < arrived else max(now_s, p.arrival_s[arrived])
        while arrived < count and p.arrival_s[arrived] <= now_s:
            if p.rank[arrived] >= 0:
                _enqueue(r, p.rank[arrived], arrived)
            arrived += 1
        for rank in range(p.ranks):
            r.held[rank] = r.attended[rank] = r.loading_s[rank] = 0.0
            _fill(p, r, rank, finished)
        rank = _least(r.held)
        while free < arrived and r.held[rank] < p.chunk:
            if p.rank[free] < 0:
                _enqueue(r, rank, free)
                _fill(p, r, rank, finished)
            free, rank = free + 1, _least(r.held)
        seconds = pass_s(p.times, _most(r.held), r.held.sum(), _most(r.attended) / _most(r.held))
        stage_s = max(seconds * p.times.stage_share, _most(r.loading_s))
        end_s = max(now_s + seconds, max(now_s, end_s) + stage_s)
        while len(finished):
            done_s[finished.pop()], done = end_s, done + 1
        now_s += stage_s * (p.times.stall if arrived - done > 1 else 1.0)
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
        *((name, float) for name in ("now_s", "stepped_s", "decoded", "free_bytes")),
        *((name, float) for name in ("contexts", "mean_contexts", "tokens_per_step")),  # summed over the batch
        *((name, int) for name in ("slots", "step")),
    ]
)


class Batch(NamedTuple):
    """The running requests of an instance. Each joins with its first token, and holds the cache of its mean context.

    It goes to the attention rank with the fewest requests, and a step waits for the rank with the most context.
    Engines plan a step while the last one runs, so a request leaves one step after its last token.
    """

    requests: Any  # of REQUEST
    state: Any  # one STATE
    times: StepTimes
    rank_requests: Floats  # [rank]
    rank_contexts: Floats  # [rank]


Running = list[int]  # a heap of each request's last step and the request, as one number


@compiled
def _has_room(b: Batch, size: int, cache_bytes: float) -> bool:
    """For a batch of this size that takes so much more cache. A lone request fits, since the router saw to that."""
    return size == 1 or (size <= b.state.slots and cache_bytes <= b.state.free_bytes)


@compiled
def _await_room(b: Batch, running: Running, arrival_s: float, request: int) -> None:
    while b.state.now_s < arrival_s:
        _run(b, running, arrival_s)
    while not _has_room(b, len(running) + 1, b.requests[request].cache_bytes):
        _run(b, running, math.inf)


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
    request.joined_s = b.state.now_s
    request.decoded_before = b.state.decoded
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
    step_before_s = state.now_s + (steps - 1) * each_s if steps > 1 else state.stepped_s
    state.stepped_s = state.now_s = state.now_s + steps * each_s
    while len(running) and running[0] // count == state.step:
        request = b.requests[heapq.heappop(running) % count]
        request.left_s, request.decoded_after = max(step_before_s, request.joined_s), state.decoded
        state.contexts -= request.prompt + request.tokens
        _count(b, request, -1.0)


@compiled
def decode(b: Batch, arrival_s: Floats) -> None:
    """Requests arrive with their cache and first token, and join in order between two steps."""
    running = [0][:0]  # empty, with a type that Numba can see
    for request in range(len(arrival_s)):
        _await_room(b, running, arrival_s[request], request)
        _join(b, running, request)
    while len(running):
        _run(b, running, math.inf)


@compiled
def _wave_s(p: Prompts, start: int, stop: int) -> tuple[float, float]:
    """Until its prompts are done, and of the instance's time. A prompt stays on one rank, a chunk at a time."""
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
    each_s, load_s = pass_s(p.times, rank_tokens / passes, total / passes, context), _most(p.load_s[start:stop])
    stage_s = each_s * p.times.stage_share
    return max(each_s + (passes - 1) * stage_s, load_s), max(passes * stage_s * p.times.stall, load_s)


@compiled
def _wave_stop(b: Batch, p: Prompts, start: int, running: int) -> int:
    """A wave takes the prompts that are waiting and have room, until every rank has one and a pass is full."""
    stop, cache_bytes, tokens = start, 0.0, 0.0
    while stop < len(p.arrival_s) and p.arrival_s[stop] <= b.state.now_s:
        cache_bytes += b.requests[stop].cache_bytes
        is_full = stop - start >= p.ranks and tokens >= p.ranks * p.chunk
        if is_full or not _has_room(b, running + stop - start + 1, cache_bytes):
            break
        tokens += p.length[stop] - p.cached[stop]
        stop += 1
    return stop


@compiled
def prefill_and_decode(b: Batch, p: Prompts, stall_share: float) -> Floats:
    """Prompts are prefilled in waves, which stall the batch. Returns when each is done.

    A wave starts after the first step at which a prompt has room, since no engine holds prompts back by default.
    A step follows each wave, since running requests share its passes.
    """
    done_s, running, start = p.arrival_s.copy(), [0][:0], 0
    while start < len(done_s):
        _await_room(b, running, p.arrival_s[start], start)
        stop = _wave_stop(b, p, start, len(running))
        wave_s, busy_s = _wave_s(p, start, stop)
        for request in range(start, stop):
            done_s[request] = b.state.now_s + wave_s
        b.state.now_s += stall_share * busy_s
        for request in range(start, stop):
            _join(b, running, request)
        _run(b, running, b.state.now_s)
        start = stop
    while len(running):
        _run(b, running, math.inf)
    return done_s


@compiled
def owners(home: Ints, instances: int) -> Ints:
    """Each request's instance: its home, or where that is -1, the one that has had the fewest. So else round robin."""
    chosen, load, turn, level = home.copy(), np.zeros(instances, np.int64), 0, 0
    for request in range(len(home)):
        while chosen[request] < 0:
            if load[turn] <= level:
                chosen[request] = turn
            else:
                turn, level = (turn + 1) % instances, level + (turn == instances - 1)
        load[chosen[request]] += 1
    return chosen
