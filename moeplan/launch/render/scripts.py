"""The shell scripts, and the files that they read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import yaml

from moeplan.documents.wording import fleet_text, headline
from moeplan.launch.benchmark.runs import Run
from moeplan.launch.engines.clients import Client
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.engines.routers import address
from moeplan.launch.notes import checkpoint_needed
from moeplan.launch.process import File, Value, Variable
from moeplan.launch.render.bash import key_argument, path_variable, quote
from moeplan.launch.render.templating import Escaped, comment, environment
from moeplan.launch.service import BENCHMARK_ROUTER_PORT, ROUTER_PORT
from moeplan.launch.site import LOOPBACK

if TYPE_CHECKING:
    from moeplan.launch.render.target import Target

TEMPLATES = environment(quote)
TEMPLATES.globals.update(checkpoint_needed=checkpoint_needed, fleet_text=fleet_text, path_variable=path_variable)
TEMPLATES.globals.update(key_argument=key_argument, API_KEY=Variable.API_KEY)
TEMPLATES.filters["code"] = Escaped


def scripts(target: Target, srun_options: Mapping[str, str] | None = None) -> dict[str, str]:
    """The scripts and their files, by name.

    `srun_options` has, by pool, more options in bash for the `srun` that starts its MPI tasks.
    """
    launcher = target.launcher
    deployment = target.deployment
    client = target.launcher.client()
    first = type(launcher)(deployment.first_instances())
    workers = {service.name: launcher.worker(service) for service in deployment.services if service.nodes > 1}

    def script(name: str, **values: Any) -> str:
        values |= {"launcher": launcher, "deployment": deployment, "headline": headline(deployment.plan)}
        values["srun_options"] = srun_options or {}
        return TEMPLATES.get_template(f"{name}.sh.j2").render(values)

    def benchmark(name: str, runs: Sequence[Run], measured: Launcher, **values: Any) -> str:
        return script(name, process=client.process, runs=runs_script(client, runs, metrics_urls(measured)), **values)

    texts = {
        f"{service.name}.sh": script("pool", service=service, worker=workers.get(service.name))
        for service in deployment.services
    }
    port = ROUTER_PORT.base
    benchmark_port = BENCHMARK_ROUTER_PORT.base
    texts["node.sh"] = script("node", runs=_runs(launcher))
    if launcher.has_router:
        texts["router.sh"] = script(
            "router", process=launcher.router(), port=port, listen=target.listen, of_benchmark=False
        )
        texts["benchmark-router.sh"] = script(
            "router",
            process=first.router(BENCHMARK_ROUTER_PORT),
            port=benchmark_port,
            listen=LOOPBACK,
            of_benchmark=True,
        )
    texts["benchmark.sh"] = benchmark("benchmark", target.sweep, first, port=benchmark_port)
    texts["common.sh"] = script("common")
    if deployment.is_alone:
        programs = [process.program[0] for process in (*launcher.leaders.values(), client.process)]
        texts["run.sh"] = script("run-slurm" if target.submits else "run", programs=dict.fromkeys(programs))
    if not deployment.is_trial:
        texts["benchmark-fleet.sh"] = benchmark("benchmark-fleet", target.runs, launcher, url=target.router_url)
    processes = *launcher.leaders.values(), *workers.values()
    files = {file.name: file for process in processes for file in process.files}
    return texts | {
        name: file_text(file, launcher.disclaimer) for name, file in files.items() if not path_variable(file)
    }


def runs_script(client: Client, runs: Sequence[Run], metrics: Sequence[Value]) -> Escaped:
    """Bash that makes the runs, with the client's command line as its arguments. It reads hits from `metrics`."""
    return Escaped(TEMPLATES.get_template("runs.sh.j2").render(client=client, runs=runs, metrics=metrics))


def metrics_urls(launcher: Launcher) -> list[Value]:
    """The metrics of the instances that prefill, where the client does not record the cache hits itself."""
    counters = launcher.client().counters
    deployment = launcher.deployment
    if counters is None or not deployment.prompts_repeat:
        return []
    return [address(instance, path=counters.path) for instance in deployment.prefill_instances or deployment.instances]


def _runs(launcher: Launcher) -> dict[int, list[tuple[str, int, int]]]:
    """The scripts of each node, with their instances and ranks. Under MPI, the first node starts the others."""
    runs: dict[int, list[tuple[str, int, int]]] = {}
    for service in launcher.deployment.services:
        mpi = launcher.leaders[service.name].mpi_wrapper
        for number, instance in enumerate(service.instances):
            for rank, node in enumerate(instance.nodes[:1] if mpi else instance.nodes):
                runs.setdefault(node, []).append((f"{service.name}.sh", number, rank))
    return runs


def file_text(file: File, disclaimer: str) -> str:
    if isinstance(file.content, str):
        return file.content
    text = yaml.safe_dump(file.content, sort_keys=False, default_flow_style=None, width=2**30)
    return f"{comment([disclaimer])}\n{text}"
