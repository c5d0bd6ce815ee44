"""The longest request that a deployment takes."""

import math

from costmodel.arrays import one
from costmodel.cache import SURE_SHARE
from costmodel.deployment import Deployment, Pool
from costmodel.engine_cache import pools
from costmodel.memory import memory
from costmodel.specs import GIB, Model, Workload

# A search keeps room for a request of USUAL_CONTEXT tokens, or one as long as MEAN_REQUESTS mean ones if that is more.
USUAL_CONTEXT = 32_768
MEAN_REQUESTS = 4
SPARE_FOR_CACHE = 0.5  # at least this share of the spare memory goes to the cache
ROUND_TOKENS = 1024


def kept_context(model: Model, workload: Workload) -> int:
    """The request that every layout keeps room for, where the user names none."""
    usual = max(USUAL_CONTEXT, MEAN_REQUESTS * (workload.input_len + workload.output_len))
    return math.ceil(max(min(usual, model.max_context or usual), workload.longest))


def max_context(deployment: Deployment, workload: Workload) -> int:
    """The model's limit, or as much of it as one attention rank of every pool holds."""
    system = deployment.pools[0].system
    held = min(_context_held(pool, workload) for pool in deployment.pools)
    drafts = max(round(one(pool.serving(workload).draft_tokens)) for pool in deployment.pools)
    within_model = (system.model.max_context or math.inf) - system.engine.unusable_context(drafts)
    return math.ceil(max(min(held, within_model), workload.longest))


def _context_held(pool: Pool, workload: Workload) -> int:
    system = pool.system
    c = pool.serving(workload)
    least = math.ceil(max(system.min_context, workload.longest))
    used = memory(system, c)
    spare = max(system.memory_limit_gib * GIB - one(used.total), 0.0)
    cache = pools(system, c)  # where all is in one pool, one request could take the states' and windows' room too
    held = SURE_SHARE * (one(cache.tokens) + SPARE_FOR_CACHE * spare / max(one(cache.token_bytes), 1))
    return min(system.max_context or least, max(least, int(held) // ROUND_TOKENS * ROUND_TOKENS))
