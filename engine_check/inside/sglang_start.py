"""SGLang's start, in the order of its scheduler and model runner."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from engine_check.inside import sglang_arguments

# isort: split
from sglang.srt import runtime_context as context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap, parallel_state
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers import dp_attention
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.model_executor import model_runner
from sglang.srt.model_loader import loader
from sglang.srt.models.registry import ModelRegistry  # noqa: F401

from engine_check.inside import forward, machine, sglang_batch, sglang_slots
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


def start(question: Question, answer: Answer) -> None:
    arguments, settings = sglang_arguments.start(question, answer)
    if not question.build:
        return
    with stage(answer, "groups"), machine.CudaAs("cpu"):
        _join(arguments, answer.gpus, answer.gpus - settings["tp_size"] + question.gpu_rank)
        runner = _runner(arguments, draft=False)
        answer.layers = stage_layers(get_pp_indices, runner.model_config.num_hidden_layers, settings["pp_size"])
        bootstrap.init_layer_runtime(model_config=runner.model_config)
    with stage(answer, "placement and recorder", needed=False), machine.CudaAs("cpu"):
        runner.maybe_init_expert_location_metadata()
        runner.maybe_init_eplb_manager()
    with stage(answer, "model"), _built(runner) as model:
        runner.check_quantized_moe_compatibility()
        answer.weights |= weights(model)
        with stage(answer, "loading", needed=False):
            check_fit(answer.weights)
        with stage(answer, "slots", needed=False):
            _check_slots(model, question, answer)
        with stage(answer, "balancer", needed=False):
            _check_balancer(runner)
        with stage(answer, "forward", needed=False):
            _check_forward(model, settings, answer, "experts")
    drafter = None
    if settings["speculative_algorithm"]:
        with stage(answer, "draft"):
            drafter = _check_draft(arguments, settings, model, answer)
    if question.demand:
        with stage(answer, "batch"):
            sglang_batch.size_caches(arguments, runner, drafter, question.demand, answer)


def _check_draft(arguments: Any, settings: dict[str, Any], model: Any, answer: Answer) -> Any:
    """Builds and checks the draft model, and returns its runner."""
    with sglang_batch.draft_scope():
        runner = _runner(arguments, draft=True)
        with _built(runner) as draft:
            if settings["pp_size"] > 1:  # the main model's is on the first stage
                answer.weights["draft embedding"] = input_embedding_bytes(draft)
            if settings["speculative_algorithm"] == "EAGLE3":
                model.set_eagle3_layers_to_capture()
                answer.weights |= draft_model_weights(draft)
            else:
                answer.weights |= draft_weights(draft)
                with stage(answer, "draft forward", needed=False):
                    _check_forward(draft, settings, answer, "draft experts")
    return runner


def _join(arguments: Any, gpus: int, rank: int) -> None:
    context.publish(arguments, role="scheduler", ranks=context.SpawnRanks(world_rank=rank, dp_rank=0, gpu_id=0))
    machine.join_world(gpus, rank)
    parallel_state.init_model_parallel_group = machine.Group
    parallel_state.init_world_group = lambda ranks, *_, **__: machine.Group([ranks])
    parallel_state.init_distributed_environment(world_size=gpus, rank=rank, local_rank=0, backend="fake")
    parallel_state.initialize_model_parallel(backend="fake")
    dp_attention.initialize_dp_attention(arguments)
    initialize_moe_config()
    initialize_fp8_gemm_config()
    initialize_fp4_gemm_config()


def _runner(arguments: Any, draft: bool) -> Any:
    """A ModelRunner whose constructor has not run, since that would load real weights."""
    runner = object.__new__(model_runner.ModelRunner)
    path = context.get_spec().speculative_draft_model_path if draft else None
    runner.model_config = ModelConfig.from_server_args(arguments, model_path=path, is_draft_model=draft)
    runner.is_draft_worker = draft
    runner.eplb_manager = None
    return runner


@contextmanager
def _built(runner: Any) -> Iterator[Any]:
    config = runner.model_config
    load = LoadConfig()
    backends = model_runner.build_moe_backends(runner.model_role)
    with context.get_model().override(moe_backends=backends):
        shared = loader.resolve_model_shared_experts(config, load)
    runner._unresolved_role_config = model_runner.ModelExecutionConfig(
        moe_backends=backends, shared_experts=shared, quantization=config.quantization
    )
    with runner.model_context(), torch.device("meta"), machine.CudaAs("meta"), torch.no_grad():
        with loader.set_default_torch_dtype(config.dtype):
            runner.model = loader._initialize_model(config, load, loader._get_quantization_config(config, load))
        yield runner.model


def _modules(model: Any, kind: type) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, kind)]


def _check_slots(model: Any, question: Question, answer: Answer) -> None:
    """Checks the expert slots of the first and the last MoE layer."""
    placement = get_global_expert_location_metadata()
    layers = _modules(model, FusedMoE)
    if placement is None:
        answer.unreached.append("the slots, since the engine keeps no placement for this model")
        return
    ends = [layers[0], layers[-1]]
    held = sglang_slots.load_marked(model, ends, question.down_proj, placement.num_logical_experts)
    answer.slots = {str(number): experts for number, experts in held.items()}
    for layer in ends:
        sglang_slots.check_routing(layer, held[layer.layer_id], placement)


def _check_balancer(runner: Any) -> None:
    """What the first rebalance asks of the model."""
    if runner.eplb_manager:
        require(any(runner.eplb_manager._compute_update_layer_ids_chunks()), "the model offers no layer to rebalance")


def _check_forward(model: Any, settings: dict[str, Any], answer: Answer, kind: str) -> None:
    """Follows the last MoE layer's forward pass, with a full batch of each kind that the pool runs."""
    layers = _modules(model, FusedMoE)
    router = _modules(model, topk.TopK)[-1]
    width = model.config.get_text_config().hidden_size
    ranks = context.get_parallel().attn_dp_size
    step = forward.Pass(answer)
    kernels = []
    step.prepare(layers, kind)
    for prefills in {"prefill": [True], "decode": [False]}.get(settings["disaggregation_mode"], [True, False]):
        per_gpu = _full_batch(settings, prefills)
        attention_tp = context.get_parallel().attn_tp_size
        per_rank = per_gpu * attention_tp
        dp_attention.set_is_extend_in_batch(prefills)
        dp_attention.set_dp_buffer_len(per_rank * ranks, per_rank, True, [per_rank] * ranks)
        with get_global_expert_distribution_recorder().disable_this_region():
            hidden = torch.empty(per_gpu, width, dtype=torch.bfloat16)
            kernels.append(step.follow(partial(_run_experts, layers[-1], router, hidden)))
    answer.chosen[kind] = f"{type(layers[-1].quant_method).__name__}, {' and '.join(dict.fromkeys(kernels))}"


def _full_batch(settings: dict[str, Any], prefills: bool) -> int:
    """Tokens on one GPU, which has a share of its attention rank's."""
    parallel = context.get_parallel()
    requests = max(1, (settings["max_running_requests"] or 0) // parallel.attn_dp_size)
    tokens = (
        settings["chunked_prefill_size"] if prefills else requests * (settings["speculative_num_draft_tokens"] or 1)
    )
    return max(1, math.ceil(tokens / parallel.attn_tp_size))


def _run_experts(layer: Any, router: Any, hidden: torch.Tensor) -> None:
    """Where the experts' kernel routes by itself, the router only wraps the logits; otherwise it needs a kernel."""
    logits = torch.empty(len(hidden), layer.num_experts)
    shape = (len(hidden), router.topk_config.top_k)
    if router.topk_config.output_format == topk.TopKOutputFormat.BYPASSED:
        routed = router.forward_cuda(hidden, logits)
    else:
        routed = topk.StandardTopKOutput(torch.empty(shape), torch.empty(shape, dtype=torch.int32), logits)
    layer(hidden, routed)
