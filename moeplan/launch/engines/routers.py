"""The command line that `sglang-router` and its fork `vllm-router` share."""

from moeplan.launch.deployment import Deployment
from moeplan.launch.process import Argument, NodeAddress, Options, Port, Process, Text, flags
from moeplan.launch.service import ROUTER_PORT, Instance

LISTEN: Options = {"--host": "0.0.0.0", "--port": ROUTER_PORT}


def address(instance: Instance, scheme: str = "http://") -> Text:
    return Text((scheme, NodeAddress(instance.nodes[0]), ":", instance.port))


def router_arguments(deployment: Deployment, split_flag: str, bootstrap: Port | None = None) -> tuple[Argument, ...]:
    """A planned cache hit happens only if the prompt goes to the instance that holds its prefix."""
    policy = "cache_aware" if deployment.plan.workload.cache_hit else "round_robin"
    if not deployment.disaggregated:
        return flags({"--worker-urls": tuple(map(address, deployment.instances)), "--policy": policy, **LISTEN})
    prefill: list[Argument] = [
        ("--prefill", address(instance), *([bootstrap.number(instance.first_gpu)] if bootstrap else []))
        for instance in deployment.prefill_instances
    ]
    decode = [("--decode", address(instance)) for instance in deployment.decode_instances]
    policies = flags({"--prefill-policy": policy, "--decode-policy": "round_robin"} | LISTEN)
    return (split_flag,), *prefill, *decode, *policies


def vllm_router(deployment: Deployment) -> Process:
    return Process(("vllm-router",), router_arguments(deployment, "--vllm-pd-disaggregation"))
