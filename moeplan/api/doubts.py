"""What in a finished plan deserves a warning."""

from collections.abc import Iterator

from moeplan.documents.plan import PlanDocument


def doubts(plan: PlanDocument) -> Iterator[str]:
    """Warnings about options that are taken at their word, but may not be what the user meant."""
    problem = plan.problem
    used = (problem.a2a_library if pool.expert_gpus else pool.a2a_library for pool in plan.pools)
    if problem.a2a_library not in (None, "none", *used):
        yield (
            f"no pool of the plan uses {problem.a2a_library}, since the best layouts here have no all-to-all. "
            "To plan with it anyway, --pin a layout with attention DP and full EP."
        )
    gpu = problem.gpu_spec(plan.pools[0].phase)
    if (problem.host_cache_gib or 0) > gpu.host_memory_gib:
        yield (
            f"--host-cache-gib {problem.host_cache_gib:,g} is more than the {gpu.host_memory_gib:,g} GiB of a usual "
            f"{gpu.name} node. Check that yours have it."
        )
