"""vLLM's engine core plans its cache, and its cache manager takes one request from its prompt to its end."""

from collections import Counter, deque
from dataclasses import replace
from statistics import mean
from types import SimpleNamespace
from typing import Any

import torch
from vllm.multimodal.gpu_ipc_memory import reserve_mm_ipc_gpu_memory
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request
from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.utils import request_memory
from vllm.v1.worker.worker_base import WorkerBase

from engine_check.inside.machine import always
from engine_check.inside.stages import require
from engine_check.messages import Answer, Demand, Room

SETTLING_STEPS = 3  # of decoding, after which a request has let go of the blocks that a longer step took


def size_caches(config: Any, target_layers: set[str], demand: Demand, answer: Answer) -> None:
    """The core raises if one request of --max-model-len does not fit."""
    for name, layer in config.compilation_config.static_forward_context.items():
        if name not in target_layers:
            layer.is_draft_layer = True
    executor = Executor(config, _available_bytes(config, demand, sum(answer.weights.values())))
    core = SimpleNamespace(model_executor=executor, collective_rpc=always(None))
    cache = EngineCore._initialize_kv_caches(core, config)
    block_bytes = cache.pipeline_stages[-1].bytes_per_block
    in_flight, per_request = _blocks(config, cache, demand)
    blocks = cache.num_blocks, 1 + in_flight, per_request  # one block is never given out
    answer.rooms = {"blocks": Room(*(count * block_bytes for count in blocks))}
    answer.cache_bytes = cache.num_blocks * block_bytes
    answer.max_requests = config.scheduler_config.max_num_active_seqs or config.scheduler_config.max_num_seqs
    answer.longest = answer.context_limit = config.model_config.max_model_len
    answer.chosen |= {"block_bytes": block_bytes, "groups": _described(cache.kv_cache_groups)}


def _described(groups: list[Any]) -> str:
    alike = Counter((group.manager_cls.__name__, len(group.layer_names), group.block_size) for group in groups)
    return ", ".join(
        f"{count} {manager} ({layers} layers, blocks of {tokens})" for (manager, layers, tokens), count in alike.items()
    )


def _available_bytes(config: Any, demand: Demand, weight_bytes: int) -> int:
    """Restates the worker's sum, with the plan's figures for its profile. It leaves out the CUDA context."""
    cache = config.cache_config
    free, total = torch.cuda.mem_get_info()
    requested = request_memory(SimpleNamespace(free_memory=free, total_memory=total, device_="cuda:0"), cache)
    resident = weight_bytes + demand.resident_bytes - (total - free)
    if cache.kv_cache_memory_bytes:
        available = cache.kv_cache_memory_bytes
    elif cache.enable_extensible_kv_cache:
        available = measure_kv_cache_bytes(
            init_free_memory=free,
            free_memory=free - resident,
            committed_bytes=0,
            requested_memory=requested,
            transient_peak_bytes=demand.activation_bytes,
        )
    else:
        available = requested - resident - demand.activation_bytes
    processes = config.parallel_config._api_process_count
    return reserve_mm_ipc_gpu_memory(available, config.model_config.multimodal_config, processes)


class Executor:
    """In place of the workers. The one that was built answers for each pipeline stage."""

    set_mamba_block_size = WorkerBase.set_mamba_block_size
    set_kv_cache_layout = WorkerBase.set_kv_cache_layout
    extensible_kv_cache_unsupported_reason = initialize_from_config = extend_kv_cache = always(None)
    compile_or_warm_up_model = always(())

    def __init__(self, config: Any, available_bytes: int) -> None:
        self.vllm_config = config
        self.available_bytes = available_bytes
        self.stages = config.parallel_config.pipeline_parallel_size

    def get_kv_cache_layer_configs(self) -> list[dict[str, Any]]:
        return [get_kv_cache_layer_configs(self.vllm_config)] * self.stages

    def get_supported_kv_cache_layouts(self) -> list[list[str]]:
        return [WorkerBase.get_supported_kv_cache_layouts(self)] * self.stages

    def determine_available_memory(self) -> list[int]:
        return [self.available_bytes] * self.stages


