"""Bytes on the busiest GPU of an instance."""

from typing import NamedTuple

import numpy as np

from costmodel.arrays import Condition, Values
from costmodel.cache import (
    CACHE_SLACK,
    draft_layers,
    largest_pass,
    request_limit,
    request_room_bytes,
    stored_bytes,
    token_bytes,
)
from costmodel.candidates import Candidates
from costmodel.engine_cache import kv_cache_bytes
from costmodel.groups import Groups, gpu_groups, stage_share
from costmodel.operators.attention import projections
from costmodel.specs import GIB, Attention, Compressed, DeepEp, Model
from costmodel.system import System

EAGLE_SQUARES = 16  # assumed: a draft model's one dense layer has so many hidden × hidden weights, besides its LM head
STAGING_POOL_GIB, STAGED_CHUNKS = 4, 4  # SGLang's defaults, for decode and for prefill
TABLE_BYTES = 4  # SGLang's, for each request and each token of the context limit
# vLLM's workspace for a token of context, in BF16: a sparse model's latent, and an entry of DeepSeek-V4's.
SPARSE_GATHER_BYTES, COMPRESSED_GATHER_BYTES = 1152, 1024


class Memory(NamedTuple):
    expert_weights: Values
    other_weights: Values
    kv_cache: Values
    activations: Values
    buffers: Values
    reserve: Values

    @property
    def total(self) -> Values:
        return sum(self)


def memory(system: System, c: Candidates, groups: Groups | None = None) -> Memory:
    groups = groups or gpu_groups(system, c)
    model, tp, drafting = system.model, c.attention_tp, draft_layers(system, c)
    decode_tokens = c.rank_requests * (1 + c.draft_tokens) if system.role.decodes else 0.0
    prefill_tokens = largest_pass(system, c) * tp if system.role.prefills else 0.0
    logits, together = 4 * model.vocab * decode_tokens, np.logical_not(c.apart)
    experts, others = (
        _expert_weights(system, c, groups, drafting) * together,
        _other_weights(system, c, groups, drafting),
    )
    buffers = _buffers(system, c, groups, decode_tokens, prefill_tokens) + _staging_buffers(system, c)
    return Memory(
        expert_weights=experts,
        other_weights=others,
        kv_cache=kv_cache_bytes(system, c),
        activations=(decode_tokens + prefill_tokens) * _token_activations(model, groups, together) + logits,
        buffers=buffers + _context_tables(system, c, experts + others),
        reserve=system.engine.reserve_gib * GIB,
    )


def expert_side_memory(system: System, c: Candidates) -> Memory:
    """Of a GPU with only experts; `memory` is then an attention GPU's. Its buffers hold every sender's tokens."""
    groups, tokens = gpu_groups(system, c), c.batch_per_gpu * c.gpus * (1 + c.draft_tokens)
    weights = _expert_weights(system, c, groups, draft_layers(system, c))
    activations = tokens * system.model.top_k / c.ep * _row_bytes(system.model, groups)
    return Memory(weights, 0.0, 0.0, activations, 4 * system.model.hidden * tokens, system.engine.reserve_gib * GIB)


def _staging_buffers(system: System, c: Candidates) -> Values:
    if not system.stages_transfers:
        return 0.0
    if system.role.receives_cache:
        return STAGING_POOL_GIB * GIB
    return STAGED_CHUNKS * largest_pass(system, c) * c.rank_gpus * token_bytes(system, c)


def _context_tables(system: System, c: Candidates, weights: Values) -> Values:
    """What grows with the engine's context limit, which is at most what the memory beside the weights holds."""
    if not (most := system.max_context):
        return 0.0
    fitting = np.clip((system.gpu.memory_bytes - weights) / request_room_bytes(system, c, most), 0, 1)
    limit = np.maximum(most * fitting, system.min_context)
    kinds = system.model.attention_kinds
    if system.engine.cache == "pools":
        return TABLE_BYTES * request_limit(system, c) * limit
    if system.engine.cache != "blocks" or {"sparse", "compressed"}.isdisjoint(kinds):
        return 0.0
    if "compressed" in kinds:
        return COMPRESSED_GATHER_BYTES * limit
    return SPARSE_GATHER_BYTES * np.maximum(5 * np.minimum(limit, 2**18), 2 * limit)


