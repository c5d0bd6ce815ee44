"""What every Kubernetes target writes: pods with their files, a ComputeDomain, and the benchmark's Job."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from costmodel.errors import InputError
from moeplan.documents.wording import headline
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.process import File, Process, placeholders
from moeplan.launch.render.kubernetes import needs
from moeplan.launch.render.kubernetes.containers import FILES_FOLDER, Filler
from moeplan.launch.render.kubernetes.documents import Manifest, dump, present
from moeplan.launch.render.scripts import file_text, runs_script
from moeplan.launch.render.target import Target
from moeplan.launch.render.templating import comment
from moeplan.launch.service import ROUTER_PORT, Service
from moeplan.launch.site import Site

MAX_CONFIG_MAP_BYTES = 2**20
PHASE_LABEL = "moeplan/phase"  # on nodes, where the plan has two kinds of GPU and the user names no labels
# The labels of what else may reach the servers.
SCRAPER_LABEL = "moeplan/metrics-scraper"
ROUTER_LABEL = "moeplan/router-of"
# By engine, and whether it runs on AMD GPUs.
IMAGES = {
    ("sglang", False): "lmsysorg/sglang:v{}",
    ("vllm", False): "vllm/vllm-openai:v{}",
    ("vllm", True): "vllm/vllm-openai-rocm:v{}",
    ("trtllm", False): "nvcr.io/nvidia/tensorrt-llm/release:{}.0",
}
SGLANG_AMD_EXAMPLE = "lmsysorg/sglang-rocm:v0.5.23-rocm10-mi35x-20261117"
VLLM_CLIENT_IMAGE = "vllm/vllm-openai:latest"  # TensorRT-LLM's image has no benchmark client that calibrate reads


class Kubernetes(Target):
    options = frozenset(
        {"name", "namespace", "weights_volume", "rdma", "node_selector", "prefill_node_selector"}
        | {"image", "prefill_image", "router_image", "benchmark_image"}
    )

    def __init__(self, launcher: Launcher, site: Site) -> None:
        super().__init__(launcher, site)
        self._config_maps: dict[str, Manifest] = {}  # those that the pods made so far mount

    @abstractmethod
    def servers(self) -> list[Manifest]: ...

    @abstractmethod
    def router(self) -> list[Manifest]: ...

    @property
    def disclaimer(self) -> str:
        return f"{super().disclaimer} The manifests were never applied to a cluster or run on GPUs."

    def file_of(self, service: Service) -> str:
        return "servers.yaml"

    def files(self) -> dict[str, str]:
        """The files, by name. kubectl applies them in the order of their names, so pods find what they refer to."""
        running = {"servers": self.servers(), "router": self.router(), "benchmark": [self._benchmark()]}
        files = running | {"config-maps": list(self._config_maps.values()), "compute-domain": self.compute_domain}
        files["network-policy"] = [self._network_policy()]
        header = comment([headline(self.deployment.plan), self.disclaimer])
        return {f"{name}.yaml": f"{header}\n{dump(manifests)}" for name, manifests in files.items() if manifests}

    def labels(self, component: str | None = None) -> dict[str, str]:
        return present(**{"app.kubernetes.io/instance": self.name, "app.kubernetes.io/component": component})

    def manifest(self, api_version: str, kind: str, suffix: str | None, **body: Manifest) -> Manifest:
        name = f"{self.name}-{suffix}" if suffix else self.name
        metadata = present(name=name, namespace=self.site.namespace, labels=self.labels())
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}

    # Images

    def default_image(self, service: Service) -> str:
        if (self.engine, service.on_amd) not in IMAGES:
            flag = "--prefill-image" if self.two_gpu_kinds and service.role.sends_cache else "--image"
            raise InputError(
                f"SGLang's images for AMD GPUs are tagged by ROCm release, GPU and date, so there is no default for "
                f"{service.system.gpu.name}. Give {flag}, such as {SGLANG_AMD_EXAMPLE}."
            )
        return IMAGES[self.engine, service.on_amd].format(self.launcher.version)

    def image(self, service: Service) -> str:
        return self.given_image(service) or self.default_image(service)

    @property
    def router_image(self) -> str:
        return self.site.router_image or self.image(self.deployment.services[-1])

    @property
    def benchmark_image(self) -> str:
        default = VLLM_CLIENT_IMAGE if self.engine == "trtllm" else self.image(self.deployment.services[-1])
        return self.site.benchmark_image or default

    # Pods

    @property
    def router_url(self) -> str:
        return f"http://{self.name}-router:{ROUTER_PORT.base}"

    @cached_property
    def filler(self) -> Filler:
        return Filler(
            self.deployment.checkpoint, f"{self.fleet_name}-model", f"{self.fleet_name}-api-key", self.router_url
        )

    def pod(self, component: str, image: str, process: Process) -> Manifest:
        """A pod template whose one container runs the process, with its files and the weights."""
        container = self.filler.container("main", image, process.changed({}, **self.cache_env))
        container["envFrom"] = [{"secretRef": {"name": "hf-token-secret", "optional": True}}]
        spec = {"enableServiceLinks": False, "containers": [container]}  # a Service's variables could pass for vLLM's
        pod = {"metadata": {"labels": self.labels(component)}, "spec": spec}
        if weights := self.site.weights:
            claim = {"persistentVolumeClaim": {"claimName": weights.source}}
            folder = {"hostPath": {"path": weights.source, "type": "Directory"}}
            mount(pod, "weights", weights.mount, folder if weights.on_nodes else claim)
        if process.files:
            mount(pod, "files", FILES_FOLDER, {"configMap": {"name": self._config_map(component, process.files)}})
        return pod

    def server_pod(self, service: Service, process: Process) -> Manifest:
        joins = self._joins_domain(service)
        gpu = needs.gpu_resource(service)
        process = replace(process, env=needs.network_env(service, joins) | dict(process.env))
        pod = self.pod(service.name, self.image(service), process)
        limits = {gpu: str(service.node_gpus)}
        if self.site.rdma:
            resource, _, devices = self.site.rdma.partition("=")
            limits[resource] = devices or "1"
        main(pod)["resources"] = present(
            limits=limits, requests=needs.host_memory(service), claims=[{"name": "nvlink"}] if joins else None
        )
        main(pod)["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
        pod["spec"] |= present(
            nodeSelector=self._node_selector(service),
            tolerations=[{"key": gpu, "operator": "Exists", "effect": "NoSchedule"}],
            affinity=needs.affinity(service, self.labels(), self.labels(service.name)),
            resourceClaims=[{"name": "nvlink", "resourceClaimTemplateName": f"{self.name}-nvlink"}] if joins else None,
        )
        return pod

    def _node_selector(self, service: Service) -> dict[str, str]:
        general = self.site.values("node_selector")
        prefill = self.site.values("prefill_node_selector")
        if self.two_gpu_kinds and not (general or prefill):
            return {PHASE_LABEL: service.pool.phase}
        if self.two_gpu_kinds and not (general and prefill):
            raise InputError("the plan has two kinds of GPU. Give both --node-selector and --prefill-node-selector.")
        labels = prefill if service.role.sends_cache and prefill else general
        pairs = [label.split("=") for label in labels]
        if len(dict(pairs)) < len(pairs):
            raise InputError("a node selector names one label twice, and a node has one value for it. Give it once.")
        return dict(pairs)

    def _joins_domain(self, service: Service) -> bool:
        """Whether the pool's pods join the ComputeDomain. A node has one channel, so pods that share one stay out."""
        needed = any(other.spans_rack for other in self.deployment.services)
        return needed and "rack" in service.system.tags and needs.fills_node(service)

    # What pods refer to

    @property
    def compute_domain(self) -> list[Manifest]:
        spec = {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": f"{self.name}-nvlink"}}}
        domain = self.manifest("resource.nvidia.com/v1beta1", "ComputeDomain", "nvlink", spec=spec)
        return [domain] if any(map(self._joins_domain, self.deployment.services)) else []

    def _config_map(self, component: str, files: list[File]) -> str:
        """Adds a ConfigMap and returns its name, which changes with the content, so that new content restarts pods."""
        data = {
            file.name: self.filler.text(file.content)
            if placeholders(file.content)
            else file_text(file, self.disclaimer)
            for file in files
        }
        content = "".join(name + text for name, text in data.items()).encode()
        if len(content) > MAX_CONFIG_MAP_BYTES:
            raise InputError(
                f"{', '.join(data)} takes {len(content):,} bytes, and a ConfigMap holds {MAX_CONFIG_MAP_BYTES:,}. "
                "Pin fewer redundant_experts, plan without --loads, or export with --target slurm."
            )
        suffix = f"{component}-{hashlib.sha256(content).hexdigest()[:8]}"
        self._config_maps[suffix] = self.manifest("v1", "ConfigMap", suffix, data=data)
        return self._config_maps[suffix]["metadata"]["name"]

    def router_service(self) -> Manifest:
        spec = {"selector": self.labels("router"), "ports": [{"name": "http", "port": ROUTER_PORT.base}]}
        return self.manifest("v1", "Service", "router", spec=spec)

    @property
    def peers(self) -> list[Manifest]:
        """Who may reach the servers. Kubernetes always lets in their own node, and so the probes."""
        scraper = {"matchLabels": {SCRAPER_LABEL: "true"}}
        plan_pods = {"matchLabels": self.labels()}
        return [{"podSelector": plan_pods}, {"podSelector": scraper}, {"namespaceSelector": scraper}]

    def _network_policy(self) -> Manifest:
        """The servers' policy. It leaves the router open to clients, and outgoing calls free, as Dynamo's discovery."""
        pools = [service.name for service in self.deployment.services]
        in_pools = {"key": "app.kubernetes.io/component", "operator": "In", "values": pools}
        servers = {"matchLabels": self.labels(), "matchExpressions": [in_pools]}
        spec = {"podSelector": servers, "policyTypes": ["Ingress"], "ingress": [{"from": self.peers}]}
        return self.manifest("networking.k8s.io/v1", "NetworkPolicy", "servers", spec=spec)

    @property
    def metrics_urls(self) -> list[str]:
        """Where the benchmark reads the cache hits, if its client does not and the servers' names are known."""
        return []

    def _benchmark(self) -> Manifest:
        """The benchmark's Job. The clients run first, and the next container's log is only the result file."""
        program = self.launcher.client()
        pod = self.pod("benchmark", self.benchmark_image, program.process)
        mount(pod, "result", "/result", {"emptyDir": {}})
        command = self.filler.through_bash(runs_script(program, self.runs, self.metrics_urls), main(pod)["command"])
        client = main(pod) | {"name": "client", "command": command, "workingDir": "/result"}
        printer = {"name": "result", "image": self.benchmark_image, "command": ["cat", f"/result/{program.result}"]}
        printer["volumeMounts"] = client["volumeMounts"][-1:]
        pod["spec"] |= {"restartPolicy": "Never", "initContainers": [client], "containers": [printer]}
        return self.manifest("batch/v1", "Job", "benchmark", spec={"suspend": True, "backoffLimit": 0, "template": pod})

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        site = self.site
        services = self.deployment.services
        checkpoint = self.deployment.checkpoint
        if not site.namespace:
            yield "Assumed kubectl's current namespace. Otherwise give --namespace."
        for image in dict.fromkeys(self.image(service) for service in services if not self.given_image(service)):
            yield f"Assumed the image {image}, which was not pulled. Otherwise give --image."
        if len({service.on_amd for service in services}) > 1 and site.image and not site.prefill_image:
            yield "Assumed that --image runs on both makers' GPUs. Otherwise give --prefill-image."
        if self.engine == "trtllm" and not site.benchmark_image:
            yield f"Assumed the image {self.benchmark_image} for the benchmark. Otherwise give --benchmark-image."
        if checkpoint is None:
            yield f"The pods read MODEL from the ConfigMap {self.name}-model, and wait until you create it."
        if not site.weights:
            source = (
                "has the checkpoint in its image" if self.deployment.checkpoint_folders else "downloads the weights"
            )
            yield f"Assumed that every pod {source}. Otherwise give --weights-volume."
        if not site.rdma and any(map(needs.uses_rdma, services)):
            yield "Assumed that pods reach the RDMA devices without asking. Most clusters need --rdma, such as rdma/ib."
        if self.two_gpu_kinds and not site.node_selector:
            kinds = dict.fromkeys(
                f"{PHASE_LABEL}={service.pool.phase} on {service.system.gpu.name}" for service in services
            )
            yield (
                f"Assumed the node labels {' and '.join(kinds)}. Set them with `kubectl label node`, "
                "or give --node-selector and --prefill-node-selector."
            )
        elif not site.node_selector:
            yield f"Assumed that all GPU nodes have {services[-1].system.gpu.name}. Otherwise give --node-selector."


def main(pod: Manifest) -> Manifest:
    return pod["spec"]["containers"][0]


def mount(pod: Manifest, name: str, path: str, source: Manifest) -> None:
    pod["spec"].setdefault("volumes", []).append({"name": name, **source})
    main(pod).setdefault("volumeMounts", []).append({"name": name, "mountPath": path})
