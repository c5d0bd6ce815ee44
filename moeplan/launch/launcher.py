"""What each engine's dialect supplies."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar

from costmodel.errors import InputError
from moeplan.launch.deployment import Deployment
from moeplan.launch.service import Instance, Service
from moeplan.launch.shell import Command

Version = tuple[int, ...]


class Launcher(ABC):
    title: ClassVar[str]
    versions: ClassVar[tuple[str, ...]]  # those whose source was read, oldest first
    starts_every_node: ClassVar[bool] = False  # one run of a script starts a whole instance

    def __init__(self, deployment: Deployment, version: str | None = None) -> None:
        self.deployment = deployment
        self.version = self.versions[-1] if version is None else self._dialect(version)

    def _dialect(self, asked: str) -> str:
        """Within the release series that was asked for: the newest known version not above it, or else the oldest."""
        wanted = _numbers(asked)
        series = [known for known in self.versions if _numbers(known)[:2] == (*wanted, 0)[:2]]
        if not series:
            raise InputError(
                f"there are no launch files for {self.title} {asked!r}. "
                f"Give --engine-version one of {', '.join(self.versions)}."
            )
        return [series[0], *(known for known in series if _numbers(known) <= wanted)][-1]

    def since(self, version: str) -> bool:
        return _numbers(self.version) >= _numbers(version)

    @property
    def disclaimer(self) -> str:
        return f"Checked against the source of {self.title} {self.version}; not launched on a cluster."

    @abstractmethod
    def server(self, service: Service) -> Command:
        """What runs on one node of one instance."""

    @abstractmethod
    def router(self) -> Command: ...

    @abstractmethod
    def benchmark(self) -> Command: ...

    @abstractmethod
    def recording(self) -> str:
        """In Markdown, how to record expert loads."""

    def notes(self, service: Service) -> Iterator[str]:
        """Where this engine may not run the pool as planned."""
        yield from ()

    def files(self, service: Service) -> dict[str, str]:
        """What the service's script reads, by name."""
        return {}


def address(instance: Instance) -> str:
    """Bash, to go inside double quotes."""
    return f"${{hosts[{instance.nodes[0]}]}}:{instance.port}"


def url(instance: Instance) -> str:
    return f'"http://{address(instance)}"'


def array(name: str, rows: Iterable[str]) -> str:
    return "\n".join([f"{name}=(", *(f"  {row}" for row in rows), ")"])


def _numbers(version: str) -> Version:
    """(1, 3, 0) of `v1.3.0rc27`; nothing of what is no version."""
    match = re.fullmatch(r"v?([0-9]{1,4}(?:\.[0-9]{1,4})*)(?:\.?(?:rc|post|dev)[0-9]*)?", version.strip())
    return tuple(map(int, match[1].split("."))) if match else ()
