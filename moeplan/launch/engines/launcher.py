"""What each engine supplies: the processes of its servers, its router and its benchmark."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from costmodel.errors import InputError
from moeplan.launch.deployment import Deployment
from moeplan.launch.engines.benchmarks import Traffic, vllm_benchmark
from moeplan.launch.engines.routers import vllm_router
from moeplan.launch.process import Process
from moeplan.launch.service import Service


class Launcher(ABC):
    title: ClassVar[str]
    versions: ClassVar[tuple[str, ...]]  # those whose source was read, oldest first

    def __init__(self, deployment: Deployment, version: str | None = None) -> None:
        self.deployment = deployment
        self.version = self.versions[-1] if version is None else self._known_version(version)

    def _known_version(self, asked: str) -> str:
        """Within the release series that was asked for: the newest known version not above it, or else the oldest."""
        wanted = _parse_version(asked)
        series = [known for known in self.versions if _parse_version(known)[:2] == (*wanted, 0)[:2]]
        if not series:
            raise InputError(
                f"there are no launch files for {self.title} {asked!r}. "
                f"Give --engine-version one of {', '.join(self.versions)}."
            )
        return [series[0], *(known for known in series if _parse_version(known) <= wanted)][-1]

    def since(self, version: str) -> bool:
        return _parse_version(self.version) >= _parse_version(version)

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

    def benchmark(self) -> Process:
        return vllm_benchmark(Traffic.of(self.deployment.plan))

    @abstractmethod
    def notes(self, service: Service) -> Iterator[str]:
        """Where this engine may not run the pool as planned."""


def _parse_version(version: str) -> tuple[int, ...]:
    """`v1.3.0rc27` gives (1, 3, 0). Text that is not a version gives ()."""
    match = re.fullmatch(r"v?([0-9]{1,4}(?:\.[0-9]{1,4})*)(?:\.?(?:rc|post|dev)[0-9]*)?", version.strip())
    return tuple(map(int, match[1].split("."))) if match else ()
