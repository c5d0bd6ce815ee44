"""The command line that `sglang-router` and its fork `vllm-router` share."""

from collections.abc import Sequence

from moeplan.launch.deployment import Deployment
from moeplan.launch.launcher import array, url
from moeplan.launch.service import BOOTSTRAP_PORT, ROUTER_PORT
from moeplan.launch.shell import Code, Command, Options

LISTEN: Options = {"--host": "0.0.0.0", "--port": ROUTER_PORT}
WORKERS = Code('"${workers[@]}"')


def worker_urls(deployment: Deployment) -> str:
    return array("workers", map(url, deployment.instances()))


def gateway(deployment: Deployment, program: Sequence[str], split_flag: str, bootstrap: bool = False) -> Command:
    """A planned cache hit happens only if the prompt goes to the instance that holds its prefix."""
    policy = "cache_aware" if deployment.plan.workload.cache_hit else "round_robin"
    if not deployment.disaggregated:
        options = {"--worker-urls": WORKERS, "--policy": policy}
        return Command(program, options | LISTEN, setup=[worker_urls(deployment)])
    rows = [
        f"--prefill {url(instance)}" + f" {BOOTSTRAP_PORT + instance.first_gpu}" * bootstrap
        for instance in deployment.instances("prefill")
    ]
    rows += [f"--decode {url(instance)}" for instance in deployment.instances("decode")]
    policies = {"--prefill-policy": policy, "--decode-policy": "round_robin"}
    return Command([*program, split_flag, WORKERS], policies | LISTEN, setup=[array("workers", rows)])


def vllm_router(deployment: Deployment) -> Command:
    return gateway(deployment, ["vllm-router"], "--vllm-pd-disaggregation")
