"""How many tokens of earlier prompts an attention rank keeps: in its GPUs' cache, and in its share of host memory."""

from typing import NamedTuple

import numpy as np

from costmodel.arrays import Condition, Values
from costmodel.candidates import Candidates
from costmodel.engine_cache import prefix_bytes
from costmodel.memory import Memory, non_request_bytes
from costmodel.specs import GIB
from costmodel.support import supports
from costmodel.system import System


class PrefixRoom(NamedTuple):
    rank_tokens: Values  # private to the rank, so GPUs that hold copies of one cache add nothing
    host_gib_per_gpu: Values  # 0 where a host cache is not turned on


def prefix_room(system: System, c: Candidates, used: Memory) -> PrefixRoom:
    """A host tier that is written through holds the GPU's blocks too, so it helps only where it is the larger."""
    on_gpu = np.maximum(system.memory_limit_gib - non_request_bytes(system, c, used) / GIB, 0.0)
    table = supports(system, c)
    node = system.gpu.gpus_per_node
    runs = table.each(lambda support: not support.no_host_cache) & (c.new_len < c.input_len)
    per_gpu = system.host_cache_gib / node * runs
    shared = table.each(lambda support: support.shares_host_cache)
    on_host = per_gpu * np.where(shared, np.minimum(c.attention_tp, node), 1)
    gib = np.maximum(on_gpu, on_host) if system.engine.writes_through_to_host else on_gpu + on_host
    request_bytes = prefix_bytes(system, c, c.input_len + c.output_len * system.role.decodes)
    return PrefixRoom(gib * GIB / request_bytes * c.input_len, per_gpu * (gib > on_gpu))


def has_host_cache(system: System, c: Candidates, used: Memory) -> Condition:
    return system.host_cache_gib > 0 and prefix_room(system, c, used).host_gib_per_gpu > 0


def prefix_tokens_per_gpu(system: System, c: Candidates, used: Memory) -> Values:
    return prefix_room(system, c, used).rank_tokens * c.dp / c.gpus
