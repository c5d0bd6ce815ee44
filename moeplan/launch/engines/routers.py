"""The command line that `sglang-router` and its fork `vllm-router` share."""

from moeplan.launch.deployment import ExportedDeployment
from moeplan.launch.process import Argument, NodeAddress, Options, Port, Process, Text, flags
from moeplan.launch.service import ROUTER_PORT, Instance

LISTEN: Options = {"--host": "0.0.0.0", "--port": ROUTER_PORT}
USUAL_MATCH = 0.3  # the share of a prompt that must be known, or else the router takes it for new
USUAL_TREE_CHARACTERS, TOKEN_CHARACTERS = 2**25, 8  # what vLLM's router remembers of each worker; a token's, at most


def address(instance: Instance, scheme: str = "http://") -> Text:
    return Text((scheme, NodeAddress(instance.nodes[0]), ":", instance.port))


def router_arguments(
    deployment: ExportedDeployment, split_flag: str, bootstrap: Port | None = None
) -> tuple[Argument, ...]:
    """A planned cache hit happens only if the prompt goes to the instance that holds its prefix."""
    policy = "cache_aware" if deployment.prompts_repeat else "round_robin"
    match = deployment.plan.prefix_cache and round(deployment.plan.prefix_cache.ceiling / 2, 3)
    options: Options = {"--cache-threshold": match if match and match < USUAL_MATCH else None, **LISTEN}
    if not deployment.disaggregated:
        return flags({"--worker-urls": tuple(map(address, deployment.instances)), "--policy": policy, **options})
    prefill: list[Argument] = [
        ("--prefill", address(instance), *([bootstrap.number(instance.first_gpu)] if bootstrap else []))
        for instance in deployment.prefill_instances
    ]
    decode = [("--decode", address(instance)) for instance in deployment.decode_instances]
    policies = flags({"--prefill-policy": policy, "--decode-policy": "round_robin"} | options)
    return (split_flag,), *prefill, *decode, *policies


def vllm_router(deployment: ExportedDeployment, ranks: int = 1) -> Process:
    """It chooses among so many attention ranks of every instance."""
    caching = (service for service in deployment.services if service.prefix_cache and service.role.prefills)
    characters = TOKEN_CHARACTERS * max((s.prefix_tokens * s.pool.dp // ranks for s in caching), default=0)
    options: Options = {
        "--intra-node-data-parallel-size": ranks > 1 and ranks,
        "--max-tree-size": characters > USUAL_TREE_CHARACTERS and characters,
    }
    return Process(("vllm-router",), router_arguments(deployment, "--vllm-pd-disaggregation") + flags(options))
