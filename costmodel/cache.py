"""Bytes of KV cache on one GPU: what the requests store, and what the engine keeps beside that."""

import numpy as np

from costmodel.arrays import Values
from costmodel.candidates import Candidates
from costmodel.groups import stage_share
from costmodel.specs import Linear
from costmodel.system import System

CACHE_SLACK = 1.05  # part-filled pages, and the batch's swings about its mean context
PROMPT_SPREAD, MIN_PROMPTS = 4, 16  # a prefill pass may hold shorter prompts than the mean, and others are being sent


def kv_cache_bytes(system: System, c: Candidates) -> Values:
    """For the batch, or else for the longest request that must fit."""
    context = c.input_len if system.role.sends_cache else c.decode_context
    batch = held_requests(system, c) * request_room_bytes(system, c, context)
    longest = request_room_bytes(system, c, np.maximum(c.longest, system.min_context))
    return np.maximum(batch, longest) * CACHE_SLACK + working_cache_bytes(system, c)


def held_requests(system: System, c: Candidates) -> Values:
    """On an attention rank. Prefill holds the prompts of this pass, and those of the last, which are being sent."""
    if system.role.sends_cache:
        return 2 * np.maximum(1.0, c.pp * c.chunk / c.new_len)
    return c.rank_requests * c.pp


def request_limit(system: System, c: Candidates) -> Values:
    """The engine's, for an attention rank. Prefill is limited by tokens, so its limit is too high to matter."""
    if system.role.decodes:
        return c.rank_requests * c.pp
    chunk = largest_pass(system, c) * c.rank_gpus
    return np.minimum(chunk, np.maximum(MIN_PROMPTS, PROMPT_SPREAD * np.ceil(chunk / c.new_len))) * c.pp


def largest_pass(system: System, c: Candidates) -> Values:
    """Prompt tokens per GPU. In a pipeline, a prompt's first chunk may be larger than the mean."""
    return c.tokens_per_gpu * (1 + (system.engine.first_chunk - 1) * (c.pp > 1))


def draft_layers(system: System, c: Candidates) -> Values:
    """A prefill instance keeps room for them, since it must load them if the decode instances draft."""
    if system.role.sends_cache:
        return system.model.mtp_layers
    return float(max(system.model.mtp_layers, 1)) * np.minimum(c.draft_tokens, 1)


def request_cache_bytes(system: System, c: Candidates, context: Values) -> Values:
    """A draft layer keeps a cache like that of the mean layer which has one."""
    model, stored = system.model, system.model.kv_bytes(context, system.kv_dtype, c.attention_tp, c.cache_cp)
    caching_layers = sum(a.layers for a in model.attention if not isinstance(a, Linear)) or model.layers
    draft = (stored - state_bytes(system, c) / c.cache_cp) / caching_layers
    return stored * stage_share(system, c) + draft * draft_layers(system, c)


def request_room_bytes(system: System, c: Candidates, context: Values) -> Values:
    """Its cache, and the room that the engine keeps for its tokens beside that."""
    reserved = system.engine.reserved_tokens * system.role.receives_cache * np.logical_not(c.apart)
    room = request_cache_bytes(system, c, context + reserved)
    if not (window_share := system.plainest.window_share):
        return room
    return room + window_token_bytes(system, c) * window_share * context


def state_bytes(system: System, c: Candidates) -> Values:
    """Of one request in all layers of linear attention."""
    linear = (a for a in system.model.attention if isinstance(a, Linear))
    return sum(a.layers * a.cache(system.kv_dtype, c.attention_tp).state for a in linear)


def window_token_bytes(system: System, c: Candidates) -> Values:
    """Of one token in a stage's window layers."""
    caches = ((a.layers, a.cache(system.kv_dtype, c.attention_tp)) for a in system.model.attention)
    return sum(layers * cache.per_window_token for layers, cache in caches) * stage_share(system, c)


def working_cache_bytes(system: System, c: Candidates) -> Values:
    """The part of the cache that running requests need besides their tokens, and that holds no earlier prompt."""
    return 0.0
