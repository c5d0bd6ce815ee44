"""SGLang sizes its pools and allocates them on the meta device. What a running request takes of them is restated."""

import gc
import math
from contextlib import AbstractContextManager
from statistics import mean
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.configs.model_execution import ModelRole, resolve_model_execution_configs
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.quantization.fp4_kv_cache_quant_method import NVFP4KVCacheMethod
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.managers.utils import compute_num_reserved_tokens
from sglang.srt.mem_cache import allocation_sizing, kv_cache_configurator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.kv.alloc.demand import window_retirement
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor import model_runner, pool_configurator
from sglang.srt.speculative.spec_utils import draft_pp_context

from engine_check.inside import machine
from engine_check.messages import Answer, Demand, Room

GIB = 2**30

# These read values, which the meta device lacks, and allocate no pool.
NVFP4KVCacheMethod.load_scales_from_model = machine.always(None)
MHATokenToKVPool._init_kv_copy_and_warmup = machine.always(None)
SWATokenToKVPoolAllocator._warmup_swa_page_free_kernel = machine.always(None)


def draft_scope() -> AbstractContextManager[Any]:
    """An EAGLE-3 draft lives within an attention rank, and a model's own draft layer in the last stage."""
    if context.get_spec().speculative_algorithm == "EAGLE3":
        return parallel_state.patch_tensor_parallel_group(context.get_parallel().attn_tp_group, owns_attention=True)
    return draft_pp_context()


def size_caches(arguments: Any, runner: Any, drafter: Any, demand: Demand, answer: Answer) -> None:
    configs = {ModelRole.TARGET: runner.model_config} | ({ModelRole.DRAFT: drafter.model_config} if drafter else {})
    context.install_model_execution_configs(resolve_model_execution_configs(configs))
    free = torch.cuda.mem_get_info()[0]
    kv_cache_configurator.get_available_gpu_memory = machine.always((free - sum(answer.weights.values())) / GIB)
    before = _meta_storages()
    _allocate(arguments, runner, free, target=None)
    if drafter:
        with draft_scope():
            _allocate(arguments, drafter, free, target=runner)
    answer.cache_bytes = sum(storage.nbytes() for key, storage in _meta_storages().items() if key not in before)
    with runner.model_context(), machine.CudaAs("meta"):
        answer.rooms = _token_rooms(runner, demand) | _state_rooms(runner)
    worker = SimpleNamespace(model_runner=runner, model_config=runner.model_config, dllm_algorithm=None)
    vars(worker).update(random_seed=0, device=runner.device)
    _, _, answer.max_requests, _, longest, *_ = TpModelWorker.get_worker_info(worker)
    answer.longest = _unclipped(runner, demand.prompt, longest - compute_num_reserved_tokens())
    answer.context_limit = runner.model_config.context_len - compute_num_reserved_tokens()


def _unclipped(runner: Any, prompt: int, tokens: int) -> int:
    """The most of `tokens` that one request may have. The scheduler cuts its output to what an empty pool holds."""
    retirement = window_retirement(shares_prefixes=not context.get_memory().disable_radix_cache)
    output = runner.token_to_kv_pool_allocator.max_new_tokens_for_memory(
        input_tokens=prompt,
        max_new_tokens=max(0, tokens - prompt),
        token_capacity=runner.logical_max_total_num_tokens,
        sliding_window_size=runner.sliding_window_size,
        chunk_size=context.get_schedule().chunked_prefill_size,
        prefill_retire_lag=retirement.prefill_retire_lag,
        eviction_interval=retirement.eviction_interval,
    )
    return 0 if output is None else min(tokens, prompt + output)


def _meta_storages() -> dict[int, torch.UntypedStorage]:
    tensors = (item for item in gc.get_objects() if type(item) is torch.Tensor and item.is_meta)
    return {tensor.untyped_storage()._cdata: tensor.untyped_storage() for tensor in tensors}


