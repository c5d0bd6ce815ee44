"""A DynamoGraphDeployment. Its operator adds the probes, the shared memory, and the flags that join the nodes."""

import shlex
from collections.abc import Iterator

from costmodel.errors import InputError
from moeplan.launch.platforms import dynamo
from moeplan.launch.render.kubernetes import needs
from moeplan.launch.render.kubernetes.documents import Manifest, present
from moeplan.launch.render.kubernetes.target import Kubernetes
from moeplan.launch.service import Instance, Service


class Dynamo(Kubernetes):
    readme_template = "README-dynamo.md.j2"

    @property
    def backend(self) -> dynamo.Backend:
        return dynamo.BACKENDS[self.engine]

    @staticmethod
    def dialect(engine: str, asked: str | None) -> str | None:
        backend = dynamo.BACKENDS[engine]
        if asked not in (None, backend.version, backend.dialect):
            raise InputError(
                f"Dynamo {dynamo.VERSION} comes with {engine} {backend.version}, not {asked!r}. "
                "Drop --engine-version, or export with --target lws."
            )
        return backend.dialect

    @property
    def engine_version(self) -> str:
        return self.backend.version

    @property
    def disclaimer(self) -> str:
        return (
            f"Written for Dynamo {dynamo.VERSION} with {self.launcher.title} {self.engine_version}; not launched on a "
            "cluster. The manifests were never applied to one or run on GPUs."
        )

    def port(self, instance: Instance) -> None:
        """None, since instances have no HTTP server of their own."""

    def default_image(self, service: Service) -> str:
        if service.on_amd:
            raise InputError(
                f"Dynamo's images are for NVIDIA's GPUs, not {service.system.gpu.name}. "
                "Give --image a build of your own, or export with --target lws."
            )
        return self.backend.image

    def servers(self) -> list[Manifest]:
        for option, checkpoint in self.deployment.checkpoints.items():
            if shlex.quote(checkpoint) != checkpoint and any(service.nodes > 1 for service in self.deployment.services):
                raise InputError(
                    f"across nodes Dynamo's operator may pass {checkpoint!r} through a shell, where it would not stay "
                    f"text. Give {option} a path of letters, digits and / . _ -, or export with --target lws."
                )
        pod = self.pod("router", self.router_image, dynamo.frontend(self.launcher))
        frontend = {"name": "frontend", "type": "frontend", "replicas": 1, "podTemplate": pod}
        components = [frontend, *map(self._component, self.deployment.services)]
        spec = {"backendFramework": self.engine, "components": components}
        return [self.manifest("nvidia.com/v1beta1", "DynamoGraphDeployment", None, spec=spec)]

    def _component(self, service: Service) -> Manifest:
        return present(
            name=service.name,
            type=service.pool.phase if service.role.disaggregated else "worker",
            replicas=len(service.instances),
            multinode={"nodeCount": service.nodes} if service.nodes > 1 else None,
            sharedMemorySize=needs.shared_memory(service),
            podTemplate=self.server_pod(service, dynamo.server(self.engine, self.launcher, service)),
        )

    def router(self) -> list[Manifest]:
        return [self.router_service()]

    @property
    def prefixes_unrouted(self) -> None:
        """None, since Dynamo has a router of its own."""

    def ranks_unrouted(self, service: Service) -> None:
        """None, since each rank publishes its own prefixes."""

    def left_open(self) -> Iterator[str]:
        yield "Dynamo's frontend and workers ask for no key. Put a gateway before the frontend if others can reach it."

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        if any(service.pool.host_gib_per_gpu for service in self.deployment.services):
            yield "Nothing confirms that Dynamo's router follows a prefix that only the host cache still has."
        if self.backend.dialect is None:
            yield (
                f"The plan follows the rules of {self.launcher.title} {self.launcher.version}, and Dynamo runs "
                f"{self.engine_version}, which may lack a model or a kernel that it counts on."
            )
