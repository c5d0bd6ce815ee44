"""The running batch of a decode or aggregated instance, with its clock."""

import heapq
import math
from collections.abc import Sequence

import numpy as np

from costmodel.arrays import Ints
from costmodel.memory import CACHE_SLACK
from costmodel.specs import Trace
from studies.replay.server import Server


def steps_needed(tokens: Ints, chances: Sequence[float], rng: np.random.Generator) -> Ints:
    """Steps until each request has its tokens, where a step yields one and the drafts before the first rejection.

    No request can finish in fewer steps than if all drafts were accepted, so that many are drawn at once.
    """
    steps, left = np.zeros_like(tokens), tokens.copy()
    while len(active := np.flatnonzero(left > 0)):
        accepted = -(-left[active] // (1 + len(chances)))
        steps[active] += accepted
        left[active] -= accepted
        for chance in chances:
            accepted = rng.binomial(accepted, chance)
            left[active] -= accepted
    return steps


class Batch:
    """Requests are known by their index. Each joins with its first token, and holds the cache of its mean context.

    It goes to the attention rank with the fewest requests, and a step waits for the rank with the most context.
    """

    def __init__(self, server: Server, requests: Trace, rng: np.random.Generator) -> None:
        tokens = requests.output_len - 1
        steps = steps_needed(tokens, server.chances, rng)
        self._server = server
        self._steps, self._pace = steps.tolist(), (tokens / np.maximum(steps, 1)).tolist()
        self._prompt, self._tokens = requests.input_len.tolist(), tokens.tolist()
        self._bytes = (CACHE_SLACK * server.cache_bytes(requests.input_len + requests.output_len / 2)).tolist()
        self._mean_context = (requests.input_len + requests.output_len // 2).tolist()
        self._rank_of = [0] * len(requests)
        self._rank_requests, self._rank_contexts = [0] * server.ranks, [0] * server.ranks
        self._all_contexts = 0  # the sum of those

        self._running: list[tuple[int, int]] = []  # a heap of each request's last step, and the request
        self._free_bytes = float(server.ranks * server.rank_cache_bytes)
        self._step = 0
        self._contexts = self._tokens_per_step = 0.0  # both summed over the batch

        self.now_s = 0.0
        self.joined_s, self.left_s = [0.0] * len(requests), [0.0] * len(requests)
        self.clock_s, self.decoded = [0.0], [0.0]  # [event]: its time, and the tokens that all steps had yielded

    def __len__(self) -> int:
        return len(self._running)

    def has_room(self, start: int, stop: int) -> bool:
        """For these requests together. An empty batch takes any one, since the router saw that it fits."""
        size = len(self._running) + stop - start
        return size == 1 or (size <= self._server.slots and sum(self._bytes[start:stop]) <= self._free_bytes)

    def join(self, request: int) -> None:
        self.joined_s[request] = self.left_s[request] = self.now_s
        if self._steps[request]:
            heapq.heappush(self._running, (self._step + self._steps[request], request))
            self._free_bytes -= self._bytes[request]
            self._contexts += self._prompt[request]
            self._tokens_per_step += self._pace[request]
            self._rank_of[request] = self._rank_requests.index(min(self._rank_requests))
            self._count_on_rank(request, 1)

    def pause(self, seconds: float) -> None:
        self._tick(self.now_s + seconds, 0.0)

    def run(self, until_s: float = math.inf) -> None:
        """Step until a request leaves or `until_s` has passed. The steps between two events are timed as one."""
        if not self._running:
            self._tick(until_s, 0.0)
            return
        steps = self._running[0][0] - self._step
        step_s = self._mean_step_s(steps)
        if self.now_s + (steps - 1) * step_s > until_s:
            steps = max(1, math.ceil((until_s - self.now_s) / step_s))
            step_s = self._mean_step_s(steps)
        self._step += steps
        self._contexts += steps * self._tokens_per_step
        self._tick(self.now_s + steps * step_s, steps * self._tokens_per_step)
        while self._running and self._running[0][0] == self._step:
            request = heapq.heappop(self._running)[1]
            self.left_s[request] = self.now_s
            self._free_bytes += self._bytes[request]
            self._contexts -= self._prompt[request] + self._tokens[request]
            self._tokens_per_step -= self._pace[request]
            self._count_on_rank(request, -1)

    def drain(self) -> None:
        while self._running:
            self.run()

    def _count_on_rank(self, request: int, sign: int) -> None:
        rank, context = self._rank_of[request], sign * self._mean_context[request]
        self._rank_requests[rank] += sign
        self._rank_contexts[rank] += context
        self._all_contexts += context

    def _mean_step_s(self, steps: int) -> float:
        size = len(self._running)
        longest = max(self._rank_contexts) * min(size, self._server.ranks) / self._all_contexts
        return self._server.step_s(size, (self._contexts + self._tokens_per_step * steps / 2) / size, longest)

    def _tick(self, now_s: float, tokens: float) -> None:
        self.now_s = now_s
        self.clock_s.append(now_s)
        self.decoded.append(self.decoded[-1] + tokens)
