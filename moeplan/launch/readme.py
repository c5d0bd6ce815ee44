"""launch/README.md: which script runs on which node."""

from collections.abc import Iterator, Sequence

from moeplan.documents.wording import headline, pool_text
from moeplan.launch.launcher import Launcher
from moeplan.launch.service import ROUTER_PORT, Instance, Service
from moeplan.launch.shell import one_line
from moeplan.launch.traffic import Traffic


def readme(launcher: Launcher, notes: Sequence[str]) -> str:
    deployment = launcher.deployment
    sections = [
        "# Launch files",
        f"{one_line(headline(deployment.plan))}.\n\n**{launcher.disclaimer}** Try one instance of each pool first.",
        *(["## Before you start", "\n".join(f"- {note}" for note in notes)] if notes else []),
        "## Start",
        _steps(launcher),
        "## What runs where",
        "\n".join(_table(launcher)),
        " ".join(_numbering(launcher)),
        "## Experts",
        "\n".join(f"- {service.name}: {experts_text(service)}." for service in deployment.services),
    ]
    if any(service.balanced_online for service in deployment.services):
        sections += ["## Record expert loads", launcher.recording()]
    return "\n\n".join(sections) + "\n"


def experts_text(service: Service) -> str:
    if service.placement:
        return "fixed placement, balancer off"
    if service.balanced_online:
        return "online balancer"
    return "checkpoint order" if service.pool.ep > 1 else "no expert parallelism"


def _steps(launcher: Launcher) -> str:
    deployment, traffic = launcher.deployment, Traffic.of(launcher.deployment.plan)
    hosts = f"List the {deployment.nodes} nodes in `hosts.txt` here, one address a line, node 0 first."
    if deployment.nodes == 1:
        hosts = "If the router runs on another machine, put the node's address in `hosts.txt` here."
    slurm = ""
    if launcher.starts_every_node and any(service.nodes > 1 for service in deployment.services):
        slurm = (
            "\n   An instance's first node starts its others with `srun`, so run inside a Slurm allocation, and list"
            "\n   the nodes by Slurm's names and in its order."
        )
    return f"""\
1. {hosts} Put this folder on every node.
2. On node N, run `./node.sh N`.{slurm}
3. When the instances are up, run `./router.sh` on any machine. It serves on port {ROUTER_PORT}.
4. There, `./benchmark.sh` sends prompts of {traffic.cached_len:,} shared and {traffic.new_len:,} new tokens, for \
{traffic.output_len:,} output tokens each.
   The plan predicts {deployment.plan.tok_s:,.0f} output tokens per second once the batches are full.

Further arguments go to the engine, the router or the benchmark, and `MODEL` names another checkpoint.
The context length is {deployment.context:,} tokens, for the plan's longest request; raise it if yours are longer.
The servers listen on all interfaces without authentication, and run any code that the checkpoint ships."""


def _table(launcher: Launcher) -> Iterator[str]:
    yield "| Nodes | GPUs on each | Layout | Port | `node.sh` runs |\n|---|---|---|---|---|"
    rows = [(i, service, n) for service in launcher.deployment.services for n, i in enumerate(service.instances)]
    for instance, service, number in sorted(rows, key=lambda row: row[0]):
        gpus = range(instance.first_gpu, instance.first_gpu + service.pool.gpus // service.nodes)
        rank = "RANK" if service.nodes > 1 and not launcher.starts_every_node else "0"
        cells = _nodes(instance), _span(gpus), pool_text(service.pool), instance.port
        yield f"| {' | '.join(map(str, cells))} | `./{service.name}.sh {number} {rank}` |"


def _nodes(instance: Instance) -> str:
    nodes = instance.nodes
    return _span(nodes) if nodes == list(range(nodes[0], nodes[-1] + 1)) else ", ".join(map(str, nodes))


def _span(numbers: Sequence[int]) -> str:
    return f"{numbers[0]}–{numbers[-1]}" if len(numbers) > 1 else str(numbers[0])


def _numbering(launcher: Launcher) -> Iterator[str]:
    deployment = launcher.deployment
    problem = deployment.plan.problem
    yield "An instance's first node has rank 0 and takes its requests."
    if problem.prefill_gpu:
        first = 1 + max(node for instance in deployment.instances("decode") for node in instance.nodes)
        yield f"The nodes from {first} on have {one_line(problem.gpu_spec('prefill').name)}."
    for gpu in {service.system.gpu.name: service.system.gpu for service in deployment.services}.values():
        if (width := gpu.domain_gpus // gpu.gpus_per_node) > 1:
            yield f"Each run of {width} nodes of {one_line(gpu.name)}, from the first on, must be one NVLink domain."
    if len({process.node for process in deployment.processes}) < deployment.nodes:
        yield "A node that is not in the table stays idle, but needs its line in `hosts.txt`."