def _allocate(arguments: Any, runner: Any, free_bytes: int, target: Any) -> None:
    """Gives the runner what its constructor would have. A draft's takes the pools of the `target`."""
    config = runner.model_config
    shared = ("req_to_token_pool", "sampling_params_pool", "token_to_kv_pool_allocator", "memory_pool_config")
    vars(runner).update({name: getattr(target, name, None) for name in shared})
    vars(runner).update(
        server_args=arguments,
        device="cuda",
        gpu_id=0,
        pp_group=context.get_parallel().pp_group,
        dtype=config.dtype,
        page_size=context.get_schedule().page_size,
        spec_algorithm=model_runner.SpeculativeAlgorithm.from_string(context.get_spec().speculative_algorithm),
        is_hybrid_swa=config.is_hybrid_swa,
        is_hybrid_swa_compress=config.is_hybrid_swa_compress,
        use_mla_backend=config.attention_arch == model_runner.AttentionArch.MLA,
        sliding_window_size=model_runner.resolve_sliding_window_size(runner.model, config),
        pre_model_load_memory=free_bytes / GIB,
        forward_stream=None,
        draft_model_idx=None,
        draft_attention_backend=None,
        _init_post_memory_pool_components=machine.always(None),
    )
    runner.layer_info = model_runner.resolve_layer_indices(
        model=runner.model, model_config=config, is_draft_worker=runner.is_draft_worker, draft_model_idx=None
    )
    with runner.model_context(), machine.CudaAs("meta"):
        runner.init_spec_aux_hidden_state()
        runner.configure_kv_cache_dtype()
        runner.alloc_memory_pool()


def _token_rooms(runner: Any, demand: Demand) -> dict[str, Room]:
    sizer = pool_configurator.create_memory_pool_configurator(runner.kv_cache_configurator)
    rooms = {}
    if isinstance(sizer, pool_configurator.DSV4PoolConfigurator):
        window_share = sizer.swa_ratio if sizer.swa_cap_tokens is None else 0
        token_bytes = sizer.bytes_per_full_token - window_share * sizer.bytes_per_swa_token
        rooms |= _window_rooms(runner, sizer.bytes_per_swa_token)
    elif runner.is_hybrid_swa:
        token_bytes = sizer._full_cell_bytes()
        rooms |= _window_rooms(runner, sizer._swa_cell_bytes())
    else:
        token_bytes = sizer._cell_size
    size = runner.max_total_num_tokens * token_bytes
    share = _request_tokens(demand) / runner.effective_logical_max_total_num_tokens
    return {"tokens": Room(size, 0, size * share)} | rooms


def _request_tokens(demand: Demand) -> float:
    """The mean request's tokens, in whole pages.

    A decode pool admits no more unless it can keep some tokens free for each running request.
    """
    page = allocation_sizing.get_alloc_page_size()
    disaggregation = context.get_disagg()
    lengths = [length + allocation_sizing.get_decode_ahead() for length in demand.contexts] or [demand.prompt]
    reserved = disaggregation.num_reserved_decode_tokens if disaggregation.disaggregation_mode == "decode" else 0
    return mean(math.ceil(length / page) * page for length in lengths) + reserved


def _window_rooms(runner: Any, token_bytes: float) -> dict[str, Room]:
    """The pool of window tokens, by SGLang's count of the most that requests hold, with the chunks in flight."""
    if not (runner.swa_max_total_num_tokens and token_bytes):
        return {}
    one, two = (
        pool_configurator.compute_swa_request_cap(
            page_size=runner.page_size, window=runner.sliding_window_size, attn_dp_size=1, max_running_requests=requests
        )
        for requests in (1, 2)
    )
    tokens = runner.swa_max_total_num_tokens, one - (two - one), two - one
    return {"windows": Room(*(count * token_bytes for count in tokens))}


def _state_rooms(runner: Any) -> dict[str, Room]:
    """The pool of linear attention's states."""
    configurator = runner.kv_cache_configurator
    if configurator.mambaish_config is None:
        return {}
    states = configurator.mambaish_config.mamba2_cache_params
    stage = runner.layer_info
    layers = sum(stage.start_layer <= layer < stage.end_layer for layer in states.layers)
    slot_bytes = states.mamba_cache_per_req * layers / len(states.layers)
    slots = context.get_schedule().max_mamba_cache_size
    return {"states": Room(slots * slot_bytes, 0, configurator._calculate_mamba_ratio() * slot_bytes)}
