"""A way to start a plan: what `export --target` chooses."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import ClassVar, Self

from costmodel.errors import InputError
from costmodel.traffic import SHARED_PREFIX
from moeplan.launch.benchmark.fleet import fleet_run
from moeplan.launch.benchmark.runs import Run
from moeplan.launch.benchmark.sweep import sweep
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.render.readme import readme
from moeplan.launch.render.scripts import scripts
from moeplan.launch.service import ROUTER_PORT, Instance, Service
from moeplan.launch.site import DEFAULT_NAME, LOOPBACK, MAX_NAME, Site, option

TRIAL = "trial"  # its folder, and the end of its name


class Target(ABC):
    options: ClassVar[frozenset[str]] = frozenset()  # the fields of Site that it reads
    readme_template: ClassVar[str]
    submits: ClassVar[bool] = False  # its scripts run as a job on other machines

    def __init__(self, launcher: Launcher, site: Site) -> None:
        self.launcher = launcher
        deployment = launcher.deployment
        self.deployment = deployment
        self.site = site
        self.name = self.fleet_name = site.name or DEFAULT_NAME
        if deployment.is_trial:  # it may run beside the fleet
            self.name = f"{self.name[: MAX_NAME - len(TRIAL) - 1].rstrip('-')}-{TRIAL}"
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
        weights = self.site.weights
        by_id = self.deployment.checkpoints != self.deployment.checkpoint_folders
        return {"HF_HOME": weights.mount} if weights and by_id else {}

    @property
    def listen(self) -> str:
        return self.site.listen or LOOPBACK

    @property
    def router_url(self) -> str:
        """Where a benchmark beside the router finds it."""
        return f"http://{LOOPBACK if self.listen == '0.0.0.0' else self.listen}:{ROUTER_PORT.base}"

    @cached_property
    def trial(self) -> Self:
        """The same target for one instance of each pool."""
        return type(self)(type(self.launcher)(self.deployment.trial()), self.site)

    @cached_property
    def sweep(self) -> list[Run]:
        if self.deployment.is_alone:
            return list(self.deployment.lone_runs)
        prefilling = (service for service in self.deployment.services if service.role.prefills)
        return sweep(self.deployment.plan, not (self.prefixes_unrouted or any(map(self.ranks_unrouted, prefilling))))

    @property
    def runs(self) -> list[Run]:
        """The benchmark of all that this target starts."""
        return self.sweep if self.deployment.is_trial else [fleet_run(self.deployment.plan)]

    def left_open(self) -> Iterator[str]:
        """What API_KEY guards and what it does not, in sentences."""
        yield from self.launcher.left_open_by_router()
        yield from self.launcher.left_open_by_servers()

    def given_image(self, service: Service) -> str | None:
        if service.role.sends_cache and self.site.prefill_image:
            return self.site.prefill_image
        return self.site.image

    def file_of(self, service: Service) -> str:
        return f"{service.name}.sh"

    def port(self, instance: Instance) -> int | None:
        """Where the router calls an instance."""
        return instance.port

    @property
    def prefixes_unrouted(self) -> str | None:
        """Why the router does not even send a prompt to the instance that has its prefix."""
        return self.launcher.prefixes_unrouted

    def ranks_unrouted(self, service: Service) -> str | None:
        """Why the router sends a prompt to the instance that has its prefix, but not to the attention rank."""
        fault = self.launcher.ranks_unrouted
        return f"{fault}. Pin dp=1 for this pool, or export with --target dynamo" if fault else None

    def notes(self) -> Iterator[str]:
        """What was assumed in place of an option, what the cluster must provide, and what the router cannot do."""
        for service in self.deployment.services:
            ranks = service.pool.dp
            fault = self.ranks_unrouted(service)
            if not (service.prefix_cache and service.role.prefills) or self.deployment.is_alone:
                continue
            if service.prefix_cache.conversations == SHARED_PREFIX:  # every rank has it
                continue
            if self.prefixes_unrouted and ranks * len(service.instances) > 1:
                yield f"{service.name}: The hit rate will be far lower than planned: {self.prefixes_unrouted}."
            elif ranks > 1 and fault:
                yield (
                    f"{service.name}: The hit rate will be lower than planned. Each of an instance's {ranks} attention "
                    f"ranks has its own prefix cache, and the router picks only the instance: {fault}."
                )

    def readme(self, notes: Sequence[str]) -> str:
        template = "README-alone.md.j2" if self.deployment.is_alone else self.readme_template
        return readme(self.launcher, notes, template, target=self)

    def all_files(self) -> dict[str, str]:
        if self.deployment.is_alone:
            return self.files()
        return self.files() | {f"{TRIAL}/{name}": text for name, text in self.trial.files().items()}

    @abstractmethod
    def files(self) -> dict[str, str]:
        """The files by name, all but the README and the trial's."""


class Shell(Target):
    options = frozenset({"listen"})
    readme_template = "README.md.j2"

    def files(self) -> dict[str, str]:
        return scripts(self)
