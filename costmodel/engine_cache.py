"""The KV cache that an engine needs on one GPU to run a batch: whole pages, copies of states, and tokens in flight.

SGLang divides its memory into a pool for each kind of cache when it starts. vLLM has one pool of equal blocks.
"""

import math
from typing import NamedTuple

import numpy as np

from costmodel import cache
from costmodel.arrays import Values
from costmodel.cache import CACHE_SLACK
from costmodel.candidates import Candidates
from costmodel.specs import Attention, Compressed, Linear
from costmodel.system import System

USUAL_PAGE = 64  # tokens

# SGLang: mem_cache/kv_cache_configurator.py and model_executor/pool_configurator.py
STATES_PER_REQUEST = 5  # where it prefills: three for the prefix cache, and two for the overlapped scheduler
MOST_SLOTS_IF_TRIPLED = 96  # a decode rank of up to 32 requests has two more slots for each, for those that arrive
IMAGE_CACHE_BYTES = 100 * 2**20
EVICTION_TOKENS = 128  # so many tokens leave a window before they are freed
OVERLAPPED_RING = 8 / 256  # rows of compressor state for each window token
PLAIN_RING = 128  # rows of compressor state for each request

# vLLM: v1/core/kv_cache_planning.py. DeepSeek-V4's windows and compressor states take whole blocks of its cache.
V4_BLOCK_TOKENS = 256
V4_BLOCK_PADDING = 1.02
V4_BLOCKS_PER_REQUEST = 27
V4_BLOCKS_PER_TOKEN_IN_FLIGHT = 1 / 4 + 1 / 8 + 2 / 64


def kv_cache_bytes(system: System, c: Candidates) -> Values:
    stored = cache.stored_bytes(system, c)
    if system.engine.cache == "pools":
        needed = pools(system, c).bytes
    elif system.engine.cache == "blocks":
        needed = _in_blocks(system, c)
    else:  # any engine keeps a state for each draft that it may have to take back
        needed = stored + cache.held_requests(system, c) * c.draft_tokens * cache.state_bytes(system, c)
    return np.where(c.apart, stored, np.maximum(stored, needed))


def held_tokens(system: System, c: Candidates, page: Values) -> Values:
    """Tokens of the batch, or of the longest request if that is more, in whole pages."""
    context = cache.held_context(system, c) + cache.reserved_tokens(system, c)
    batch = cache.held_requests(system, c) * np.maximum(context * CACHE_SLACK, context + page)
    return np.maximum(batch, cache.longest_request(system, c) / cache.SURE_SHARE + 2 * page)


def page_tokens(system: System, c: Candidates) -> Values:
    return (system.single_gpu_support.page_tokens or USUAL_PAGE) * c.cache_cp


class Pools(NamedTuple):
    """The pools of one attention rank: the entries of each, and the bytes of one entry."""

    tokens: Values
    token_bytes: Values
    window_tokens: Values = 0.0
    window_token_bytes: Values = 0.0
    states: Values = 0.0
    state_bytes: Values = 0.0
    other_bytes: Values = 0.0

    @property
    def bytes(self) -> Values:
        windows, states = self.window_tokens * self.window_token_bytes, self.states * self.state_bytes
        return self.tokens * self.token_bytes + windows + states + self.other_bytes


def pools(system: System, c: Candidates) -> Pools:
    """SGLang's pools. It budgets for a draft layer's tokens as if context parallelism did not split them."""
    unsplit = cache.draft_token_bytes(system, c) * (1 - 1 / c.cache_cp)
    sizes = Pools(held_tokens(system, c, page_tokens(system, c)), cache.token_bytes(system, c) + unsplit)
    sizes = sizes._replace(other_bytes=IMAGE_CACHE_BYTES * system.model.multimodal)
    if "linear" in system.model.attention_kinds:
        sizes = _with_states(system, c, sizes)
    return _with_windows(system, c, sizes) if cache.window(system) else sizes


def _request_slots(system: System, c: Candidates) -> Values:
    limit = cache.request_limit(system, c)
    return np.maximum(limit, np.minimum(3 * limit, MOST_SLOTS_IF_TRIPLED)) if system.role.receives_cache else limit


def _with_states(system: System, c: Candidates, sizes: Pools) -> Pools:
    state_bytes = cache.state_bytes(system, c)
    requests = np.ceil(cache.held_requests(system, c))
    states = STATES_PER_REQUEST * requests if system.role.prefills else _request_slots(system, c)
    verified = (c.draft_tokens + 1) * (c.draft_tokens > 0) * system.role.decodes
    scratch = (requests + 1) * verified * system.single_gpu_support.verifying_state
    return sizes._replace(
        states=states, state_bytes=state_bytes, other_bytes=sizes.other_bytes + (scratch + 1) * state_bytes
    )


