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
    stage_share: float  # the share of those seconds on the slowest stage
    stall: float  # how much a full pipeline is slowed
    evens_chunks: bool  # the engine sizes a prompt's chunks so that all take equally long


@compiled
def _locate(points: Floats, x: float) -> tuple[int, float]:
    """The interval that holds `x`, and how far along it `x` lies."""
    low, high = 0, len(points) - 1
    while high - low > 1:
        middle = (low + high) // 2
        if points[middle] <= x:
            low = middle
        else:
            high = middle
    return low, (x - points[low]) / (points[high] - points[low])


@compiled
def _between(plane: Floats, i: int, u: float, j: int, v: float) -> float:
    low = (1 - v) * plane[i, j] + v * plane[i, j + 1]
    high = (1 - v) * plane[i + 1, j] + v * plane[i + 1, j + 1]
    return (1 - u) * low + u * high


@compiled
def step_s(times: StepTimes, running: float, context: float, longest: float) -> float:
    """The time of a step, from the running requests, their mean context, and the fullest rank's over the mean's."""
    i, u = _locate(times.running, running)
    j, v = _locate(times.context, context * max(1.0, longest / times.assumed[i]))
    return _between(times.seconds, i, u, j, v)


@compiled
def pass_s(times: PassTimes, rank_tokens: float, instance_tokens: float, context: float) -> float:
    """The time of a pass, from the tokens on the busiest rank and on all, and what the mean token attends to."""
    i, u = _locate(times.tokens, rank_tokens)
    j, v = _locate(times.ranks, instance_tokens / rank_tokens)
    k, w = _locate(times.context, context)
    return (1 - u) * _between(times.seconds[i], j, v, k, w) + u * _between(times.seconds[i + 1], j, v, k, w)


@compiled
def _argmin(values: Any) -> int:
    least = 0
    for i in range(len(values)):
        least = i if values[i] < values[least] else least
    return least


@compiled
def _max(values: Any) -> float:
    most = 0.0
    for value in values:
        most = max(most, value)
    return most


@compiled
def queued(ready_s: Floats, seconds: Floats, free_s: Floats) -> Floats:
    """When each job ends, if it takes the first server to come free. `free_s` is [server]."""
    end_s = ready_s.copy()
    for job in range(len(ready_s)):
        server = _argmin(free_s)
        end_s[job] = free_s[server] = max(ready_s[job], free_s[server]) + seconds[job]
    return end_s


class Prompts(NamedTuple):
    arrival_s: Floats
    length: Floats
    cached: Floats
    load_s: Floats  # to load the cached part from the host
    rank: Ints  # the rank that has the cached part; -1 if any will do
    times: PassTimes
    ranks: int
    chunk: float  # tokens per rank and pass


class Ranks(NamedTuple):
    """The attention ranks of a prefill instance. Each has its own prompts in a linked list, and its part of a pass."""

    first: Ints  # [rank]; -1 if it has none
    last: Ints  # [rank]
    after: Ints  # the next prompt in its rank's list; -1 at the end
    computed: Floats  # tokens, with those that were cached
    held: Floats  # [rank]: tokens in this pass
    attended: Floats  # [rank]: their contexts, summed
    loading_s: Floats  # [rank]: for their prefixes to come from the host


@compiled
def _enqueue(ranks: Ranks, rank: int, request: int) -> None:
    if ranks.first[rank] < 0:
        ranks.first[rank] = request
    else:
        ranks.after[ranks.last[rank]] = request
    ranks.last[rank] = request


@compiled
def _fill(prompts: Prompts, ranks: Ranks, rank: int, finished: list[int]) -> None:
    """Add the rank's own prompts to the pass, until its chunk is full. One that is cut there stays first in line."""
    while ranks.first[rank] >= 0 and ranks.held[rank] < prompts.chunk:
        request = ranks.first[rank]
        start = ranks.computed[request]
        cached = prompts.cached[request]
        length = prompts.length[request]
        tokens = min(length - start, prompts.chunk - ranks.held[rank])
        ranks.attended[rank] += tokens * ((cached + length) / 2 if prompts.times.evens_chunks else start + tokens / 2)
        if start == cached:
            ranks.loading_s[rank] += prompts.load_s[request]
        ranks.held[rank] += tokens
        ranks.computed[request] += tokens
        if ranks.computed[request] >= length:
            finished.append(request)
            ranks.first[rank] = ranks.after[request]


