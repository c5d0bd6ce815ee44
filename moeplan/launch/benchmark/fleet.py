"""The benchmark of the whole fleet, with as many prefixes as the plan's caches are sized for."""

import math

import numpy as np

from moeplan.documents.plan import PlanDocument
from moeplan.launch.benchmark.runs import MAX_COLD_START_LOSS, Load, Run, planned_load

ROUNDS = 5  # full batches of requests, so that ramp-up and ramp-down matter little
MIN_PROMPTS = 100


def fleet_run(plan: PlanDocument) -> Run:
    workload = plan.workload
    cache = plan.prefix_cache
    conversations = plan.problem.conversations
    load = planned_load(plan, cache.ceiling if cache and conversations else workload.cache_hit)
    prompts = max(MIN_PROMPTS, ROUNDS * load.streams)
    prefixes = 1
    if cache and load.cached_len:
        # What a trace needs includes the parts of its prompts that never come again.
        filling = cache.prompts * cache.needed_gib / cache.capacity_gib
        conversations = cache.conversations or conversations
        prefixes = conversations or max(1, round(filling / load.shared if cache.source == "given" else filling))
        prompts = max(prompts, prefixes * math.ceil(load.shared / MAX_COLD_START_LOSS))

    clients = load.clients(prompts)
    client_prefixes = max(1, round(prefixes / clients))
    uses = math.ceil(prompts / max(prefixes, clients))
    hit = lru_hit(load, clients * client_prefixes, uses, cache.prompts * workload.input_len) if cache else load.shared
    most_streams = plan.requests_per_s * load.lifetime_s  # a fleet that promises less than its peak has room for bursts
    return Run(load, "fleet", clients, math.ceil(most_streams / clients), client_prefixes, uses, hit)


def lru_hit(load: Load, prefixes: int, uses: int, capacity_tokens: float) -> float:
    """The hit rate of caches that start empty, over so many uses of each prefix, by Che's approximation of LRU.

    In t rounds of all prefixes, 1 - exp(-t) of them come up, and t new parts for each. A prefix stays cached until
    those fill the capacity.
    """
    rounds = np.linspace(0, uses, 1000)
    warm = 1 - np.exp(-rounds)
    held = prefixes * (warm * load.cached_len + rounds * load.new_len)
    return float(np.interp(capacity_tokens, held, warm)) * load.shared * (1 - 1 / uses)
