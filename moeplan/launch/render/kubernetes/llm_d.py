"""llm-d's model servers: a DisaggregatedSet, or LeaderWorkerSets for an aggregated plan. Helm installs its router."""

from collections.abc import Iterator

from costmodel.errors import InputError
from moeplan.launch.platforms import llm_d
from moeplan.launch.render.kubernetes.documents import Manifest
from moeplan.launch.render.kubernetes.lws import Lws, probes
from moeplan.launch.render.kubernetes.target import ROUTER_LABEL, main
from moeplan.launch.service import Instance, Service

MAX_ROLES = 10
SIDECAR_IMAGE = "ghcr.io/llm-d/llm-d-router-disagg-sidecar:v0.11.0"
CHART_PORT = 8081  # the port of the standalone router
ACTIVE_PORTS = "llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports"  # the second for older routers


class LlmD(Lws):
    options = Lws.options | {"router_url"}
    readme_template = "README-llm-d.md.j2"

    def port(self, instance: Instance) -> int:
        return llm_d.FIRST_PORT

    @property
    def router_url(self) -> str:
        """A trial has a router of its own."""
        given = None if self.deployment.is_trial else self.site.router_url
        return given or f"http://{self.name}-epp:{CHART_PORT}"

    @property
    def peers(self) -> list[Manifest]:
        return [*super().peers, {"podSelector": {"matchLabels": {ROUTER_LABEL: self.name}}}]

    @property
    def metrics_urls(self) -> list[str]:
        return []

    def left_open(self) -> Iterator[str]:
        yield "llm-d's router asks for no key. It passes a client's on, for the servers to check."
        yield from self.launcher.left_open_by_servers()

    @property
    def router_image(self) -> str:
        return self.site.router_image or SIDECAR_IMAGE

    @property
    def router_ports(self) -> range:
        return max(map(llm_d.ports, self.deployment.services), key=len)

    def router(self) -> list[Manifest]:
        return []

    def servers(self) -> list[Manifest]:
        services = self.deployment.services
        if self.engine not in llm_d.CONNECTORS:
            raise InputError(
                f"llm-d does not run {self.launcher.title}. "
                f"Export with --target dynamo or slurm, or plan again with --engine {' or '.join(llm_d.CONNECTORS)}."
            )
        if not self.deployment.disaggregated:
            if self.site.router_image:
                raise InputError("--router-image is llm-d's sidecar, which an aggregated plan does not have. Drop it.")
            return super().servers()
        if len(services) > MAX_ROLES:
            raise InputError(
                f"a DisaggregatedSet holds {MAX_ROLES} pools, not the plan's {len(services)}. Export with --target lws."
            )
        roles = [{"name": service.name, "spec": self.spec(service)} for service in services]
        return [self.manifest("disaggregatedset.x-k8s.io/v1", "DisaggregatedSet", None, spec={"roles": roles})]

    def pods(self, service: Service) -> tuple[Manifest, Manifest]:
        servers = llm_d.servers(self.engine, self.launcher, service)
        pods = self.server_pod(service, servers.leader), self.server_pod(service, servers.worker)
        for pod in pods:
            main(pod)["securityContext"]["capabilities"]["add"].append("SYS_RAWIO")
        serving_pods = pods if llm_d.ranks_per_pod(service) else pods[:1]
        for pod in serving_pods:
            main(pod).update(probes(servers.health_port, servers.ready_path))
            self._offer_to_router(pod, service)
        return pods

    def _offer_to_router(self, pod: Manifest, service: Service) -> None:
        role = "prefill" if service.role.sends_cache else "decode"
        ports = ",".join(map(str, llm_d.ports(service)))
        pod["metadata"]["labels"] |= {"llm-d.ai/guide": self.name, "llm-d.ai/role": role}
        pod["metadata"]["labels"]["llm-d.ai/engine-type"] = self.engine  # or the router looks for vLLM's metrics
        pod["metadata"]["annotations"] = dict.fromkeys(ACTIVE_PORTS, ports)
        if service.role.receives_cache:
            sidecar = self.filler.container("routing-proxy", self.router_image, llm_d.sidecar(self.engine, service))
            pod["spec"]["initContainers"] = [sidecar | {"restartPolicy": "Always"}]

    def ranks_unrouted(self, service: Service) -> str | None:
        if llm_d.ranks_per_pod(service):
            return None
        return "a rank that spans several pods has no port of its own. Pin an attention_tp that fits a node"

    def router_notes(self) -> Iterator[str]:
        if not self.site.router_image and self.deployment.disaggregated:
            yield f"Assumed the image {SIDECAR_IMAGE} for decode's sidecar. Otherwise give --router-image."
        if not self.site.router_url:
            yield f"Assumed that you install llm-d's router at {self.router_url}. Otherwise give --router-url."
        yield f"The router reaches the servers only once its pods have the label {ROUTER_LABEL}={self.name}."
        if len(set(map(llm_d.ports, self.deployment.services))) > 1:
            yield "Pods differ in their number of ports, so the router must honor their active-ports annotation."
        if self.engine == "sglang":
            yield "SGLang's Rust server, which gives each rank a port, needs a checkpoint with a tokenizer.json."