@compiled
def prefill(prompts: Prompts) -> Floats:
    """When each prompt is done, on a prefill instance.

    A rank first takes its own prompts: those whose prefix it has, and one that overflowed its last chunk. The others go
    in order to the rank with the fewest tokens in the pass. A pass waits for the rank with the most tokens, for the
    one with the most attention, and for prefixes from the host. In a pipeline, the next starts a stage behind it.
    """
    count = len(prompts.arrival_s)
    none = np.full(prompts.ranks, -1)
    zeros = np.zeros(prompts.ranks)
    ranks = Ranks(none, none.copy(), np.full(count, -1), prompts.cached.copy(), zeros, zeros.copy(), zeros.copy())
    done_s = np.zeros(count)
    finished = [0][:0]  # empty, with a type that Numba can see
    now_s = end_s = 0.0
    arrived = done = 0
    free = 0  # the first prompt that may still need a rank
    while done < count:
        if done >= arrived:
            now_s = max(now_s, prompts.arrival_s[arrived])
        while arrived < count and prompts.arrival_s[arrived] <= now_s:
            if prompts.rank[arrived] >= 0:
                _enqueue(ranks, prompts.rank[arrived], arrived)
            arrived += 1
        for rank in range(prompts.ranks):
            ranks.held[rank] = ranks.attended[rank] = ranks.loading_s[rank] = 0.0
            _fill(prompts, ranks, rank, finished)
        rank = _argmin(ranks.held)
        while free < arrived and ranks.held[rank] < prompts.chunk:
            if prompts.rank[free] < 0:
                _enqueue(ranks, rank, free)
                _fill(prompts, ranks, rank, finished)
            free += 1
            rank = _argmin(ranks.held)
        seconds = pass_s(prompts.times, _max(ranks.held), ranks.held.sum(), _max(ranks.attended) / _max(ranks.held))
        stage_s = max(seconds * prompts.times.stage_share, _max(ranks.loading_s))
        end_s = max(now_s + seconds, max(now_s, end_s) + stage_s)
        while len(finished):
            done_s[finished.pop()] = end_s
            done += 1
        now_s += stage_s * (prompts.times.stall if arrived - done > 1 else 1.0)
    return done_s


