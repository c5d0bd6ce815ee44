"""Bytes of KV cache on one GPU that requests store, whatever the engine makes of them."""

from collections.abc import Callable

import numpy as np

from costmodel.arrays import Values
from costmodel.candidates import Candidates
from costmodel.groups import stage_share
from costmodel.specs import Attention, Compressed, Mla
from costmodel.system import System

CACHE_SLACK = 1.05  # part-filled pages, and the batch's swings about its mean context
SURE_SHARE = 0.9  # the share of a rank's cache that one request may need. vLLM does not start with a smaller cache.
# A prefill pass may hold shorter prompts than the mean, and others are being sent.
PROMPT_SPREAD = 4
MIN_PROMPTS = 16


def stored_bytes(system: System, c: Candidates) -> Values:
    """Cache bytes for the batch, or for the longest request that must fit if that is more."""
    batch = held_requests(system, c) * request_room_bytes(system, c, held_context(system, c))
    return np.maximum(batch * CACHE_SLACK, request_room_bytes(system, c, longest_request(system, c)) / SURE_SHARE)


def held_requests(system: System, c: Candidates) -> Values:
    """Requests on an attention rank. Prefill holds this pass's prompts, and the last's, which are being sent."""
    if system.role.sends_cache:
        return 2 * np.maximum(1.0, c.pp * c.chunk / c.new_len)
    return c.rank_requests * c.pp


def held_context(system: System, c: Candidates) -> Values:
    return c.input_len if system.role.sends_cache else c.decode_context


def longest_request(system: System, c: Candidates) -> Values:
    return np.maximum(c.longest, system.min_context)


def request_limit(system: System, c: Candidates) -> Values:
    """The engine's limit on a rank's requests. Prefill is limited by tokens, so its limit is too high to matter."""
    if system.role.decodes:
        return c.rank_requests * c.pp
    chunk = np.round(largest_pass(system, c) * c.rank_gpus)
    return np.minimum(chunk, np.maximum(MIN_PROMPTS, PROMPT_SPREAD * np.ceil(chunk / c.new_len))) * c.pp


def largest_pass(system: System, c: Candidates) -> Values:
    """Prompt tokens per GPU. In a pipeline, a prompt's first chunk may be larger than the mean."""
    return c.tokens_per_gpu * (1 + (system.engine.first_chunk - 1) * (c.pp > 1))


def draft_layers(system: System, c: Candidates) -> Values:
    """The draft layers to keep room for. A prefill instance must load them too, if the decode instances draft."""
    if system.role.sends_cache:
        return system.model.mtp_layers
    return float(max(system.model.mtp_layers, 1)) * np.minimum(c.draft_tokens, 1)


def draft_tokens(system: System, c: Candidates) -> Values:
    """The draft tokens to keep room for. A prefill instance allows for the most that decode may draft."""
    return system.engine.max_drafts * min(system.model.mtp_layers, 1) if system.role.sends_cache else c.draft_tokens


def request_cache_bytes(system: System, c: Candidates, context: Values) -> Values:
    """One request's cache on one GPU. A draft layer's cache is as large as the mean layer's."""
    model = system.model
    share = stage_share(system, c) + draft_layers(system, c) / system.model.layers
    return model.kv_bytes(context, system.kv_dtype, c.attention_tp, c.cache_cp) * share


def request_room_bytes(system: System, c: Candidates, context: Values) -> Values:
    """One request's cache, plus the further room that the engine keeps for its tokens."""
    room = request_cache_bytes(system, c, context + reserved_tokens(system, c))
    factor = system.single_gpu_support.token_factor
    if factor == 1:
        return room
    return room + (1 - 1 / factor) * token_bytes(system, c) * context


def reserved_tokens(system: System, c: Candidates) -> Values:
    return system.engine.reserved_tokens * system.role.receives_cache * np.logical_not(c.apart)


def in_stage(system: System, c: Candidates, of_layer: Callable[[Attention], Values]) -> Values:
    """A sum over the layers of a pipeline stage that has the most of each kind."""
    share = stage_share(system, c)
    return sum(np.ceil(a.layers * share - 1e-9) * of_layer(a) for a in system.model.attention)


def token_bytes(system: System, c: Candidates) -> Values:
    """What a stage keeps for each token of a context, with the draft layers."""

    def of_layer(a: Attention) -> Values:
        copied = a.key_bytes(system.kv_dtype) if isinstance(a, Mla) else 0.0  # context parallelism splits the rest
        return (a.cache(system.kv_dtype, c.attention_tp).per_token - copied) / c.cache_cp + copied

    return (
        in_stage(system, c, of_layer) + draft_token_bytes(system, c) / c.cache_cp
    ) * system.single_gpu_support.token_factor


def draft_token_bytes(system: System, c: Candidates) -> Values:
    """A draft layer counts like the mean of the layers that keep every token, or like DeepSeek-V4's mean layer."""
    caches = [(a, a.cache(system.kv_dtype, c.attention_tp).per_token) for a in system.model.attention]
    layers = sum(a.layers for a, size in caches if np.any(size) or isinstance(a, Compressed))
    return draft_layers(system, c) * sum(a.layers * size for a, size in caches) / max(layers, 1)


def window_token_bytes(system: System, c: Candidates) -> Values:
    """What a stage's window layers keep for each token of their window."""
    return in_stage(system, c, lambda a: a.cache(system.kv_dtype, c.attention_tp).per_window_token)


def state_bytes(system: System, c: Candidates) -> Values:
    """Bytes of one request's state, in a stage's layers of linear attention."""
    return in_stage(system, c, lambda a: a.cache(system.kv_dtype, c.attention_tp).state)


def window(system: System) -> int:
    """The longest attention window in tokens; 0 without window layers."""
    return max(a.cache(system.kv_dtype).window for a in system.model.attention)
