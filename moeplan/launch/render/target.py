"""A way to start a plan: what `export --target` chooses."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from costmodel.errors import InputError
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.render.readme import readme
from moeplan.launch.render.scripts import scripts
from moeplan.launch.service import Instance, Service
from moeplan.launch.site import DEFAULT_NAME, Site, option


class Target(ABC):
    options: ClassVar[frozenset[str]] = frozenset()  # the fields of Site that it reads
    readme_template: ClassVar[str]

    def __init__(self, launcher: Launcher, site: Site) -> None:
        self.launcher, deployment = launcher, launcher.deployment
        self.deployment, self.site, self.name = deployment, site, site.name or DEFAULT_NAME
        self.engine = str(deployment.services[0].system.engine.launcher)
        for field, _ in site.given():
            if field.startswith("prefill_") and not deployment.disaggregated:
                raise InputError(f"{option(field)} is for prefill pools, and this plan is aggregated. Drop it.")
        for name, folder in deployment.checkpoint_folders.items():
            if site.weights and not site.weights.holds(folder):
                raise InputError(
                    f"{name} {folder!r} lies outside {site.weights.mount!r}, where the weights' volume is mounted. "
                    "Give a path below that, or mount it elsewhere with --weights-volume SOURCE:MOUNT."
                )

    @staticmethod
    def dialect(engine: str, asked: str | None) -> str | None:
        """The version whose flags the launcher is to write."""
        return asked

    @property
    def engine_version(self) -> str:
        return str(self.launcher.version)

    @property
    def disclaimer(self) -> str:
        return self.launcher.disclaimer

    @property
    def two_gpu_kinds(self) -> bool:
        return len({service.system.gpu for service in self.deployment.services}) > 1

    @property
    def cache_env(self) -> dict[str, str]:
        """A checkpoint that is named by its Hugging Face id is kept on the weights' volume."""
        weights, by_id = self.site.weights, self.deployment.checkpoints != self.deployment.checkpoint_folders
        return {"HF_HOME": weights.mount} if weights and by_id else {}

    def given_image(self, service: Service) -> str | None:
        return (service.role.sends_cache and self.site.prefill_image) or self.site.image

    def file_of(self, service: Service) -> str:
        return f"{service.name}.sh"

    def port(self, instance: Instance) -> int | None:
        """Where the router calls an instance."""
        return instance.port

    def ranks_unrouted(self, service: Service) -> str | None:
        """Why the router sends a prompt to the instance that has its prefix, but not to the attention rank."""
        fault = self.launcher.ranks_unrouted
        return fault and f"{fault}. Pin dp=1 for this pool, or export with --target dynamo"

    def notes(self) -> Iterator[str]:
        """What was assumed in place of an option, what the cluster must provide, and what the router cannot do."""
        for service in self.deployment.services:
            ranks, fault = service.pool.dp, self.ranks_unrouted(service)
            if service.prefix_cache and service.role.prefills and ranks > 1 and fault:
                yield (
                    f"{service.name}: The hit rate will be lower than planned. Each of an instance's {ranks} attention "
                    f"ranks has its own prefix cache, and the router picks only the instance: {fault}."
                )

    def readme(self, notes: Sequence[str]) -> str:
        return readme(self.launcher, notes, self.readme_template, target=self)

    @abstractmethod
    def files(self) -> dict[str, str]:
        """By name, all but the README."""


class Shell(Target):
    readme_template = "README.md.j2"

    def files(self) -> dict[str, str]:
        return scripts(self.launcher)