class OneRequest:
    """One request in a cache manager of its own, which is asked for blocks as the scheduler asks."""

    def __init__(self, config: Any, cache: Any, prompt: int) -> None:
        self.config = config
        block_size, hash_block_size = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
        self.manager = KVCacheManager(
            kv_cache_config=cache,
            max_model_len=config.model_config.max_model_len,
            max_in_flight_tokens=config.max_in_flight_tokens,
            enable_caching=config.cache_config.enable_prefix_caching,
            num_hash_lookahead_tokens=config.num_hash_lookahead_tokens,
            dcp_world_size=config.parallel_config.decode_context_parallel_size,
            scheduler_block_size=block_size,
            hash_block_size=hash_block_size,
        )
        kv_cache_utils.init_none_hash(sha256)
        hasher = kv_cache_utils.get_request_block_hasher(hash_block_size, sha256, config.num_hash_lookahead_tokens)
        self.request = Request("request", [0] * prompt, SamplingParams(), None, block_hasher=hasher)
        self.in_flight = deque[int](maxlen=config.max_concurrent_batches - 1)

    @property
    def held(self) -> int:
        pool = self.manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def step(self, tokens: int, drafts: int = 0, loaded: int = 0) -> int:
        """The blocks held in a step that adds `tokens` to those `loaded` from elsewhere, and rejects its drafts."""
        request = self.request
        request.num_in_flight_tokens = sum(self.in_flight)
        blocks = self.manager.allocate_slots(
            request,
            tokens + drafts,
            num_lookahead_tokens=self.config.num_lookahead_tokens,
            num_external_computed_tokens=loaded,
        )
        require(blocks is not None, f"the cache does not hold one request of {request.num_tokens} tokens")
        request.num_computed_tokens += loaded + tokens
        self.in_flight.append(tokens)
        return self.held

    def prefill(self, cached: int, chunk: int) -> int:
        """Computes the prompt, and returns the most blocks held on the way."""
        most = self.step(min(chunk, self.request.num_tokens - cached), loaded=cached)
        while left := self.request.num_tokens - self.request.num_computed_tokens:
            most = max(most, self.step(min(chunk, left)))
        return most

    def settle(self) -> int:
        """The blocks held once no step is in flight, as while a prompt is being sent."""
        self.in_flight.clear()
        request = self.request
        self.manager.remove_skipped_blocks(request.request_id, request.num_computed_tokens, request.num_prompt_tokens)
        return self.held

    def decode_at(self, context: int) -> int:
        """The blocks held while decoding at this context. It skips to just before that."""
        skipped = context - SETTLING_STEPS - self.request.num_computed_tokens
        if skipped > 0:
            self.request.append_output_token_ids([0] * skipped)
            self.step(skipped)
            self.settle()
        while self.request.num_computed_tokens < context:
            self.request.append_output_token_ids(0)
            self.step(1, drafts=self.config.num_scheduled_spec_tokens)
        return self.held


def _blocks(config: Any, cache: Any, demand: Demand) -> tuple[float, float]:
    """The blocks that the prompts in flight hold for the time being, and those of the mean request."""
    tokens = max([demand.prompt, *demand.contexts])
    enough = sum(2 * tokens // group.block_size + 64 for group in cache.kv_cache_groups)  # a full pool is slow to build
    request = OneRequest(config, replace(cache, num_blocks=enough), demand.prompt)
    chunk = min(demand.chunk, config.scheduler_config.max_num_batched_tokens)
    most = request.prefill(demand.cached, chunk or 1)
    settled = request.settle()
    tokens_in_flight = config.max_concurrent_batches * chunk
    prompts = max(1, tokens_in_flight / (demand.prompt - demand.cached)) if chunk else 0
    running = [request.decode_at(context) for context in demand.contexts]
    return prompts * (most - settled), mean(running or [settled])
