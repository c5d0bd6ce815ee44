"""What each engine supplies: the processes of its servers, its router and its benchmark."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from moeplan.launch.deployment import ExportedDeployment
from moeplan.launch.engines.clients import Client
from moeplan.launch.process import Port, Process
from moeplan.launch.service import ROUTER_PORT, Service


class Launcher(ABC):
    title: ClassVar[str]

    def __init__(self, deployment: ExportedDeployment) -> None:
        self.deployment = deployment
        self._engine = deployment.services[0].system.engine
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

    @abstractmethod
    def router(self, port: Port = ROUTER_PORT) -> Process: ...

    @property
    def has_router(self) -> bool:
        """Whether a router is started. A benchmark calls a lone instance directly."""
        return not self.deployment.is_alone

    def forced_acceptance(self, service: Service) -> float | None:
        """The tokens per step that drafts are forced to yield, or None.

        A lone instance is held to the plan's number, since random prompts say nothing of real ones.
        """
        accept_length = service.pool.accept_length
        return round(accept_length, 4) if accept_length and service.drafts and self.deployment.is_alone else None

    @property
    def prefixes_unrouted(self) -> str | None:
        """Why its router does not even send a prompt to the instance that has its prefix."""
        return None

    @property
    def ranks_unrouted(self) -> str | None:
        """Why its router sends a prompt to the instance that has its prefix, but not to the attention rank."""
        return None

    @abstractmethod
    def client(self) -> Client:
        """The program that sends a benchmark's requests."""

    def early_rebalance(self, service: Service, usual: int) -> int | None:
        """The steps between rebalances in a trial. A fleet keeps the engine's number, since each one pauses it."""
        return service.steps_between_rebalances(usual) if self.deployment.is_trial else None

    @abstractmethod
    def left_open_by_servers(self) -> Iterator[str]:
        """Sentences that say which of the servers' routes API_KEY guards, and which it does not."""

    @abstractmethod
    def left_open_by_router(self) -> Iterator[str]: ...

    @abstractmethod
    def notes(self, service: Service) -> Iterator[str]:
        """Notes on where this engine may not run the pool as planned."""
