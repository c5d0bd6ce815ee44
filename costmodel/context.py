"""The longest request that a deployment takes."""

import math

from costmodel.arrays import one
from costmodel.cache import SURE_SHARE
from costmodel.deployment import Deployment, Pool
from costmodel.engine_cache import pools
from costmodel.memory import memory
from costmodel.specs import GIB, Model, Workload

USUAL_CONTEXT, MEAN_REQUESTS = 32_768, 4  # a search keeps room for the longer of so many tokens, and so many means
SPARE_FOR_CACHE = 0.5  # at least this share of the spare memory goes to the cache
ROUND_TOKENS = 1024


def kept_context(model: Model, workload: Workload) -> int:
    """The request that every layout keeps room for, where the user names none."""
    usual = max(USUAL_CONTEXT, MEAN_REQUESTS * (workload.input_len + workload.output_len))
    return math.ceil(max(min(usual, model.max_context or usual), workload.longest))


def max_context(deployment: Deployment, workload: Workload) -> int:
    """The model's limit, or as much of it as one attention rank of every pool holds."""
    system, held = deployment.pools[0].system, min(_held_by(pool, workload) for pool in deployment.pools)
    drafts = max(round(one(pool.serving(workload).draft_tokens)) for pool in deployment.pools)
    within_model = (system.model.max_context or math.inf) - system.engine.unusable_context(drafts)
    return math.ceil(max(min(held, within_model), workload.longest))


def _held_by(pool: Pool, workload: Workload) -> int:
    system, c = pool.system, pool.serving(workload)
    least, used = math.ceil(max(system.min_context, workload.longest)), memory(system, c)
    spare = max(system.memory_limit_gib * GIB - one(used.total), 0.0)
    own = pools(system, c)  # where all is in one pool, one request could take the states' and windows' room too
    held = SURE_SHARE * (one(own.tokens) + SPARE_FOR_CACHE * spare / max(one(own.token_bytes), 1))
    return min(system.max_context or least, max(least, int(held) // ROUND_TOKENS * ROUND_TOKENS))