def _expert_weights(system: System, c: Candidates, groups: Groups, drafting: Values) -> Values:
    """Kernels may pad each shard. NVFP4 checkpoints keep their draft layers in BF16."""
    model, weights, experts = system.model, system.formats.experts, groups.experts

    def padded(size: Values, axis: int) -> Values:
        unit = groups.supports.each(lambda support: support.pads_to[axis])
        return np.ceil(size / unit) * unit

    params = 3 * padded(model.hidden, 0) * padded(model.expert_width / experts.tp, 1)
    draft_bytes = 0 if model.draft_model else drafting * (2 if weights.dtype == "nvfp4" else weights.bytes)
    layer_bytes = _stage_layers(system, c)[1] * weights.bytes + draft_bytes
    return np.ceil((model.experts + c.redundant_experts) / experts.ranks) * params * layer_bytes


def _stage_layers(system: System, c: Candidates) -> tuple[Values, Values]:
    """The dense layers and the MoE layers of the fullest pipeline stage. Dense ones come first, and weigh less."""
    model = system.model
    return len(model.dense_layer_ids) * (c.pp == 1), np.minimum(np.ceil(model.layers / c.pp), model.moe_layers)


def _other_weights(system: System, c: Candidates, groups: Groups, drafting: Values) -> Values:
    model, per_width = system.model, 3 * system.model.hidden * system.formats.shared.bytes
    attention = sum(a.layers * _attention_weights(system, a, c.attention_tp) for a in model.attention)
    router = model.hidden * model.experts * groups.supports.each(lambda support: support.router_bytes)
    moe = router + per_width * model.shared_width * (c.shared_expert_gpus == 0) / groups.ffn_tp
    draft = attention / groups.attention.layers + moe + 4 * model.hidden**2
    if model.draft_model:
        draft = 2 * (EAGLE_SQUARES * model.hidden + model.vocab) * model.hidden / c.attention_tp
    dense_layers, moe_layers = _stage_layers(system, c)
    layers = attention * stage_share(system, c) + moe_layers * moe
    layers = layers + dense_layers * per_width * model.dense_width / groups.dense_tp
    return layers + drafting * draft + _outer_weights(system, c, groups, drafting)


def _attention_weights(system: System, a: Attention, tp: Values) -> Values:
    """Of one layer. Whatever its format, a compressor stays in BF16 and hyper-connections in FP32."""
    size = sum(p.k * p.n * p.batch * p.weights.bytes for p in projections(system, a, tp, prefill=True))
    if not isinstance(a, Compressed):
        return size
    hidden, widening = system.model.hidden, 2 - system.formats.attention.bytes
    return size + hidden * a.compressor_width() * widening + 4 * a.mixer_params(hidden)


def _outer_weights(system: System, c: Candidates, groups: Groups, drafting: Values) -> Values:
    """The vision tower, the embedding and the LM head. Two stages share those out, unless a draft layer needs both."""
    model, own, tp = system.model, groups.supports, c.attention_tp
    vision = 2 * model.vision_params / np.where(own.copies("vision"), 1, tp)
    embedding_tp = np.where(own.each(lambda support: support.embedding_over_instance), c.stage_gpus, tp)
    embedding = 2 * (not model.tied_embeddings) / np.where(own.copies("embedding"), 1, embedding_tp)
    head_tp = np.where(own.each(lambda support: support.head_over_instance), c.stage_gpus, tp)
    head = system.formats.head.bytes / head_tp
    apart = (c.pp > 1) & (drafting == 0)
    return vision + model.vocab * model.hidden * np.where(apart, np.maximum(embedding, head), embedding + head)


