"""llm-d's router chooses the attention rank, so each rank has a port. A sidecar in each decode pod calls prefill."""

from typing import NamedTuple

from costmodel.errors import InputError
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.process import Options, Process, StartRank, Variable
from moeplan.launch.service import Service

FIRST_PORT = 8000
FIRST_PORT_BEHIND_SIDECAR = 8200
MAX_PORTS = 8  # the most that the router can list; vLLM's supervisor takes the next one
CONNECTORS = {"sglang": "sglang", "vllm": "nixlv2"}


class Servers(NamedTuple):
    leader: Process
    worker: Process
    health_port: int
    ready_path: str = "/health"


def ranks_per_pod(service: Service) -> int:
    """The attention ranks in a pod; 0 if one spans several pods, and only the instance's first pod takes requests."""
    return 0 if service.pool.dp % service.nodes else service.pool.dp // service.nodes


def ports(service: Service) -> range:
    """The ports of a pod that the router calls."""
    return range(FIRST_PORT, FIRST_PORT + max(1, ranks_per_pod(service)))


def servers(engine: str, launcher: Launcher, service: Service) -> Servers:
    if len(ports(service)) > MAX_PORTS:
        raise InputError(
            f"llm-d's router reaches {MAX_PORTS} attention ranks in a pod, and the {service.name} pool has "
            f"{len(ports(service))}. Pin a larger attention_tp, or export with --target lws."
        )
    port = FIRST_PORT_BEHIND_SIDECAR if service.role.receives_cache else FIRST_PORT
    return {"sglang": _sglang, "vllm": _vllm}[engine](launcher, service, port)


def _sglang(launcher: Launcher, service: Service, port: int) -> Servers:
    if not launcher.since("1.0.1"):
        raise InputError(
            f"llm-d needs a port for each attention rank, which moeplan writes for SGLang 1.0, not {launcher.version}. "
            "Use --engine-version 1.0, or export with --target lws."
        )
    if service.pool.dp > 1 and (not ranks_per_pod(service) or min(service.pool.pp, service.nodes) > 1):
        raise InputError(
            f"llm-d needs the same ports in every pod, and the {service.name} pool's attention ranks span several "
            "pods. Pin an attention_tp and a pp that fit a node, or export with --target lws."
        )
    options: Options = {
        "--port": port,
        "--disaggregation-bootstrap-port": port
        if service.role.sends_cache
        else None,  # this server has both on one port
        "--load-balance-method": "round_robin" if service.role.sends_cache else None,
    }
    process = launcher.leaders[service.name].without("--kv-events-config")  # sgl-router's
    process = process.changed(options, SGLANG_RUST_SERVER=1)
    return Servers(process, process, port)


def _vllm(launcher: Launcher, service: Service, port: int) -> Servers:
    leader = launcher.leaders[service.name].changed({"--port": port})
    ranks = ranks_per_pod(service)
    if service.pool.dp == 1 or not ranks:
        return Servers(leader, launcher.worker(service), port)
    leader = leader.without("--api-server-count")  # each rank has its own
    if ranks == 1:  # the supervisor needs two
        process = leader.changed({"--data-parallel-rank": Variable.NODE_RANK})
        return Servers(process, process, port)
    leader = leader.changed(
        {"--data-parallel-multi-port-external-lb": True, "--data-parallel-supervisor-port": port + MAX_PORTS}
    )
    worker = leader.changed({"--data-parallel-start-rank": StartRank(ranks)})
    return Servers(leader, worker, port + MAX_PORTS, "/readyz")


def sidecar(engine: str, service: Service) -> Process:
    """The process of a decode pod's sidecar. Its image names the program."""
    options = {"port": FIRST_PORT, "data-parallel-size": len(ports(service)), "kv-connector": CONNECTORS[engine]}
    arguments = tuple((f"--{name}={value}",) for name, value in options.items())
    env = {"SGLANG_BOOTSTRAP_PORT": FIRST_PORT} if engine == "sglang" else {}
    return Process((), (*arguments, ("--secure-proxy=false",)), env)
