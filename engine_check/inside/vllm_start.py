"""vLLM's start, in the order of `vllm serve` and its GPU worker."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from engine_check.inside import vllm_arguments

# isort: split
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import all2all
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import compute_nixl_compatibility_hash
from vllm.distributed.utils import get_pp_indices
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.interfaces import get_mixture_of_experts_model, supports_eagle3
from vllm.platforms import current_platform
from vllm.utils import torch_utils
from vllm.v1.worker.gpu.pcp_manager import PCPManager
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import verify_supports_aux_hidden_states_over_pp
from vllm.v1.worker.ubatch_utils import create_sm_control_context
from vllm.v1.worker.workspace import init_workspace_manager

from engine_check.inside import forward, machine, vllm_batch
from engine_check.inside.stages import require, stage
from engine_check.inside.weights import (
    check_fit,
    draft_model_weights,
    draft_weights,
    input_embedding_bytes,
    stage_layers,
    weights,
)
from engine_check.messages import Answer, Question

MANAGERS = {
    "allgather_reducescatter": "AgRsAll2AllManager",
    "deepep_high_throughput": "DeepEPHTAll2AllManager",
    "deepep_low_latency": "DeepEPLLAll2AllManager",
    "flashinfer_nvlink_one_sided": "FlashInferNVLinkOneSidedManager",
    "flashinfer_nvlink_two_sided": "FlashInferNVLinkTwoSidedManager",
}
TOKENS = 4


def start(question: Question, answer: Answer) -> None:
    config = vllm_arguments.start(question, answer)
    if not question.build:
        return
    config.compilation_config.mode = CompilationMode.NONE
    with set_current_vllm_config(config):
        with stage(answer, "groups"):
            _join(config.parallel_config, question.device.per_node)
            layers = config.model_config.get_total_num_hidden_layers()
            answer.layers = stage_layers(get_pp_indices, layers, config.parallel_config.pipeline_parallel_size)
            PCPManager.validate_config(config, config.model_config.is_multimodal_model)
        with stage(answer, "model"), _built(config, config.model_config) as model:
            answer.weights |= weights(model)
            with stage(answer, "loading", needed=False):
                check_fit(answer.weights)
            with stage(answer, "cache", needed=False):
                _check_cache(config, model, answer)
            with stage(answer, "balancer", needed=False):
                _check_balancer(config, model)
            with stage(answer, "forward", needed=False):
                _check_forward(config, model, answer, "experts")
        target_layers = set(config.compilation_config.static_forward_context)
        if config.speculative_config:
            _check_draft(config, model, answer)
        if question.demand:
            with stage(answer, "batch"):
                vllm_batch.size_caches(config, target_layers, question.demand, answer)


def _check_draft(config: Any, model: Any, answer: Answer) -> None:
    speculation = config.speculative_config
    pipelined = config.parallel_config.pipeline_parallel_size > 1
    draft_config = speculation.apply_draft_overrides(config)
    with stage(answer, "draft"), _built(draft_config, speculation.draft_model_config) as draft:
        if pipelined:  # the main model's is on the first stage
            answer.weights["draft embedding"] = input_embedding_bytes(draft)
        if speculation.method == "eagle3":
            require(supports_eagle3(model), "the model gives EAGLE-3 no hidden states")
            if pipelined:
                verify_supports_aux_hidden_states_over_pp(model, speculation.method)
            answer.weights |= draft_model_weights(draft)
            return
        answer.weights |= draft_weights(draft)
        with stage(answer, "draft forward", needed=False):
            _check_forward(draft_config, draft, answer, "draft experts")


def _join(parallel: Any, per_node: int) -> None:
    """Joins the process groups as the first GPU of the last pipeline stage."""
    gpus = parallel.world_size_across_dp
    stages = parallel.pipeline_parallel_size
    machine.join_world(gpus, parallel.world_size - parallel.world_size // stages)
    parallel_state.init_model_parallel_group = machine.Group
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [rank < per_node for rank in range(group.size())]
    parallel_state._WORLD = machine.Group([list(range(gpus))])
    parallel_state._NODE_COUNT = math.ceil(gpus / per_node)
    parallel_state.initialize_model_parallel(
        parallel.tensor_parallel_size,
        stages,
        parallel.prefill_context_parallel_size,
        parallel.decode_context_parallel_size,
        backend="fake",
    )
    experts = parallel_state.get_ep_group()
    manager = None
    if parallel.use_all2all:
        require(parallel.all2all_backend in MANAGERS, f"the check has no stand-in for {parallel.all2all_backend}")
        manager = getattr(all2all, MANAGERS[parallel.all2all_backend])(experts.cpu_group)
    experts.device_communicator = SimpleNamespace(all2all_manager=manager)
    torch_utils._current_stream_tls.value = torch.cuda.current_stream()
    init_workspace_manager(torch.device("meta"), 2 if parallel.enable_dbo else 1)


@contextmanager
def _built(config: Any, model_config: Any) -> Iterator[Any]:
    with torch.device("meta"), machine.CudaAs("meta"), torch.no_grad():
        with torch_utils.set_default_torch_dtype(model_config.dtype):
            model = initialize_model(vllm_config=config, model_config=model_config)
        yield model


def _check_cache(config: Any, model: Any, answer: Answer) -> None:
    """NIXL's worker needs the allocated cache, so its assertion on the states' layout is restated."""
    current_platform.update_block_size_for_backend(config)
    backends = "+".join(backend.get_name() for backend in get_current_attn_backends(config))
    cache = config.cache_config
    answer.chosen |= {"attention_backend": backends, "block_size": cache.block_size, "cache_dtype": cache.cache_dtype}
    if config.kv_transfer_config and config.kv_transfer_config.has_connector("NixlConnector"):
        answer.pairing = {"the attention backend": backends, "the cache type": cache.cache_dtype}
        answer.pairing["the rest of NIXL's hash"] = compute_nixl_compatibility_hash(config, "")[:8]
        has_states = any(isinstance(module, MambaBase) for module in model.modules())
        require(not has_states or is_conv_state_dim_first(), "NIXL needs VLLM_SSM_CONV_STATE_LAYOUT=DS")


def _check_balancer(config: Any, model: Any) -> None:
    if config.parallel_config.enable_eplb:
        require(get_mixture_of_experts_model(model) is not None, "vLLM ignores --enable-eplb for this model")


def _check_forward(config: Any, model: Any, answer: Answer, kind: str) -> None:
    """Follows the last MoE layer's forward pass, with the SMs of an overlapped step where there are such steps."""
    layers = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    layer = layers[-1]
    method = layers[-1].quant_method
    parallel = config.parallel_config
    count = min(TOKENS, config.scheduler_config.max_num_batched_tokens)
    step = forward.Pass(answer)
    tokens = torch.full((parallel.data_parallel_size,), count, device="cpu")
    step.prepare(layers, kind)
    with create_sm_control_context(parallel) if parallel.enable_dbo else nullcontext():
        _check_normal_mode(layer)
        with set_forward_context(None, config, count, tokens), _sizes_of_ranks(layer):
            kernel = step.follow(lambda: _run_experts(layer, count))
    experts = getattr(method, "experts_cls", None) or type(method)
    answer.chosen[kind] = f"{experts.__name__}, {kernel}"


def _sizes_of_ranks(layer: Any) -> Any:
    ranks = get_forward_context().dp_metadata
    return ranks.sp_local_sizes(layer.moe_config.sp_size) if ranks else nullcontext()


def _check_normal_mode(layer: Any) -> None:
    """Checks DeepEP's normal mode by itself, since the forward pass may end at a stand-in before it dispatches."""
    manager = parallel_state.get_ep_group().device_communicator.all2all_manager
    if isinstance(manager, all2all.DeepEPHTAll2AllManager):
        buffer = manager.get_handle({})
        buffer.check_normal(buffer.num_sms, layer.global_num_experts)


def _run_experts(layer: Any, tokens: int) -> None:
    moe = layer.moe_config
    hidden = torch.empty(tokens, moe.hidden_dim, dtype=moe.in_dtype)
    shape = (tokens, moe.experts_per_token)
    if layer.quant_method.is_monolithic:
        layer.forward_monolithic(hidden, torch.empty(tokens, moe.num_experts, dtype=moe.router_logits_dtype))
    else:
        ids = torch.empty(shape, dtype=layer.quant_method.topk_indices_dtype or torch.int32)
        layer.forward_modular(hidden, torch.empty(shape), ids)
