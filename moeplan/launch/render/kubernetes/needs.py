"""What a pool's pods need of their nodes: GPUs, shared memory, a network, and the right neighbours."""

from costmodel.errors import InputError
from moeplan.launch.render.kubernetes.documents import Manifest
from moeplan.launch.service import Service

SHARED_GIB_PER_GPU = 8
RACK_LABEL = "nvidia.com/gpu.clique"
# A pod's instance, as LeaderWorkerSet and as Grove label it. Kubernetes skips the key that a pod lacks.
INSTANCE_LABELS = ["leaderworkerset.sigs.k8s.io/group-key", "grove.io/podcliquescalinggroup-replica-index"]
INTERFACE_VARIABLES = "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"


def gpu_resource(service: Service) -> str:
    return "amd.com/gpu" if service.on_amd else "nvidia.com/gpu"


def fills_node(service: Service) -> bool:
    return service.node_gpus == service.system.gpu.gpus_per_node


def shared_memory(service: Service) -> str:
    cache_gib = service.node_host_cache_gib if service.system.engine.host_cache_in_shm else 0
    return f"{_other_shared_gib(service) + cache_gib}Gi"


def host_memory(service: Service) -> dict[str, str]:
    """A request, so that the pod gets a node with room for its host cache. A limit could end it as weights load."""
    cache_gib = service.node_host_cache_gib
    return {"memory": f"{cache_gib + _other_shared_gib(service)}Gi"} if cache_gib else {}


def _other_shared_gib(service: Service) -> int:
    """The shared memory besides the host cache. TensorRT-LLM's online balancer keeps all experts in each node's."""
    keeps_experts = service.system.engine.launcher == "trtllm" and service.balanced_online
    return SHARED_GIB_PER_GPU * service.node_gpus + (service.expert_gib if keeps_experts else 0)


def uses_rdma(service: Service) -> bool:
    return service.role.disaggregated or (service.nodes > 1 and not service.spans_rack)


def network_env(service: Service, in_compute_domain: bool) -> dict[str, str]:
    env = dict.fromkeys(INTERFACE_VARIABLES, "eth0") if service.nodes > 1 else {}
    if in_compute_domain:
        env |= {"NCCL_MNNVL_ENABLE": "1", "NCCL_CUMEM_ENABLE": "1"}
    elif service.nodes > 1 and service.pool.all_to_all and service.library == "deepep":
        env |= {"NVSHMEM_IB_ENABLE_IBGDA": "true", "NVSHMEM_REMOTE_TRANSPORT": "ibgda"}
    return env


def affinity(service: Service, plan_labels: dict[str, str], pool_labels: dict[str, str]) -> Manifest | None:
    """An instance stays in one rack. Small pods gather on the same nodes, which leaves whole ones for the others."""
    if service.spans_rack:
        _check_rack(service)
        same_rack = {"labelSelector": {"matchLabels": pool_labels}, "matchLabelKeys": INSTANCE_LABELS}
        rules = [same_rack | {"topologyKey": RACK_LABEL}]
        return {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": rules}}
    if fills_node(service):
        return None
    same_node = {"labelSelector": {"matchLabels": plan_labels}, "topologyKey": "kubernetes.io/hostname"}
    wishes = [{"weight": 100, "podAffinityTerm": same_node}]
    return {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wishes}}


def _check_rack(service: Service) -> None:
    gpu = service.system.gpu
    if service.on_amd or service.pool.gpus > gpu.domain_gpus:
        most = gpu.gpus_per_node if service.on_amd else gpu.domain_gpus
        raise InputError(
            f"the manifests can keep at most {most} GPUs of {gpu.name} in one domain, and an instance of the "
            f"{service.name} pool has {service.pool.gpus}. Plan again with --max-instance-gpus {most}, "
            "or export with --target slurm."
        )
