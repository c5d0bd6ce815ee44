"""Bytes on the busiest GPU of an instance."""

from typing import NamedTuple

import numpy as np

from costmodel.arrays import Values
from costmodel.candidates import Candidates
from costmodel.groups import Groups, gpu_groups
from costmodel.operators.attention import projections
from costmodel.specs import GIB, WEIGHT_BYTES, Model
from costmodel.system import System

CACHE_SLACK = 1.05  # part-filled pages, and the batch's swings about its mean context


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


def memory(system: System, c: Candidates) -> Memory:
    model, groups, tp = system.model, gpu_groups(system, c), c.attention_tp
    draft_layers = _draft_layers(system, c)
    slots = np.ceil((model.experts + c.redundant_experts) / groups.experts.ranks) / groups.experts.tp
    expert_bytes = model.expert_params * WEIGHT_BYTES[system.precision.experts]

    decode_tokens = c.batch_per_gpu * tp * (1 + c.draft_tokens) if system.role.decodes else 0.0
    prefill_tokens = c.tokens_per_gpu * tp if system.role.prefills else 0.0
    if system.role.sends_cache:  # the prompts of this pass, and those of the last, which are still being sent
        cache = 2 * np.maximum(1.0, prefill_tokens / c.new_len) * request_cache_bytes(system, c, c.input_len)
    else:
        cache = c.batch_per_gpu * tp * request_cache_bytes(system, c, c.decode_context)
    logits = 4 * model.vocab * decode_tokens
    return Memory(
        expert_weights=(groups.experts.layers + draft_layers) * slots * expert_bytes,
        other_weights=_other_weights(system, c, groups, draft_layers),
        kv_cache=np.maximum(cache * CACHE_SLACK, request_cache_bytes(system, c, c.longest)),
        activations=(decode_tokens + prefill_tokens) * _token_activations(system.model, groups) + logits,
        buffers=_buffers(system, c, decode_tokens / tp, prefill_tokens / tp) * groups.all_to_all,
        reserve=system.engine.reserve_gib * GIB,
    )


def request_cache_bytes(system: System, c: Candidates, context: Values) -> Values:
    """A draft layer keeps a cache like that of the mean layer."""
    model = system.model
    return model.kv_bytes(context, system.kv_dtype, c.attention_tp) * (1 + _draft_layers(system, c) / model.layers)


def _draft_layers(system: System, c: Candidates) -> Values:
    """A prefill instance keeps room for them, since it must load them if the decode instances draft."""
    if system.role.sends_cache:
        return system.model.mtp_layers
    return float(max(system.model.mtp_layers, 1)) * np.minimum(c.draft_tokens, 1)


def _other_weights(system: System, c: Candidates, groups: Groups, draft_layers: Values) -> Values:
    model, precision, split = system.model, system.precision, groups.ffn_tp
    attention = sum(
        p.k * p.n * p.batch * (a.layers * WEIGHT_BYTES[p.dtype])
        for a in model.attention
        for p in projections(system, a, c.attention_tp, prefill=True)
    )
    per_width = 3 * model.hidden * WEIGHT_BYTES[precision.shared] / split
    moe = per_width * model.shared_width * (c.shared_expert_gpus == 0) + 2 * model.hidden * model.experts
    draft = attention / groups.attention.layers + moe + 4 * model.hidden**2
    ends = model.vocab * model.hidden * (WEIGHT_BYTES[precision.head] + 2 * (not model.tied_embeddings))
    dense = per_width * (len(model.dense_layer_ids) * model.dense_width)
    return attention + model.moe_layers * moe + dense + draft_layers * draft + ends / c.attention_tp


def _token_activations(model: Model, groups: Groups) -> Values:
    """Per token of an attention rank: a few copies of the residual, and the rows that it brings to the experts."""
    rows = model.top_k * groups.attention.ranks / groups.experts.ranks
    return 8 * model.hidden + rows * (3 * model.hidden + 5 * model.expert_width / groups.experts.tp)


def _buffers(system: System, c: Candidates, decode_tokens: Values, prefill_tokens: Values) -> Values:
    """For the all-to-all, given tokens per GPU. DeepEP's sizes follow its own formulas."""
    hidden = system.model.hidden
    if system.engine.deepep is None:  # room for every GPU's tokens inside a domain, out and back
        senders = np.minimum(c.ep, system.gpu.domain_gpus)
        return 3 * hidden * senders * (decode_tokens + prefill_tokens)
    size: Values = 0.0
    if system.role.decodes:  # any slot may get a rank's every token: 8 bytes an element, and 1 to receive
        size = 9 * hidden * (system.model.experts + c.redundant_experts) * decode_tokens * c.attention_tp
    if system.role.prefills:  # its queues, and the rows that arrive and leave
        queues = sum(system.engine.deepep.queue_bytes(hidden, c.ep, c.comm_sms))
        size = size + queues + 4 * hidden * system.model.top_k * prefill_tokens
    return size


def cache_capacity(system: System, c: Candidates, used: Memory) -> Values:
    """Requests per GPU that the cache holds; the rest wait. No cap where not even one fits: that row is just scored."""
    room = system.gpu.memory_bytes - (used.total - used.kv_cache)
    requests = room / (request_cache_bytes(system, c, c.decode_context) * CACHE_SLACK)
    return np.where(requests >= 1, requests / c.attention_tp, np.inf)
