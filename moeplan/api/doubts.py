"""What in a finished plan deserves a warning."""

from collections.abc import Iterator

from moeplan.documents.plan import PlanDocument
from moeplan.documents.problem import Problem


def doubts(plan: PlanDocument, given: Problem) -> Iterator[str]:
    """`given` is the problem before its defaults were filled in."""
    problem, cache = plan.problem, plan.prefix_cache
    used = (problem.a2a_library if pool.expert_gpus else pool.a2a_library for pool in plan.pools)
    if problem.a2a_library not in (None, "none", *used):
        yield (
            f"no pool of the plan uses {problem.a2a_library}: it does not run here, or layouts without an all-to-all "
            "are faster. --pin a layout with full EP to see which, or drop --a2a-library."
        )
    if cache and cache.is_short and cache.source == "given" and given.cache_hit:
        yield (
            f"{cache.hit:.1%} cache hits take at least {cache.needed_gib:,.0f} GiB, but the fleet holds "
            f"{cache.capacity_gib:,.0f} GiB, so it will be slower than planned unless the prompts share one prefix. "
            "Raise --host-cache-gib, or give --conversations to let the hits follow from capacity."
        )
    gpu = problem.gpu_spec(plan.pools[0].phase)
    if (problem.host_cache_gib or 0) > gpu.host_memory_gib:
        yield (
            f"--host-cache-gib {problem.host_cache_gib:,g} is more than the {gpu.host_memory_gib:,g} GiB of a usual "
            f"{gpu.name} node. Check that yours have it."
        )
    request_s = (plan.ttft_ms + plan.tpot_ms * plan.workload.output_len) / 1e3
    rate = plan.goodput.requests_per_s if plan.goodput else problem.demand or plan.requests_per_s
    if problem.conversations and rate * request_s > problem.conversations:
        yield (
            f"{rate:,.4g} requests/s keep {rate * request_s:,.0f} requests in flight, but {problem.conversations:,} "
            f"conversations send at most about {problem.conversations / request_s:,.3g} a second, and the cache is "
            "sized only for them. Raise --conversations, or plan for a --demand that they can make."
        )
