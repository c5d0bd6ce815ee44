"""What a run needs to know of a pool's instances, all of it from the cost model."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from costmodel.arrays import Flags, Floats, Ints, one
from costmodel.memory import request_cache_bytes, request_room_bytes
from costmodel.operators.kv_transfer import host_load_s, kv_transfer_s
from costmodel.prefix_cache import has_host_cache, prefix_room
from costmodel.serving import estimate, prompt_wave
from costmodel.specs import Trace, Workload
from costmodel.system import System
from studies.pools import Pool
from studies.replay import tables
from studies.replay.loops import PassTimes, StepTimes


class Server:
    """One instance of a pool, under the traffic that is replayed."""

    def __init__(self, system: System, pool: Pool, workload: Workload, acceptance: Sequence[float] = ()) -> None:
        self.system, self.role, self.ranks = system, pool.role, pool.dp
        self.slots = round((pool.batch_per_gpu or 0) * pool.gpus)  # running requests, on all ranks
        self.chunk, self.gpus = pool.chunk, pool.gpus
        self._c = pool.candidate(workload)

        self._full = full = estimate(system, self._c)
        self.rank_cache_bytes = one(system.gpu.memory_bytes - full.memory.total + full.memory.kv_cache)
        self.prefix_tokens = one(prefix_room(system, self._c, full.memory).rank_tokens)  # of each rank
        self._from_host = has_host_cache(system, self._c, full.memory)
        self.tpot_s, self.ttft_s = one(full.tpot_s), one(full.ttft_s)
        self.stall_share = one(system.parameters.interruption)  # of a prefill pass, for the running requests
        tokens = workload.output_len if self.role.decodes else workload.new_len
        self.requests_per_s = one(full.tok_s_per_gpu) * pool.gpus / tokens

        # [draft]: the chance that it is accepted, given that all before it were.
        survival = np.diff(system.accept_length(np.arange(pool.draft_tokens + 1.0), acceptance), prepend=0.0)
        self.chances: list[float] = (survival[1:] / np.maximum(survival[:-1], 1e-12)).clip(0, 1).tolist()

    @cached_property
    def step_times(self) -> StepTimes:
        return tables.step_times(self.system, self._c)

    @cached_property
    def pass_times(self) -> PassTimes:
        return tables.pass_times(self.system, self._c)

    @cached_property
    def wave(self) -> float:
        """Prompts that an aggregated instance prefills together at full load, on average."""
        return one(prompt_wave(self.system, self._full.step.work.c).prompts)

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
