"""The short benchmark: one instance of each pool, at rising shares of its planned load.

Prefill and decode run as a pair behind a router, as they do in service, so it checks the KV transfer too.
"""

import math

from moeplan.documents.plan import PlanDocument
from moeplan.files.results.tags import Scope
from moeplan.launch.benchmark.runs import CLIENT_STREAMS, MAX_CLIENTS, MAX_COLD_START_LOSS, Load, Run, planned_load

SHARES = 0.5, 0.75, 1.0  # of the planned load. More would only queue, since the engine's batch limit is the plan's.
WARM_UP_S = 120
WARM_UP_LIFETIME_S = 15
WARM_UP_TOKENS = 40e6
MEASURED_S = 480
MEASURED_TOKENS = 160e6
FEWEST_ROUNDS = 1.5  # of a full set of streams in each run; slow requests get fewer runs instead
UNEVEN_RATIO = 1.25  # a pool whose instance would get this much less than its planned rate gets an extra run
FEWEST_USES = 4  # the fewest uses of a prefix, where there must be one for each attention rank


def sweep(plan: PlanDocument, ranks_routed: bool) -> list[Run]:
    """A warm-up and the measured runs.

    `ranks_routed` says whether the router sends a prompt to the attention rank that has its prefix.
    """
    loads = [_within_client_limit(load) for load in _loads(plan)]
    warm_up = _with_output(plan, loads[0], min(1.0, WARM_UP_LIFETIME_S / loads[0].lifetime_s))
    while len(loads) > 1 and _rounds(loads) < FEWEST_ROUNDS:
        loads.pop(0)
    rounds = max(1.0, _rounds(loads))
    ranks = max(pool.dp for pool in plan.pools if pool.role.prefills)

    def run(load: Load, prompts: float, scope: Scope) -> Run:
        return run_of(load, max(1, round(prompts)), scope, ranks, ranks_routed)

    sending_s = max(WARM_UP_S - warm_up.lifetime_s, 0)
    first = run(warm_up, min(sending_s * warm_up.requests_per_s, WARM_UP_TOKENS / warm_up.input_len), "warm-up")
    return [first, *(run(load, rounds * load.lifetime_s * load.requests_per_s, "instance") for load in loads)]


def _loads(plan: PlanDocument) -> list[Load]:
    """The loads to measure, the least informative first.

    A pair takes only what its slower instance does, so the other may need a further run.
    """
    fleet = planned_load(plan, plan.workload.cache_hit)
    prefilling = sum(pool.instances for pool in plan.pools if pool.role.prefills)
    decoding = sum(pool.instances for pool in plan.pools if pool.role.decodes)
    pair = fleet.times(1 / max(prefilling, decoding))
    *lighter, full = (pair.times(share) for share in SHARES)
    if prefilling > UNEVEN_RATIO * decoding:
        lighter.append(_with_prompt(pair, decoding / prefilling).times(prefilling / decoding))
    if decoding > UNEVEN_RATIO * prefilling:
        lighter.append(_with_output(plan, pair, prefilling / decoding).times(decoding / prefilling))
    return [*lighter, full]


def _with_prompt(load: Load, share: float) -> Load:
    return load._replace(cached_len=round(share * load.cached_len), new_len=max(1, round(share * load.new_len)))


def _with_output(plan: PlanDocument, load: Load, share: float) -> Load:
    output_len = max(2, round(share * load.output_len))  # a single token has no TPOT
    return load._replace(output_len=output_len, lifetime_s=(plan.ttft_ms + plan.tpot_ms * output_len) / 1e3)


def _within_client_limit(load: Load) -> Load:
    """The load, lowered to what the clients on one machine can send."""
    return load.times(min(1.0, (MAX_CLIENTS * CLIENT_STREAMS - 1) / load.streams))


def _rounds(loads: list[Load]) -> float:
    """The rounds of each run that the time and the tokens allow. Its last requests take one more lifetime to end."""
    round_s = sum(load.lifetime_s for load in loads)
    round_tokens = sum(load.streams * load.input_len for load in loads)
    return min(MEASURED_S / round_s - 1, MEASURED_TOKENS / round_tokens)


def run_of(load: Load, prompts: int, scope: Scope, ranks: int, ranks_routed: bool) -> Run:
    """A run of about this many prompts.

    A prefix misses once in each cache that it is sent to, so it comes often enough to make up for that.
    """
    clients = min(load.clients(prompts), prompts)
    client_prompts = math.ceil(prompts / clients)
    caches = 1 if ranks_routed else ranks
    prefixes = 1
    if load.cached_len:
        for_hits = client_prompts // math.ceil(caches * load.shared / MAX_COLD_START_LOSS)
        for_ranks = min(math.ceil(ranks / clients), client_prompts // FEWEST_USES) if ranks_routed else 1
        prefixes = max(1, for_hits, for_ranks)
    uses = round(client_prompts / prefixes)
    misses = caches * (1 - (1 - 1 / caches) ** uses)
    hit = load.shared * max(0.0, 1 - misses / uses)
    return Run(load, scope, clients, math.ceil(load.streams / clients), prefixes, uses, hit)
