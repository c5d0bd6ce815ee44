"""What each engine supplies: the processes of its servers, its router and its benchmark."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from moeplan.launch.deployment import ExportedDeployment
from moeplan.launch.engines.benchmarks import Traffic, vllm_benchmark
from moeplan.launch.engines.routers import vllm_router
from moeplan.launch.process import Process
from moeplan.launch.service import Service


class Launcher(ABC):
    title: ClassVar[str]

    def __init__(self, deployment: ExportedDeployment) -> None:
        self.deployment, self._engine = deployment, deployment.services[0].system.engine
        self.version = self._engine.version

    def since(self, version: str) -> bool:
        return version in self._engine.versions

    @property
    def disclaimer(self) -> str:
        return f"Checked against the source of {self.title} {self.version}; not launched on a cluster."

    @cached_property
    def leaders(self) -> dict[str, Process]:
        return {service.name: self.leader(service) for service in self.deployment.services}

    @abstractmethod
    def leader(self, service: Service) -> Process:
        """What runs on an instance's first node."""

    def worker(self, service: Service) -> Process:
        """What runs on each of its other nodes."""
        return self.leaders[service.name]

    def router(self) -> Process:
        """By default vLLM's router and benchmark client, which work with any OpenAI-compatible server."""
        return vllm_router(self.deployment)

    @property
    def ranks_unrouted(self) -> str | None:
        """Why its router sends a prompt to the instance that has its prefix, but not to the attention rank."""
        return None

    def benchmark(self) -> Process:
        return vllm_benchmark(Traffic.of(self.deployment.plan))

    @abstractmethod
    def notes(self, service: Service) -> Iterator[str]:
        """Where this engine may not run the pool as planned."""
