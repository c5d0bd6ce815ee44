"""NVIDIA Dynamo runs each engine inside a module of its own, and its operator adds the flags that join the nodes."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from costmodel.errors import InputError
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.process import File, Options, Process, Variable, flags
from moeplan.launch.service import ROUTER_PORT, Service

VERSION = "1.6.1"
EVENTS = {"publisher": "zmq", "topic": "kv-events", "endpoint": "tcp://*:20080"}  # the ranks' ports start here
# Its frontend parses the answers, and takes no key. The engine keeps its reasoning parser, for structured output.
HTTP_API = "--tool-call-parser", "--enable-auto-tool-choice", "--enable-scale-out", "--api-key", "VLLM_API_KEY"
SGLANG_JOINING = "--dist-init-addr", "--nnodes", "--node-rank"
VLLM_JOINING = (
    *("--data-parallel-size-local", "--data-parallel-address", "--data-parallel-rpc-port"),
    *("--nnodes", "--node-rank", "--master-addr", "--master-port", "VLLM_NIXL_SIDE_CHANNEL_HOST"),
)


def _sglang(process: Process, service: Service) -> Process:
    if service.system.stages_transfers and service.role.sends_cache and service.pool.pp > 1:
        raise InputError(
            "Dynamo sends caches with NIXL, which has no staging buffers for a pipeline whose attention TP differs "
            "from decode's. Plan with equal ones, or export with --target lws."
        )
    options: Options = {
        "--disaggregation-transfer-backend": "nixl" if service.role.disaggregated else None,
        "--kv-events-config": EVENTS if _publishes_prefixes(service) else None,
    }
    return process.without("--port", *SGLANG_JOINING).changed(options)


def _vllm(process: Process, service: Service) -> Process:
    if service.prefill_cp > 1 and service.nodes > 1:
        raise InputError(
            f"Dynamo's operator does not count prefill context parallelism when it joins the {service.nodes} nodes of "
            f"a {service.name} instance. Pin prefill.cp=1, or export with --target lws."
        )
    options: Options = {
        "--disaggregation-mode": service.pool.phase if service.role.disaggregated else None,
        "--kv-events-config": EVENTS | {"enable_kv_cache_events": True} if _publishes_prefixes(service) else None,
    }
    process = replace(process, arguments=(("--model", Variable.MODEL), *process.arguments[1:]))
    return process.without("--host", "--port", "--api-server-count", *VLLM_JOINING).changed(options)


def _trtllm(process: Process, service: Service) -> Process:
    """The module takes none of `trtllm-serve`'s flags."""
    config = process.value("--config")
    assert isinstance(config, File) and isinstance(config.content, dict)
    trust = {"trust_remote_code": True} if ("--trust_remote_code",) in process.arguments else {}
    options: Options = {
        "--model-path": Variable.MODEL,
        "--extra-engine-args": File(config.name, config.content | trust),
        "--publish-metrics": True,
        "--disaggregation-mode": service.pool.phase if service.role.disaggregated else None,
        "--publish-kv-events": _publishes_prefixes(service),
    }
    return replace(process, arguments=flags(options), mpi_wrapper=None)


def _publishes_prefixes(service: Service) -> bool:
    return service.role.prefills and service.prompts_repeat


class Backend(NamedTuple):
    version: str  # the engine's version, as Dynamo pins it
    dialect: str | None  # the launcher's version with the same flags; None for its default
    image: str
    adapt: Callable[[Process, Service], Process]


BACKENDS = {
    "sglang": Backend("0.5.21", "0.5.20", f"nvcr.io/nvidia/ai-dynamo/sglang-runtime:{VERSION}", _sglang),
    "vllm": Backend("0.31.0", None, f"nvcr.io/nvidia/ai-dynamo/vllm-runtime:{VERSION}", _vllm),
    "trtllm": Backend("1.3", "1.3", f"nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:{VERSION}", _trtllm),
}


def server(engine: str, launcher: Launcher, service: Service) -> Process:
    """The one process that all nodes of an instance start from."""
    process = BACKENDS[engine].adapt(launcher.leaders[service.name], service)
    parsers = launcher.deployment.chat_format.parsers("dynamo")
    options: Options = {
        "--served-model-name": launcher.deployment.given_name,
        "--dyn-tool-call-parser": parsers.tools,
        "--dyn-reasoning-parser": parsers.reasoning,
    }
    return replace(process.without(*HTTP_API).changed(options), program=("python3", "-m", f"dynamo.{engine}"))


def frontend(launcher: Launcher) -> Process:
    """The router, which finds the instances by itself.

    `kv` weighs their load too. Unlike `least-loaded`, it lets decode get ready while a prompt is being prefilled.
    """
    deployment = launcher.deployment
    mode = "kv" if deployment.prompts_repeat or deployment.disaggregated else "least-loaded"
    return Process(("python3", "-m", "dynamo.frontend"), flags({"--http-port": ROUTER_PORT, "--router-mode": mode}))
