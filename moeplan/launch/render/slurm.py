"""One Slurm job that allocates the plan's nodes and runs the shell scripts on them."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from costmodel.errors import InputError
from costmodel.specs import Gpu
from moeplan.documents.wording import headline
from moeplan.launch.render.bash import quote
from moeplan.launch.render.scripts import TEMPLATES, scripts
from moeplan.launch.render.target import Target
from moeplan.launch.render.templating import Escaped
from moeplan.launch.service import ROUTER_PORT, Service
from moeplan.launch.site import SLURM_NAME, option

JOB = "job.sbatch"


class Kind(NamedTuple):
    """Nodes that one set of #SBATCH lines can ask for. A job with several kinds is a heterogeneous job."""

    gpu: Gpu
    partition: str | None
    segment: int  # how many nodes at a time must share an NVLink domain


class Slurm(Target):
    options = frozenset(
        {"listen", "name", "account", "partition", "prefill_partition", "time", "weights_volume"}
        | {"image", "prefill_image", "router_image", "benchmark_image"}
    )
    readme_template = "README-slurm.md.j2"
    submits = True

    @property
    def disclaimer(self) -> str:
        return f"{super().disclaimer} The job was never submitted to Slurm or run on GPUs."

    def files(self) -> dict[str, str]:
        self._check()
        services = self.deployment.services
        job = TEMPLATES.get_template(f"{JOB}.j2").render(
            target=self,
            deployment=self.deployment,
            headline=headline(self.deployment.plan),
            headers=[self._header(kind, nodes) for kind, nodes in self._parts.items()],
            parts=list(self._parts.values()),
            router_port=ROUTER_PORT.base,
        )
        mpi = {
            service.name: self.step_options(service.instances[0].nodes[0], self.given_image(service))
            for service in services
        }
        return {JOB: job} | scripts(self, mpi)

    def _check(self) -> None:
        site = self.site
        for field, _ in site.given():
            if not site.image and (field.endswith("_image") or field == "weights_volume"):
                raise InputError(f"{option(field)} is for containers. Give --image too, or drop it.")
        if site.weights and not site.weights.on_nodes:
            raise InputError(f"Slurm has no volume claims. Give --weights-volume a folder, not {site.weights.source}.")
        if site.prefill_partition and not self.two_gpu_kinds:
            raise InputError("--prefill-partition is for plans made with --prefill-gpu. Give only --partition.")
        for service in self.deployment.services:
            if self.starts_itself(service) and len({self._part_of(node) for node in service.instances[0].nodes}) > 1:
                raise InputError(
                    f"the {service.name} pool's MPI tasks would span racks of different sizes, which one job step "
                    f"cannot. Plan again with --max-instance-gpus {service.system.gpu.domain_gpus}."
                )

    def starts_itself(self, service: Service) -> bool:
        """Whether the pool's script calls `srun`, for an MPI task on each GPU."""
        return bool(self.launcher.leaders[service.name].mpi_wrapper)

    @cached_property
    def _parts(self) -> dict[Kind, list[int]]:
        """The plan's nodes, segment by segment. Idle nodes are not asked for."""
        parts: dict[Kind, list[int]] = {}
        for service in self.deployment.services:
            gpu = service.system.gpu
            partition = self.site.partition
            if service.role.sends_cache and self.site.prefill_partition:
                partition = self.site.prefill_partition
            width = gpu.domain_gpus // gpu.gpus_per_node
            for instance in service.instances:
                for start in range(0, service.nodes, width):
                    segment = instance.nodes[start : start + width]
                    nodes = parts.setdefault(Kind(gpu, partition, len(segment)), [])
                    nodes += [node for node in segment if node not in nodes]
        return parts

    def _part_of(self, node: int) -> int:
        return next(number for number, nodes in enumerate(self._parts.values()) if node in nodes)

    def _header(self, kind: Kind, nodes: list[int]) -> list[Escaped]:
        """The #SBATCH options of one kind of node. Slurm reads them without a shell, so each has passed a pattern."""
        placed = [
            (service, instance)
            for service in self.deployment.services
            for instance in service.instances
            if instance.nodes[0] in nodes
        ]
        gpus = max(
            (instance.first_gpu + service.node_gpus for service, instance in placed), default=kind.gpu.gpus_per_node
        )
        has_host_cache = any(service.pool.host_gib_per_gpu for service, _ in placed)
        options = {
            "job-name": self.name,
            "account": self.site.account,
            "partition": kind.partition,
            "time": self.site.time,
            "nodes": len(nodes),
            "segment": kind.segment if kind.segment > 1 else None,
            "ntasks-per-node": gpus if any(self.starts_itself(service) for service, _ in placed) else 1,
            "gpus-per-node": f"{_gpu_type(kind.gpu)}:{gpus}" if self._names_gpu_types else gpus,
            "mem": "0" if has_host_cache else None,  # all of it; --exclusive grants only the CPUs
        }
        return [*(Escaped(f"--{name}={value}") for name, value in options.items() if value), Escaped("--exclusive")]

    @property
    def _names_gpu_types(self) -> bool:
        return self.two_gpu_kinds and not self.site.prefill_partition

    def step_options(self, node: int, image: str | None) -> Escaped:
        """The options, in bash, of an `srun` that starts on this node of the plan."""
        words = ["--overlap"]
        if len(self._parts) > 1:
            words.append(f"--het-group={self._part_of(node)}")
        if image:
            weights = quote(f",{self.site.weights.source}:{self.site.weights.mount}") if self.site.weights else ""
            words += [quote(f"--container-image={image}"), f'--container-mounts="$here:$here"{weights}']
            words.append('--container-workdir="$here"')
        return Escaped(" ".join(words))

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        site = self.site
        if missing := [field for field in ("account", "partition", "time") if not getattr(site, field)]:
            yield f"Assumed Slurm's defaults for {', '.join(map(option, missing))}."
        if not (site.listen or self.deployment.is_alone):
            yield "Assumed that clients run on the router's node. For others, give --listen 0.0.0.0 and set API_KEY."
        if not site.image:
            yield "Assumed that the engine, router and benchmark are on the nodes' PATH. Otherwise give --image."
        elif not (site.router_image and site.benchmark_image):
            yield (
                "Assumed that --image also has the router and the benchmark. "
                "Otherwise give --router-image and --benchmark-image."
            )
        folders = " and ".join(self.deployment.checkpoint_folders)
        if site.image and not site.weights and folders:
            yield f"Assumed that the container has the checkpoint at {folders}. Otherwise give --weights-volume."
        if self._names_gpu_types:
            names = " and ".join(dict.fromkeys(kind.gpu.name for kind in self._parts))
            yield f"Assumed that Slurm calls the GPU types {names}. Otherwise give --partition and --prefill-partition."
        if any(kind.segment > 1 for kind in self._parts):
            yield (
                "Assumed that Slurm's block topology has a block for each rack, and that a rack's host names sort "
                "together. --segment then keeps an instance in one rack."
            )


def _gpu_type(gpu: Gpu) -> str:
    if not re.fullmatch(SLURM_NAME[0], gpu.name, re.ASCII) or "," in gpu.name:
        raise InputError(
            f"{gpu.name!r} cannot be a GPU type in Slurm. "
            "Choose the two kinds of node with --partition and --prefill-partition."
        )
    return gpu.name
