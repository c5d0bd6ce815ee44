"""`sglang-router` and its fork `vllm-router`, and what all routers share."""

import math
from dataclasses import replace

from moeplan.documents import tasks
from moeplan.launch.deployment import ExportedDeployment
from moeplan.launch.process import Argument, NodeAddress, Options, Port, Process, Text, Value, Variable, flags
from moeplan.launch.service import ROUTER_PORT, Instance

USUAL_MATCH = 0.3  # the share of a prompt that must be known, or else the router takes it for new
USUAL_TREE_CHARACTERS = 2**25  # what vLLM's router remembers of each worker
TOKEN_CHARACTERS = 8  # the most characters in a token
USUAL_TIMEOUT_S = 1800
USUAL_OPEN_REQUESTS = 32768
LONG_ANSWER_TOKENS = 32768
METRICS_OFFSET = 21000  # from the router's port to that of its metrics: 8000 and 29000

# vllm-router asks these URLs whether a client's key is valid, but its launcher has no flag for them.
GUARDED_VLLM_ROUTER = """import os, sys
from vllm_router.launch_router import launch_router, parse_router_args
args = parse_router_args(sys.argv[1:])
args.api_key = os.environ["OPENAI_API_KEY"]
args.api_key_validation_urls = [url + "/v1/models" for url in args.worker_urls or args.decode_urls]
launch_router(args)"""


def address(instance: Instance, scheme: str = "http://", path: str = "") -> Text:
    return Text((scheme, NodeAddress(instance.nodes[0]), ":", instance.port, path))


def timeout_s(deployment: ExportedDeployment) -> int:
    """Twice what a long answer takes. One that fills the whole context would keep a lost request open for hours."""
    plan = deployment.plan
    tokens = min(deployment.context, max(LONG_ANSWER_TOKENS, 4 * plan.workload.output_len))
    return math.ceil(2 * (plan.ttft_ms + plan.tpot_ms * tokens) / 1e3)


def sglang_router(deployment: ExportedDeployment, port: Port, bootstrap: Port) -> Process:
    """The process of sglang-router. Its `power_of_two` reads loads that are stale or missing, and then picks at random.

    `cache_aware` takes the worker with the fewest requests in flight whenever the loads count as uneven, so with no
    tolerance it is least-loaded. Between prefill and decode that is all that it can be: 0.3.2 keeps no prefixes there.
    """
    policies: Options = {"--policy": "cache_aware"}
    if deployment.prompts_repeat and not deployment.disaggregated:
        has_ranks = any(service.pool.dp > 1 for service in deployment.services)  # each has a prefix cache of its own
        policies |= {"--cache-threshold": _match_threshold(deployment), "--dp-aware": has_ranks}
    else:
        policies |= {"--cache-threshold": 1.0, "--balance-abs-threshold": 0, "--balance-rel-threshold": 1.0}
    options = policies | _serving(deployment, port) | {"--api-key": Variable.API_KEY}
    workers = _workers(deployment, "--pd-disaggregation", bootstrap)
    return Process(("python3", "-m", "sglang_router.launch_router"), workers + flags(options))


def vllm_router(deployment: ExportedDeployment, port: Port = ROUTER_PORT, ranks: int = 1) -> Process:
    """The process of vllm-router, which chooses among `ranks` attention ranks of every instance."""
    caching = (service for service in deployment.services if service.prefix_cache and service.role.prefills)
    prefix_tokens = max((service.prefix_tokens * service.pool.dp // ranks for service in caching), default=0)
    characters = TOKEN_CHARACTERS * prefix_tokens
    open_requests = 2 * sum(service.streams * len(service.instances) for service in deployment.services)
    options: Options = {
        "--intra-node-data-parallel-size": ranks if ranks > 1 else None,
        "--max-tree-size": characters if characters > USUAL_TREE_CHARACTERS else None,
        "--max-concurrent-requests": open_requests if open_requests > USUAL_OPEN_REQUESTS else None,
    }
    options = _vllm_policies(deployment) | _serving(deployment, port) | options
    return Process(("vllm-router",), _workers(deployment, "--vllm-pd-disaggregation") + flags(options))


def _vllm_policies(deployment: ExportedDeployment) -> Options:
    """`cache_aware` has every worker tokenize every prompt, so it is only for prompts that repeat.

    Between prefill and decode, `power_of_two` takes vLLM's loads for 0 and picks at random, which is worse than turns.
    Elsewhere it lets prompts bunch up at an instance, so a fleet that was replayed for a TTFT limit takes turns too.
    """
    promise = tasks.promise(deployment.plan.problem)
    by_load = "round_robin" if promise.share and math.isfinite(promise.slo.ttft_s) else "power_of_two"
    threshold: Options = {"--cache-threshold": _match_threshold(deployment)}
    if not deployment.disaggregated:
        return {"--policy": "cache_aware" if deployment.prompts_repeat else by_load} | threshold
    prefill = "cache_aware" if deployment.prompts_repeat else "round_robin"
    return {"--prefill-policy": prefill, "--decode-policy": "round_robin"} | threshold


def guarded(router: Process) -> Process:
    """A vllm-router that takes only the key that its workers take. By itself it would lend that key to anyone."""
    env: dict[str, Value] = {"OPENAI_API_KEY": Variable.API_KEY}
    return replace(router, env=env, program_with_key=("python3", "-c", GUARDED_VLLM_ROUTER))


def _workers(deployment: ExportedDeployment, split_flag: str, bootstrap: Port | None = None) -> tuple[Argument, ...]:
    if not deployment.disaggregated:
        return flags({"--worker-urls": tuple(map(address, deployment.instances))})
    prefill: list[Argument] = []
    for instance in deployment.prefill_instances:
        bootstrap_port = [bootstrap.number(instance.first_gpu)] if bootstrap else []
        prefill.append(("--prefill", address(instance), *bootstrap_port))
    decode = [("--decode", address(instance)) for instance in deployment.decode_instances]
    return (split_flag,), *prefill, *decode


def _serving(deployment: ExportedDeployment, port: Port) -> Options:
    timeout = timeout_s(deployment)
    return {
        "--request-timeout-secs": timeout if timeout > USUAL_TIMEOUT_S else None,
        "--host": Variable.ROUTER_ADDRESS,
        "--port": port,
        "--prometheus-host": Variable.ROUTER_ADDRESS,
        "--prometheus-port": port.base + METRICS_OFFSET,
    }


def _match_threshold(deployment: ExportedDeployment) -> float | None:
    cache = deployment.plan.prefix_cache
    return round(cache.ceiling / 2, 3) if cache and cache.ceiling / 2 < USUAL_MATCH else None
