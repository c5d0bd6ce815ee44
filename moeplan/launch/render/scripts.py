"""The shell scripts, and the files that they read."""

from collections.abc import Mapping
from typing import Any

import yaml

from moeplan.documents.wording import fleet_text, headline
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.notes import checkpoint_needed
from moeplan.launch.process import File
from moeplan.launch.render.bash import path_variable, quote
from moeplan.launch.render.templating import comment, environment
from moeplan.launch.service import ROUTER_PORT

TEMPLATES = environment(quote)
TEMPLATES.globals.update(checkpoint_needed=checkpoint_needed, fleet_text=fleet_text, path_variable=path_variable)


def scripts(launcher: Launcher, srun_options: Mapping[str, str] | None = None) -> dict[str, str]:
    """By file name. `srun_options` has, by pool, more options in bash for the `srun` that starts its MPI tasks."""
    deployment, router, benchmark = launcher.deployment, launcher.router(), launcher.benchmark()
    workers = {service.name: launcher.worker(service) for service in deployment.services if service.nodes > 1}

    def script(name: str, **values: Any) -> str:
        values |= {"launcher": launcher, "deployment": deployment, "headline": headline(deployment.plan)}
        values["srun_options"] = srun_options or {}
        return TEMPLATES.get_template(f"{name}.sh.j2").render(values)

    texts = {f"{s.name}.sh": script("pool", service=s, worker=workers.get(s.name)) for s in deployment.services}
    texts |= {
        "node.sh": script("node", runs=_runs(launcher)),
        "router.sh": script("router", process=router, port=ROUTER_PORT.base),
        "benchmark.sh": script("benchmark", process=benchmark, port=ROUTER_PORT.base),
        "common.sh": script("common"),
    }
    processes = *launcher.leaders.values(), *workers.values(), router, benchmark
    files = {file.name: file for process in processes for file in process.files}
    return texts | {
        name: file_text(file, launcher.disclaimer) for name, file in files.items() if not path_variable(file)
    }


def _runs(launcher: Launcher) -> dict[int, list[tuple[str, int, int]]]:
    """By node: each script to run there, with its instance and rank. Under MPI, the first node starts the others."""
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
