"""The scripts around the engine's commands. Their shared functions are in common.sh, beside this file."""

from importlib.resources import files
from itertools import groupby

from moeplan.documents.wording import fleet_text, headline
from moeplan.launch.deployment import Process
from moeplan.launch.launcher import Launcher, array
from moeplan.launch.notes import checkpoint_needed
from moeplan.launch.service import ROUTER_PORT, SERVER_PORT, Service
from moeplan.launch.shell import beside, comment, word


def scripts(launcher: Launcher) -> dict[str, str]:
    pools = {f"{service.name}.sh": _pool(launcher, service) for service in launcher.deployment.services}
    return pools | {
        "node.sh": _node(launcher),
        "router.sh": _router(launcher),
        "benchmark.sh": _benchmark(launcher),
        "common.sh": _common(launcher),
    }


def started(launcher: Launcher) -> list[Process]:
    """The runs of the pools' scripts that start the whole fleet, by node."""
    return [p for p in launcher.deployment.processes if p.rank == 0 or not launcher.starts_every_node]


def _header(launcher: Launcher, purpose: str) -> str:
    return f"#!/usr/bin/env bash\n{comment(purpose, headline(launcher.deployment.plan), launcher.disclaimer)}"


def _script(launcher: Launcher, purpose: str, usage: str, *body: str) -> str:
    start = [f"usage={word(usage)}", 'source "$(dirname "${BASH_SOURCE[0]}")/common.sh"']
    return "\n".join([_header(launcher, purpose), *start, "", *body, ""])


def _common(launcher: Launcher) -> str:
    deployment = launcher.deployment
    if deployment.checkpoint is None:
        model = f"[[ ${{MODEL:-}} ]] || fail {word(checkpoint_needed(deployment))}"
    else:
        model = f"[[ ${{MODEL:-}} ]] || MODEL={word(deployment.checkpoint)}"
    functions = files("moeplan.launch").joinpath("common.sh").read_text(encoding="utf-8")
    settings = [f"node_count={deployment.nodes}", f"server_port={SERVER_PORT}", model]
    return "\n".join([_header(launcher, "What the other scripts share."), functions, *settings, ""])


def _pool(launcher: Launcher, service: Service) -> str:
    seats = (word(" ".join(map(str, [i.first_gpu, *i.nodes]))) for i in service.instances)
    body = [
        comment("For each instance: its first GPU, then its nodes."),
        array("seats", seats),
        f"ranks={1 if launcher.starts_every_node else service.nodes}",
        'take_seat "$@"',
        "shift 2",
        "",
    ]
    if service.pool.gpus < service.system.gpu.gpus_per_node:
        runtimes = ["CUDA", "HIP"] if service.on_amd else ["CUDA"]
        body += [f"export {runtime}_VISIBLE_DEVICES=$(own_gpus {service.pool.gpus})" for runtime in runtimes]
    part = "one instance" if launcher.starts_every_node else "one node of one instance"
    purpose = f"Starts {part} of the pool {fleet_text([service.pool])}."
    usage = f"{service.name}.sh INSTANCE RANK [ENGINE OPTION...]"
    return _script(launcher, purpose, usage, *body, launcher.server(service).bash())


def _node(launcher: Launcher) -> str:
    cases = []
    for node, processes in groupby(started(launcher), key=lambda process: process.node):
        runs = [f'bash {beside(f"{p.service.name}.sh")} {p.instance} {p.rank} "$@"' for p in processes]
        together = "".join(f"\n    {run} & pids+=($!)" for run in runs) + "\n    wait_for_all"
        cases.append(f"  {node}) exec {runs[0]} ;;" if len(runs) == 1 else f"  {node}){together} ;;")
    idle = "is idle, or is started from its instance's first node" if launcher.starts_every_node else "is idle"
    return _script(
        launcher,
        "Starts all that the plan puts on one node.",
        "node.sh NODE [ENGINE OPTION...]",
        'need_number NODE "${1-}" "$node_count"',
        "node=$1",
        "shift",
        "case $node in",
        *cases,
        f'  *) echo "Node $node {idle}." >&2 ;;',
        "esac",
    )


def _router(launcher: Launcher) -> str:
    purpose = f"Starts the router on port {ROUTER_PORT}, once the instances are up."
    return _script(launcher, purpose, "router.sh [ROUTER OPTION...]", "read_hosts", launcher.router().bash())


def _benchmark(launcher: Launcher) -> str:
    purpose = "Sends the plan's mean request at the plan's rate. A prefix that all prompts share gives the cache hits."
    target = f"URL=${{URL:-http://127.0.0.1:{ROUTER_PORT}}}"
    return _script(launcher, purpose, "[URL=...] benchmark.sh [OPTION...]", target, launcher.benchmark().bash())
