"""One pool in the engines' terms: limits per attention rank, shares of memory, and where each instance runs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from costmodel.arrays import one
from costmodel.cache import request_limit
from costmodel.context import SPARE_FOR_CACHE
from costmodel.groups import gpu_groups
from costmodel.memory import memory
from costmodel.prefix_cache import prefix_room
from costmodel.roles import Role
from costmodel.specs import GIB, LibraryName, Support, Workload
from costmodel.support import supports
from costmodel.system import System
from moeplan.documents.placement import Placement
from moeplan.launch.process import Port
from studies.pools import PlannedPool
from studies.prefix_cache import PrefixCache

SERVER_PORT = Port("http", 30000)
ROUTER_PORT = Port("http", 8000, stride=0)
BENCHMARK_ROUTER_PORT = Port("http", 8001, stride=0)
RENDEZVOUS_PORT = Port("rendezvous", 20000, stride=100)  # the engines take several ports from here on
REBALANCE_S = 90  # in a trial, so that the first rebalance comes within the benchmark's warm-up
MIN_REBALANCE_STEPS = 20

# What one front-end process keeps up with. Assumed; SGLang issue 23393 has one fall behind at 1,024 streams.
WORKER_STREAMS = 512
WORKER_UPDATES_S = 2500
WORKER_PROMPT_TOK_S = 250_000
MAX_WORKERS = 32


class Instance(NamedTuple):
    nodes: list[int]  # by rank; the first serves requests
    first_gpu: int

    @property
    def port(self) -> int:
        return SERVER_PORT.number(self.first_gpu)


class MemoryShares(NamedTuple):
    """Shares of one GPU's memory, of which the first four sum to 1 with the margin."""

    weights: float
    cache: float
    working: float  # activations, buffers and the engine's reserve
    spare: float
    spare_for_prefixes: (
        float  # the share of the spare that caches prefixes; the rest is for an estimate that is too low
    )

    @property
    def cache_allocated(self) -> float:
        return self.cache + max(self.spare, 0) * self.spare_for_prefixes


