"""What a run needs to know of a pool's instances, all of it from the cost model."""

from functools import cached_property

import numpy as np

from costmodel.arrays import Flags, Floats, Ints, one
from costmodel.cache import request_cache_bytes, request_room_bytes
from costmodel.deployment import Pool
from costmodel.memory import non_request_bytes
from costmodel.operators.kv_transfer import host_load_s, kv_transfer_s
from costmodel.prefix_cache import has_host_cache, prefix_room
from costmodel.serving import estimate, requests_per_gpu_s
from costmodel.specs import Trace, Workload
from optimizer.replay import tables
from optimizer.replay.loops import PassTimes, StepTimes


class Server:
    """One instance of a pool, under the traffic that is replayed."""

    def __init__(self, pool: Pool, workload: Workload) -> None:
        self.system = system = pool.system
        self.role = pool.role
        self._c = c = pool.serving(workload)
        self.ranks = round(one(c.dp))
        self.slots = round(one(c.batch_per_gpu * c.gpus))  # running requests, on all ranks
        self.chunk = round(one(c.chunk))

        full = estimate(system, self._c)
        self.rank_cache_bytes = one(system.gpu.memory_bytes - non_request_bytes(system, c, full.memory))
        self.prefix_tokens = one(prefix_room(system, self._c, full.memory).rank_tokens)  # on each rank
        self._from_host = has_host_cache(system, self._c, full.memory)
        self.tpot_s = one(full.tpot_s)
        self.ttft_s = one(full.ttft_s)
        self.stall_share = one(system.parameters.interruption)  # the share of a prefill pass that stalls decoding
        self.requests_per_s = one(requests_per_gpu_s(system, c, full) * c.gpus)

        # [draft]: the chance that it is accepted, given that all before it were.
        survival = np.diff(system.accept_length(np.arange(one(c.draft_tokens) + 1)), prepend=0.0)
        self.chances: list[float] = (survival[1:] / np.maximum(survival[:-1], 1e-12)).clip(0, 1).tolist()

    @cached_property
    def step_times(self) -> StepTimes:
        return tables.step_times(self.system, self._c)

    @cached_property
    def pass_times(self) -> PassTimes:
        return tables.pass_times(self.system, self._c)

    def cache_bytes(self, context: Floats | Ints) -> Floats:
        """The room that a request takes on each GPU of its rank: [request] -> [request]."""
        return np.asarray(request_room_bytes(self.system, self._c, np.asarray(context, float)))

    def fits(self, requests: Trace) -> Flags:
        """Whether a rank could hold each request alone, and the engine would take it: [request]."""
        longest = requests.input_len + requests.output_len * self.role.decodes
        taken = requests.input_len + requests.output_len <= (self.system.max_context or np.inf)
        return taken & (self.cache_bytes(longest) <= self.rank_cache_bytes)

    def transfer_s(self, requests: Trace) -> Floats:
        cache_bytes = request_cache_bytes(self.system, self._c, requests.input_len.astype(float))
        return np.asarray(kv_transfer_s(self.system, cache_bytes))

    def host_load_s(self, requests: Trace) -> Floats:
        c = self._c.replace(input_len=requests.input_len, new_len=requests.input_len - requests.cached_len)
        return np.zeros(len(requests)) + host_load_s(self.system, c, self._from_host)