REQUEST = np.dtype(
    [
        *((name, float) for name in ("prompt", "tokens", "cache_bytes")),
        *((name, int) for name in ("steps", "rank")),
        ("joined_s", float),
        ("left_s", float),
        ("decoded_before", float),  # the instance's tokens when it joined
        ("decoded_after", float),  # the instance's tokens when it left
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

    requests: Any  # an array of REQUEST
    state: Any  # one STATE
    times: StepTimes
    rank_requests: Floats  # [rank]
    rank_contexts: Floats  # [rank]


Running = list[int]  # a heap of each request's last step and the request, as one number


@compiled
def _has_room(batch: Batch, size: int, cache_bytes: float) -> bool:
    """Whether a batch of this size, with so much more cache, fits. A lone request does: the router saw to that."""
    return size == 1 or (size <= batch.state.slots and cache_bytes <= batch.state.free_bytes)


@compiled
def _await_room(batch: Batch, running: Running, arrival_s: float, request: int) -> None:
    while batch.state.now_s < arrival_s:
        _run(batch, running, arrival_s)
    while not _has_room(batch, len(running) + 1, batch.requests[request].cache_bytes):
        _run(batch, running, math.inf)


@compiled
def _count(batch: Batch, request: Any, sign: float) -> None:
    mean_context = sign * (request.prompt + (request.tokens + 1) // 2)
    batch.state.free_bytes -= sign * request.cache_bytes
    batch.state.tokens_per_step += sign * request.tokens / request.steps
    batch.state.mean_contexts += mean_context
    batch.rank_requests[request.rank] += sign
    batch.rank_contexts[request.rank] += mean_context


@compiled
def _join(batch: Batch, running: Running, index: int) -> None:
    request = batch.requests[index]
    request.joined_s = batch.state.now_s
    request.decoded_before = batch.state.decoded
    heapq.heappush(running, (batch.state.step + request.steps) * len(batch.requests) + index)
    request.rank = _argmin(batch.rank_requests)
    batch.state.contexts += request.prompt
    _count(batch, request, 1.0)


@compiled
def _mean_step_s(batch: Batch, size: int, steps: int) -> float:
    longest = _max(batch.rank_contexts) * min(size, len(batch.rank_contexts)) / batch.state.mean_contexts
    context = (batch.state.contexts + batch.state.tokens_per_step * steps / 2) / size
    return step_s(batch.times, float(size), context, longest)


@compiled
def _run(batch: Batch, running: Running, until_s: float) -> None:
    """Step until a request leaves or `until_s` has passed. The steps between two events are timed as one."""
    if not len(running):
        batch.state.now_s = until_s
        return
    state = batch.state
    count = len(batch.requests)
    steps = running[0] // count - state.step
    each_s = _mean_step_s(batch, len(running), steps)
    if state.now_s + (steps - 1) * each_s > until_s:
        steps = max(1, math.ceil((until_s - state.now_s) / each_s))
        each_s = _mean_step_s(batch, len(running), steps)
    state.step += steps
    state.contexts += steps * state.tokens_per_step
    state.decoded += steps * state.tokens_per_step
    step_before_s = state.now_s + (steps - 1) * each_s if steps > 1 else state.stepped_s
    state.stepped_s = state.now_s = state.now_s + steps * each_s
    while len(running) and running[0] // count == state.step:
        request = batch.requests[heapq.heappop(running) % count]
        request.left_s = max(step_before_s, request.joined_s)
        request.decoded_after = state.decoded
        state.contexts -= request.prompt + request.tokens
        _count(batch, request, -1.0)


@compiled
def decode(batch: Batch, arrival_s: Floats) -> None:
    """Requests arrive with their cache and first token, and join in order between two steps."""
    running = [0][:0]  # empty, with a type that Numba can see
    for request in range(len(arrival_s)):
        _await_room(batch, running, arrival_s[request], request)
        _join(batch, running, request)
    while len(running):
        _run(batch, running, math.inf)


@compiled
def _wave_s(prompts: Prompts, start: int, stop: int) -> tuple[float, float]:
    """The time until a wave's prompts are done, and the time for which it keeps the instance busy.

    A prompt stays on one rank, a chunk at a time.
    """
    total = longest = attended = most_attended = 0.0
    for request in range(start, stop):
        new = prompts.length[request] - prompts.cached[request]
        request_attended = new * (prompts.cached[request] + new / 2)
        total += new
        longest = max(longest, new)
        attended += request_attended
        most_attended = max(most_attended, request_attended)
    rank_tokens = max(longest, total / prompts.ranks)
    passes = max(1.0, rank_tokens / prompts.chunk)
    context = max(most_attended, attended / prompts.ranks) / rank_tokens
    each_s = pass_s(prompts.times, rank_tokens / passes, total / passes, context)
    load_s = _max(prompts.load_s[start:stop])
    stage_s = each_s * prompts.times.stage_share
    return max(each_s + (passes - 1) * stage_s, load_s), max(passes * stage_s * prompts.times.stall, load_s)


@compiled
def _wave_stop(batch: Batch, prompts: Prompts, start: int, running: int) -> int:
    """A wave takes the prompts that are waiting and have room, until every rank has one and a pass is full."""
    stop = start
    cache_bytes = 0.0
    tokens = 0.0
    while stop < len(prompts.arrival_s) and prompts.arrival_s[stop] <= batch.state.now_s:
        cache_bytes += batch.requests[stop].cache_bytes
        is_full = stop - start >= prompts.ranks and tokens >= prompts.ranks * prompts.chunk
        if is_full or not _has_room(batch, running + stop - start + 1, cache_bytes):
            break
        tokens += prompts.length[stop] - prompts.cached[stop]
        stop += 1
    return stop


@compiled
def prefill_and_decode(batch: Batch, prompts: Prompts, stall_share: float) -> Floats:
    """Prompts are prefilled in waves, which stall the batch. Returns when each is done.

    A wave starts after the first step at which a prompt has room, since no engine holds prompts back by default.
    A step follows each wave, since running requests share its passes.
    """
    done_s = prompts.arrival_s.copy()
    running = [0][:0]  # empty, with a type that Numba can see
    start = 0
    while start < len(done_s):
        _await_room(batch, running, prompts.arrival_s[start], start)
        stop = _wave_stop(batch, prompts, start, len(running))
        wave_s, busy_s = _wave_s(prompts, start, stop)
        for request in range(start, stop):
            done_s[request] = batch.state.now_s + wave_s
        batch.state.now_s += stall_share * busy_s
        for request in range(start, stop):
            _join(batch, running, request)
        _run(batch, running, batch.state.now_s)
        start = stop
    while len(running):
        _run(batch, running, math.inf)
    return done_s


@compiled
def owners(home: Ints, instances: int) -> Ints:
    """Each request's instance: its home or, where that is -1, the one that has had the fewest, as in round robin."""
    chosen = home.copy()
    load = np.zeros(instances, np.int64)
    turn = 0
    level = 0
    for request in range(len(home)):
        while chosen[request] < 0:
            if load[turn] <= level:
                chosen[request] = turn
            else:
                if turn == instances - 1:
                    level += 1
                turn = (turn + 1) % instances
        load[chosen[request]] += 1
    return chosen