def loading_peak(system: System, c: Candidates) -> Values:
    """Before the experts are repacked, and so before any draft layer or cache. 0 where they do not shrink then."""
    groups = gpu_groups(system, c)
    loaded = groups.supports.each(lambda support: support.loading_bytes or 0.0)
    experts = _expert_weights(system, c, groups, 0) * loaded / system.formats.experts.bytes
    return (experts + _other_weights(system, c, groups, 0) + system.engine.reserve_gib * GIB) * (loaded > 0)


def _token_activations(model: Model, groups: Groups, together: Condition) -> Values:
    """Per token of an attention rank: a few copies of the residual, and the rows that it brings to the experts."""
    rows = model.top_k * groups.attention.ranks / groups.experts.ranks
    return 8 * model.hidden + rows * _row_bytes(model, groups) * together


def _row_bytes(model: Model, groups: Groups) -> Values:
    return 3 * model.hidden + 5 * model.expert_width / groups.experts.tp


def _buffers(system: System, c: Candidates, groups: Groups, decode_tokens: Values, prefill_tokens: Values) -> Values:
    """For the all-to-all, given an attention rank's tokens. All but DeepEP hold every peer's in BF16, out and back."""
    size = 4 * system.model.hidden * np.minimum(c.ep, system.gpu.domain_gpus) * (decode_tokens + prefill_tokens)
    if deepep := system.engine.deepep:
        own = _low_latency_buffers(system, c, deepep) if system.role.decodes else 0.0
        own = own + (_normal_buffers(system, c, deepep) if system.role.prefills else 0.0)
        size = np.where(groups.supports.each(lambda support: support.library.deepep_limits), own, size)
    return size * groups.all_to_all


def low_latency_tokens(c: Candidates, deepep: DeepEp) -> Values:
    """That DeepEP's buffer holds for each sender."""
    return c.batch_per_gpu * (1 + c.draft_tokens) * (c.attention_tp if deepep.sized_per_rank else 1)


def _low_latency_buffers(system: System, c: Candidates, deepep: DeepEp) -> Values:
    """Any slot may get a sender's every token: 8 bytes an element, then the rows as they arrive and pass both GEMMs."""
    model = system.model
    workspaces = c.microbatches if deepep.workspace_per_microbatch else 1
    row_bytes = 8 * model.hidden + workspaces * (3 * model.hidden + 2 * model.expert_width)
    rows = (model.experts + c.redundant_experts) * low_latency_tokens(c, deepep)
    return rows * row_bytes + (deepep.queue_gib or 0.0) * GIB


def _normal_buffers(system: System, c: Candidates, deepep: DeepEp) -> Values:
    """The queues, and the rows that arrive and leave."""
    model, fixed = system.model, deepep.queue_gib
    queues = fixed * GIB * (1 + (c.ep > 8)) if fixed else sum(deepep.queue_bytes(model.hidden, c.ep, c.comm_sms))
    return queues + 4 * model.hidden * model.top_k * largest_pass(system, c)


def beside_tokens(system: System, c: Candidates, used: Memory) -> Values:
    """All that is used but the requests' own room. The rest of a GPU may hold tokens."""
    return used.total - stored_bytes(system, c)


def cache_capacity(system: System, c: Candidates, used: Memory) -> Values:
    """Requests per GPU that the cache holds; the rest wait. No cap where not even one fits: that row is just scored.

    It counts what they store and no more, since a measured run's flags may have made the engine need less than usual.
    """
    room = system.gpu.memory_bytes - (used.total - used.kv_cache)
    requests = room / (request_room_bytes(system, c, c.decode_context) * CACHE_SLACK)
    return np.where(requests >= 1, requests * c.dp / c.gpus, np.inf)