@dataclass(frozen=True)
class Service:
    name: str  # the name of its script, without `.sh`
    pool: PlannedPool
    system: System
    workload: Workload
    instances: list[Instance]
    drafts: int  # draft tokens; prefill takes the decode pools' number, since it fills the draft layer's cache
    placement: Placement | None  # set if the engine is to load a fixed placement
    prefix_cache: PrefixCache | None  # the plan's
    must_survive: bool  # fewer instances may then have to hold all the prefixes
    faults: list[str]  # where a stored pool does not run as it was planned

    @property
    def role(self) -> Role:
        return self.pool.role

    @property
    def nodes(self) -> int:
        return len(self.instances[0].nodes)

    @property
    def node_gpus(self) -> int:
        return self.pool.gpus // self.nodes

    @property
    def on_amd(self) -> bool:
        return "amd" in self.system.tags

    @property
    def spans_rack(self) -> bool:
        """Whether an instance has several nodes that share an NVLink domain."""
        return self.nodes > 1 and "rack" in self.system.tags

    @property
    def balanced_online(self) -> bool:
        return self.placement is None and self.pool.ep > 1 and not self.support.no_balancer

    @cached_property
    def support(self) -> Support:
        return supports(self.system, self.pool.candidate(self.workload)).one()

    @property
    def library(self) -> LibraryName:
        """The all-to-all, as the engine knows it."""
        return self.support.library.interface or self.support.library_name

    @property
    def copies_shared_expert(self) -> bool:
        """Whether the engine must be told to copy it to each GPU. With an all-to-all, it does so by itself."""
        groups = gpu_groups(self.system, self.pool.candidate(self.workload))
        return self.pool.stage_gpus > 1 and not self.pool.all_to_all and one(groups.ffn_tp) == 1

    @property
    def prefill_cp(self) -> int:
        return self.pool.cp if self.role.sends_cache else 1

    @property
    def decode_cp(self) -> int:
        return self.pool.cp // self.prefill_cp

    @property
    def draft_model(self) -> str | None:
        """The checkpoint of an EAGLE-3 head, if the instance loads one."""
        return self.system.model.draft_model if self.drafts else None

    @property
    def mtp_layers(self) -> int:
        """The model's own draft layers that the instance loads. They have experts, which a draft model has not."""
        return self.system.model.mtp_layers if self.drafts and not self.draft_model else 0

    @property
    def expert_gib(self) -> int:
        """The size of all the experts that an instance serves, counting each once."""
        model = self.system.model
        experts = (model.moe_layers + self.mtp_layers) * model.experts
        return math.ceil(experts * model.expert_params * self.system.formats.experts.bytes / GIB)

    def steps_between_rebalances(self, usual: int) -> int | None:
        """The steps in REBALANCE_S, or None where the engine's usual number comes round soon enough."""
        pool = self.pool
        tokens = (pool.batch_per_gpu or 0) * (pool.accept_length or 1) if self.role.decodes else pool.tokens_per_gpu
        steps = max(MIN_REBALANCE_STEPS, math.ceil(REBALANCE_S * pool.tok_s_per_gpu * pool.pp / (tokens or 1)))
        return steps if steps < usual else None

    @property
    def streams(self) -> int:
        return self.requests * self.pool.dp if self.role.decodes else 0

    @property
    def front_end_workers(self) -> int:
        """Processes that tokenize prompts, and that turn tokens into streamed text."""
        tokens = self.workload.output_len if self.role.decodes else self.workload.new_len
        prompt_tok_s = self.pool.tok_s_per_gpu * self.pool.gpus / tokens * self.workload.input_len
        return min(MAX_WORKERS, math.ceil(max(self.streams / WORKER_STREAMS, prompt_tok_s / WORKER_PROMPT_TOK_S)))

    @property
    def stream_interval(self) -> int:
        """Tokens in one update to a client: as few as the workers keep up with, and at most a second's worth."""
        if not (self.pool.tpot_ms and self.streams > WORKER_STREAMS):
            return 1
        user_tok_s = 1e3 / self.pool.tpot_ms
        needed = self.streams * user_tok_s / (self.front_end_workers * WORKER_UPDATES_S)
        return max(1, min(math.ceil(needed), int(user_tok_s)))

    @property
    def chunk(self) -> int:
        """The most prompt tokens per attention rank and step. In a pipeline, those of a prompt's first chunk."""
        mean = self._per_rank(self.pool.tokens_per_gpu)
        return round(mean * self.system.engine.first_chunk) if self.pool.pp > 1 else mean

    @property
    def requests(self) -> int:
        """The requests that run in an attention rank, where each stage of a pipeline has a batch."""
        return self.batch * self.pool.pp

    @property
    def batch(self) -> int:
        """Requests per attention rank and step."""
        if self.role.decodes:
            return self._per_rank(self.pool.batch_per_gpu)
        return round(one(request_limit(self.system, self.pool.candidate(self.workload))) / self.pool.pp)

    @property
    def decode_tokens(self) -> int:
        """The decode tokens per attention rank and step, drafts included."""
        return self.batch * (1 + self.drafts) if self.role.decodes else 0

    @property
    def step_tokens(self) -> int:
        return self.chunk + self.decode_tokens

    def _per_rank(self, per_gpu: float | None) -> int:
        return math.ceil(round((per_gpu or 0) * self.pool.attention_tp * self.prefill_cp, 6))

    @property
    def prompts_repeat(self) -> bool:
        return self.prefix_cache is not None or self.workload.cache_hit > 0

    @property
    def prefix_tokens(self) -> int:
        """The tokens of prefixes that an attention rank keeps, on its GPUs and in host memory."""
        candidate = self.pool.candidate(self.workload)
        return round(one(prefix_room(self.system, candidate, memory(self.system, candidate)).rank_tokens))

    @property
    def node_host_cache_gib(self) -> int:
        """The host cache that an instance takes on each of its nodes."""
        return math.ceil(self.pool.host_gib_per_gpu * self.node_gpus)

    @cached_property
    def shares(self) -> MemoryShares:
        candidate = self.pool.candidate(self.workload)
        used = memory(self.system, candidate)
        parts = used.expert_weights + used.other_weights, used.kv_cache, used.activations + used.buffers + used.reserve
        weights, cache, working = (one(part) / self.system.gpu.memory_bytes for part in parts)
        spare = 1 - self.system.memory_margin - weights - cache - working
        return MemoryShares(weights, cache, working, spare, self._spare_for_prefixes)

    @property
    def _spare_for_prefixes(self) -> float:
        """The share of spare memory that caches prefixes. It is more than usual where the plan's hit rate needs it."""
        cache = self.prefix_cache
        on_host = self.pool.host_gib_per_gpu and self.system.engine.writes_through_to_host
        if cache is None or on_host or not self.role.prefills:
            return SPARE_FOR_CACHE
        needed = 1.0 if self.must_survive else cache.needed_gib / cache.capacity_gib
        return min(1.0, max(SPARE_FOR_CACHE, needed))


def round_up(value: float, unit: int) -> int:
    return math.ceil(value / unit) * unit


def fraction(share: float) -> float:
    """A share as an engine's flag takes it: rounded up, so that the planned cache fits."""
    return math.ceil(share * 1000) / 1000