def _with_windows(system: System, c: Candidates, sizes: Pools) -> Pools:
    """Adds the window pool. With drafts, DeepSeek-V4's rings of compressor states are twice as long."""
    page = page_tokens(system, c)
    window = cache.window(system)
    step = cache.draft_tokens(system, c) + 1
    requests = cache.request_limit(system, c)
    slots = _request_slots(system, c)
    rings = np.minimum(step, 2)
    unfreed = EVICTION_TOKENS * (step if system.role.prefills else 1)
    tokens = requests * (window + unfreed + 2 * page + 2 * step) + (slots - requests) * (window + page)
    if system.role.prefills:
        tokens = tokens + 2 * cache.largest_pass(system, c) * c.rank_gpus + 2 * page
    elif system.model.drafts_in_parallel:
        tokens = tokens + requests * 2 * page * (step > 1)

    overlapped = cache.in_stage(system, c, lambda a: _compressor_bytes(a, ratio=4))
    plain = cache.in_stage(system, c, lambda a: _compressor_bytes(a, ratio=128))
    token_bytes = cache.window_token_bytes(system, c) + overlapped * OVERLAPPED_RING * rings
    return sizes._replace(
        tokens=np.maximum(sizes.tokens, tokens),  # the window pool is sized by a ratio, which is at most 1
        window_tokens=tokens,
        window_token_bytes=token_bytes * (1 + cache.draft_layers(system, c) * c.pp / system.model.layers),
        other_bytes=sizes.other_bytes + (slots + 2) * plain * PLAIN_RING * rings,
    )


def _compressor_bytes(a: Attention, ratio: int) -> int:
    """What a layer of this ratio keeps in FP32 for a token that is not yet compressed."""
    return 4 * a.compressor_width() if isinstance(a, Compressed) and a.ratio == ratio else 0


def _in_blocks(system: System, c: Candidates) -> Values:
    """Windows and compressors free the tokens of a step only when it has settled, and one step more is under way."""
    page = _block_tokens(system, c)
    token_bytes = cache.token_bytes(system, c)
    size = (held_tokens(system, c, page) + page) * token_bytes
    requests = cache.held_requests(system, c)
    drafts = cache.draft_tokens(system, c)
    prompt_tokens = c.chunk * (c.pp + 1) * system.role.prefills
    in_flight = prompt_tokens + c.rank_requests * (1 + drafts) * (c.pp + 1) * system.role.decodes

    if "linear" in system.model.attention_kinds:
        prompts = np.minimum(requests, np.ceil(prompt_tokens / c.new_len))  # each has a copy for the prefix cache
        size = size + (requests * (1 + drafts) + prompts + 1) * _state_blocks(system) * page * token_bytes
    if _has_compressor_states(system):
        blocks = requests * V4_BLOCKS_PER_REQUEST + in_flight * V4_BLOCKS_PER_TOKEN_IN_FLIGHT
        return V4_BLOCK_PADDING * (size + blocks * V4_BLOCK_TOKENS * token_bytes)
    if window := cache.window(system):
        tokens = requests * (np.minimum(window, cache.held_context(system, c)) + page + drafts) + in_flight
        size = size + tokens * cache.window_token_bytes(system, c) * system.single_gpu_support.window_factor
    return size


def _has_compressor_states(system: System) -> bool:
    return any(_compressor_bytes(a, ratio) for a in system.model.attention for ratio in (4, 128))


def _state_blocks(system: System) -> int:
    """Layers of linear attention come in groups as large as that of the others, and each group takes a block."""
    linear = sum(a.layers for a in system.model.attention if isinstance(a, Linear))
    return math.ceil(linear / max(system.model.layers - linear, 1))


def _block_tokens(system: System, c: Candidates) -> Values:
    """Tokens in a block. With linear attention, a layer's page must hold one layer's state, which drafts widen."""
    linear = [a for a in system.model.attention if isinstance(a, Linear)]
    if not linear:
        return page_tokens(system, c)
    caches = [a.cache(system.kv_dtype, c.attention_tp) for a in system.model.attention]
    state = (
        sum(layer.state for layer in caches)
        + 2 * linear[0].conv_channels * cache.draft_tokens(system, c) / c.attention_tp
    )
    return np.ceil(state / sum(layer.per_token for layer in caches) / USUAL_PAGE) * USUAL_PAGE


def prefix_bytes(system: System, c: Candidates, context: Values) -> Values:
    """Bytes of an earlier prompt that stays cached: its tokens, and the state or the window at its end."""
    room = cache.request_room_bytes(system, c, context)
    if system.engine.cache == "pools" and cache.window(system):
        sizes = pools(system, c)
        tail = cache.window(system) + page_tokens(system, c)
        return np.maximum(room, context * sizes.token_bytes + tail * sizes.window_token_bytes)
    if system.engine.cache == "blocks" and _has_compressor_states(system):
        return room + V4_BLOCKS_PER_REQUEST * V4_BLOCK_TOKENS * cache.token_bytes(system, c)
    return room
