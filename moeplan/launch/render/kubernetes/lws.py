"""A LeaderWorkerSet for each pool, behind the engine's own router."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count, islice

from costmodel.errors import InputError
from moeplan.launch.deployment import ExportedDeployment
from moeplan.launch.process import Process
from moeplan.launch.render.kubernetes import needs
from moeplan.launch.render.kubernetes.containers import Filler
from moeplan.launch.render.kubernetes.documents import Manifest, present
from moeplan.launch.render.kubernetes.target import Kubernetes, main, mount
from moeplan.launch.render.scripts import metrics_urls
from moeplan.launch.service import ROUTER_PORT, SERVER_PORT, Instance, Service

START_S = 7200  # loading the weights and capturing graphs may take long
PROBE_PERIOD_S = 10
WAIT_FOR_URLS = "for url; do until curl -sf --noproxy '*' -m 30 -o /dev/null \"$url\"; do sleep 10; done; done"
# Extra pods would wait for GPUs that the plan has already taken.
ROLLOUT = {"type": "RollingUpdate", "rollingUpdateConfiguration": {"maxSurge": 0, "maxUnavailable": 1}}


class Lws(Kubernetes):
    readme_template = "README-lws.md.j2"

    def port(self, instance: Instance) -> int:
        return SERVER_PORT.base

    def servers(self) -> list[Manifest]:
        return [
            self.manifest("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", service.name, spec=self.spec(service))
            for service in self.deployment.services
        ]

    def spec(self, service: Service) -> Manifest:
        leader, worker = self.pods(service)
        templates = {"leaderTemplate": leader, "workerTemplate": worker}
        group = {"size": service.nodes, "restartPolicy": "RecreateGroupOnPodRestart"}
        group |= templates if service.nodes > 1 else {"workerTemplate": leader}
        return {"replicas": len(service.instances), "rolloutStrategy": ROLLOUT, "leaderWorkerTemplate": group}

    def pods(self, service: Service) -> tuple[Manifest, Manifest]:
        """The pod of an instance's first node, and that of its other nodes."""
        process = self.launcher.leaders[service.name]
        if process.mpi_wrapper and service.nodes > 1:
            raise InputError(
                f"{self.launcher.title} joins the {service.nodes} nodes of each {service.name} instance with MPI, "
                "which a LeaderWorkerSet does not start. Export with --target dynamo or slurm, "
                f"or plan again with --max-instance-gpus {service.system.gpu.gpus_per_node}."
            )
        leader = self.server_pod(service, process)
        main(leader).update(probes(SERVER_PORT.base))
        return leader, self.server_pod(service, self.launcher.worker(service))

    def server_pod(self, service: Service, process: Process) -> Manifest:
        pod = super().server_pod(service, process)
        mount(pod, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": needs.shared_memory(service)}})
        return pod

    @cached_property
    def _in_pods(self) -> ExportedDeployment:
        """The deployment with a pod in place of each node, so that no two instances share an address."""
        pods = count()
        services = [
            replace(service, instances=[Instance(list(islice(pods, service.nodes)), 0) for _ in service.instances])
            for service in self.deployment.services
        ]
        return replace(self.deployment, services=services)

    @cached_property
    def filler(self) -> Filler:
        """The filler, with each leader's address under its set's headless Service, which has the set's name."""
        addresses = {
            instance.nodes[0]: f"{self.name}-{service.name}-{number}.{self.name}-{service.name}"
            for service in self._in_pods.services
            for number, instance in enumerate(service.instances)
        }
        return replace(super().filler, addresses=addresses)

    @property
    def metrics_urls(self) -> list[str]:
        return [self.filler.text(url) for url in metrics_urls(type(self.launcher)(self._in_pods))]

    @cached_property
    def _router(self) -> Process:
        return type(self.launcher)(self._in_pods).router()

    def router(self) -> list[Manifest]:
        """The router's manifests. It starts when all instances are up, since it gives up on those that take long."""
        pod = self.pod("router", self.router_image, self._router)
        main(pod)["readinessProbe"] = {"tcpSocket": {"port": ROUTER_PORT.base}}
        urls = [f"http://{address}:{SERVER_PORT.base}/health" for address in self.filler.addresses.values()]
        image = self.image(self.deployment.services[-1])
        command = ["bash", "-c", WAIT_FOR_URLS, "bash"]
        pod["spec"]["initContainers"] = [present(name="wait", image=image, command=command, args=urls)]
        spec = {"replicas": 1, "selector": {"matchLabels": self.labels("router")}, "template": pod}
        return [self.manifest("apps/v1", "Deployment", "router", spec=spec), self.router_service()]

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        yield from self.router_notes()

    def router_notes(self) -> Iterator[str]:
        if not self.site.router_image:
            yield (
                f"Assumed that {self.router_image} has `{' '.join(self._router.program)}`, which an engine's own "
                "image may lack. Otherwise give --router-image."
            )


def probes(port: int, ready_path: str = "/health") -> Manifest:
    """The startup and readiness probes. A liveness probe would restart an instance that is slow under load."""
    timing = {"periodSeconds": PROBE_PERIOD_S, "timeoutSeconds": 30}
    start = {"httpGet": {"path": "/health", "port": port}, "failureThreshold": START_S // PROBE_PERIOD_S}
    ready = {"httpGet": {"path": ready_path, "port": port}, "failureThreshold": 6}
    return {"startupProbe": start | timing, "readinessProbe": ready | timing}
