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
STAGING_POOL_GIB = 4  # SGLang's default in decode
STAGED_CHUNKS = 4  # SGLang's default in prefill
TABLE_BYTES = 4  # in SGLang's token table, for each request and each token of the context limit
# vLLM's workspace for a token of context, in BF16.
SPARSE_GATHER_BYTES = 1152  # a sparse model's latent
COMPRESSED_GATHER_BYTES = 1024  # an entry of DeepSeek-V4's cache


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
    model = system.model
    tp = c.attention_tp
    drafting = draft_layers(system, c)
    decode_tokens = c.rank_requests * (1 + c.draft_tokens) if system.role.decodes else 0.0
    prefill_tokens = largest_pass(system, c) * tp if system.role.prefills else 0.0
    logits = 4 * model.vocab * decode_tokens
    colocated = np.logical_not(c.apart)
    experts = _expert_weights(system, c, groups, drafting) * colocated
    others = _other_weights(system, c, groups, drafting)
    buffers = _buffers(system, c, groups, decode_tokens, prefill_tokens) + _staging_buffers(system, c)
    return Memory(
        expert_weights=experts,
        other_weights=others,
        kv_cache=kv_cache_bytes(system, c),
        activations=(decode_tokens + prefill_tokens) * _token_activations(model, groups, colocated) + logits,
        buffers=buffers + _context_tables(system, c, experts + others),
        reserve=system.engine.reserve_gib * GIB,
    )


def expert_side_memory(system: System, c: Candidates) -> Memory:
    """Bytes on a GPU with only experts, whose buffers hold every sender's tokens. `memory` gives an attention GPU's."""
    groups = gpu_groups(system, c)
    tokens = c.batch_per_gpu * c.gpus * (1 + c.draft_tokens)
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
    """What grows with the engine's context limit, which is at most what fits in the memory left by the weights."""
    max_context = system.max_context
    if not max_context:
        return 0.0
    fitting = np.clip((system.gpu.memory_bytes - weights) / request_room_bytes(system, c, max_context), 0, 1)
    limit = np.maximum(max_context * fitting, system.min_context)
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
    model = system.model
    weights = system.formats.experts
    experts = groups.experts

    def padded(size: Values, axis: int) -> Values:
        unit = groups.supports.each(lambda support: support.pads_to[axis])
        return np.ceil(size / unit) * unit

    params = 3 * padded(model.hidden, 0) * padded(model.expert_width / experts.tp, 1)
    draft_weight_bytes = 2 if weights.dtype == "nvfp4" else weights.bytes
    draft_bytes = 0 if model.draft_model else drafting * draft_weight_bytes
    layer_bytes = _stage_layers(system, c)[1] * weights.bytes + draft_bytes
    return np.ceil((model.experts + c.redundant_experts) / experts.ranks) * params * layer_bytes


def _stage_layers(system: System, c: Candidates) -> tuple[Values, Values]:
    """The dense layers and the MoE layers of the fullest pipeline stage. Dense ones come first, and weigh less."""
    model = system.model
    return len(model.dense_layer_ids) * (c.pp == 1), np.minimum(np.ceil(model.layers / c.pp), model.moe_layers)


def _other_weights(system: System, c: Candidates, groups: Groups, drafting: Values) -> Values:
    model = system.model
    per_width = 3 * system.model.hidden * system.formats.shared.bytes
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
    """Bytes of one layer. Whatever its format, a compressor stays in BF16 and hyper-connections in FP32."""
    size = sum(p.k * p.n * p.batch * p.weights.bytes for p in projections(system, a, tp, prefill=True))
    if not isinstance(a, Compressed):
        return size
    hidden = system.model.hidden
    widening = 2 - system.formats.attention.bytes
    return size + hidden * a.compressor_width() * widening + 4 * a.mixer_params(hidden)


def _outer_weights(system: System, c: Candidates, groups: Groups, drafting: Values) -> Values:
    """The vision tower, the embedding and the LM head. Two stages share those out, unless a draft layer needs both."""
    model = system.model
    table = groups.supports
    tp = c.attention_tp
    vision = 2 * model.vision_params / np.where(table.copies("vision"), 1, tp)
    embedding_tp = np.where(table.each(lambda support: support.embedding_over_instance), c.stage_gpus, tp)
    embedding = 2 * (not model.tied_embeddings) / np.where(table.copies("embedding"), 1, embedding_tp)
    head_tp = np.where(table.each(lambda support: support.head_over_instance), c.stage_gpus, tp)
    head = system.formats.head.bytes / head_tp
    in_two_stages = (c.pp > 1) & (drafting == 0)
    return vision + model.vocab * model.hidden * np.where(in_two_stages, np.maximum(embedding, head), embedding + head)


def loading_peak(system: System, c: Candidates) -> Values:
    """Bytes before the experts are repacked, so without draft layers or cache; 0 if repacking does not shrink them."""
    groups = gpu_groups(system, c)
    loaded = groups.supports.each(lambda support: support.loading_bytes or 0.0)
    experts = _expert_weights(system, c, groups, 0) * loaded / system.formats.experts.bytes
    return (experts + _other_weights(system, c, groups, 0) + system.engine.reserve_gib * GIB) * (loaded > 0)


def _token_activations(model: Model, groups: Groups, colocated: Condition) -> Values:
    """Bytes per token of an attention rank: a few copies of the residual, and its rows for the experts."""
    rows = model.top_k * groups.attention.ranks / groups.experts.ranks
    return 8 * model.hidden + rows * _row_bytes(model, groups) * colocated


def _row_bytes(model: Model, groups: Groups) -> Values:
    return 3 * model.hidden + 5 * model.expert_width / groups.experts.tp


def _buffers(system: System, c: Candidates, groups: Groups, decode_tokens: Values, prefill_tokens: Values) -> Values:
    """Bytes of the all-to-all's buffers. All libraries but DeepEP hold every peer's tokens in BF16, out and back."""
    size = 4 * system.model.hidden * np.minimum(c.ep, system.gpu.domain_gpus) * (decode_tokens + prefill_tokens)
    if deepep := system.engine.deepep:
        deepep_size = _low_latency_buffers(system, c, deepep) if system.role.decodes else 0.0
        deepep_size = deepep_size + (_normal_buffers(system, c, deepep) if system.role.prefills else 0.0)
        size = np.where(groups.supports.each(lambda support: support.library.deepep_limits), deepep_size, size)
    return size * groups.all_to_all


def low_latency_tokens(c: Candidates, deepep: DeepEp) -> Values:
    """The tokens that DeepEP's buffer holds for each sender."""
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
    model = system.model
    fixed = deepep.queue_gib
    queues = fixed * GIB * (1 + (c.ep > 8)) if fixed else sum(deepep.queue_bytes(model.hidden, c.ep, c.comm_sms))
    return queues + 4 * model.hidden * model.top_k * largest_pass(system, c)


def non_request_bytes(system: System, c: Candidates, used: Memory) -> Values:
    """All bytes in use, except what the requests store. The rest of a GPU may hold tokens."""
    return used.total - stored_bytes(system, c)


def cache_capacity(system: System, c: Candidates, used: Memory) -> Values:
    """Requests per GPU that the cache holds; the rest wait. No cap where not even one fits: that row is just scored.

    It counts what they store and no more, since a measured run's flags may have made the engine need less than usual.
    """
    room = system.gpu.memory_bytes - (used.total - used.kv_cache)
    requests = room / (request_room_bytes(system, c, c.decode_context) * CACHE_SLACK)
    return np.where(requests >= 1, requests * c.dp / c.gpus, np.inf)
