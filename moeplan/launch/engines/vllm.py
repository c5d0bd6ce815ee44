"""vLLM. Its limits are all per attention rank. An instance has one endpoint, on its first node."""

from collections.abc import Iterator
from typing import Any

from costmodel.specs import GIB
from moeplan.launch.engines import deepep
from moeplan.launch.engines.clients import Client, Counters, vllm_client
from moeplan.launch.engines.flags import VllmFlag as F
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.engines.routers import guarded, vllm_router
from moeplan.launch.process import Options, Port, Process, StartRank, Value, Variable, flags
from moeplan.launch.service import RENDEZVOUS_PORT, ROUTER_PORT, SERVER_PORT, Service, fraction, round_up

MAX_UTILIZATION = 0.98  # vLLM needs this share to be free, and its CUDA context has already taken some
BACKENDS = {"none": "allgather_reducescatter", "nvlink": "flashinfer_nvlink_one_sided", "deepep-v2": "deepep_v2"}
DBO_THRESHOLDS = {"decode": 32, "prefill": 512}  # by default, steps with fewer tokens are not overlapped
USUAL_REBALANCE_STEPS = 3000
USUAL_WINDOW_STEPS = 1000
MASTER_PORT = Port("master", RENDEZVOUS_PORT.base + 1, RENDEZVOUS_PORT.stride)
SIDE_CHANNEL_PORT = Port("side-channel", 5600)  # vLLM adds each rank's number
# In an instance that prefills, the external hits are those of the host cache.
COUNTERS = Counters("/metrics", "vllm:prompt_tokens_total", "vllm:(external_)?prefix_cache_hits_total")
INVENTED_CACHES = {
    "kv_connector": "DecodeBenchConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"startup_fill": True},  # or filling them would count as decoding
}


class Vllm(Launcher):
    title = "vLLM"

    def leader(self, service: Service) -> Process:
        workers = service.front_end_workers  # by default one for each attention rank, all on this node
        listening: Options = {"--host": Variable.SERVER_ADDRESS, F.PORT: SERVER_PORT}
        api_servers = workers if workers != service.pool.dp else None
        return self._process(service, listening | {"--api-server-count": api_servers})

    def worker(self, service: Service) -> Process:
        local = _ranks_per_node(service)
        return self._process(service, {F.HEADLESS: True, F.START_RANK: StartRank(local) if local > 0 else None})

    def _process(self, service: Service, node_options: Options) -> Process:
        options = node_options | self._api() | _layout(service) | self._limits(service)
        options |= _experts(service, self.early_rebalance(service, USUAL_REBALANCE_STEPS)) | _overlap(service)
        options["--enable-scale-out"] = service.prompts_repeat and service.role.prefills  # renders chats for the router
        options["--stream-interval"] = service.stream_interval if service.stream_interval > 1 else None
        if service.drafts:
            drafting = _drafter(service) | {F.DRAFTS.key: service.drafts}
            if accept_length := self.forced_acceptance(service):
                drafting |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": accept_length}
            options[F.DRAFTING] = drafting
        invents_caches = self.deployment.is_alone and service.role.receives_cache
        options[F.TRANSFER] = INVENTED_CACHES if invents_caches else _connector(service)
        return Process(("vllm", "serve"), ((Variable.MODEL,), *flags(options)), _environment(service))

    def _api(self) -> Options:
        parsers = self.deployment.chat_format.parsers("vllm")
        return {
            "--trust-remote-code": self.deployment.trusts_remote_code,
            F.SERVED_NAME: self.deployment.served_name,
            "--enable-auto-tool-choice": parsers.tools is not None,
            "--tool-call-parser": parsers.tools,
            "--reasoning-parser": parsers.reasoning,
        }

    def _limits(self, service: Service) -> Options:
        shares = service.shares
        system = service.system
        auto_is_fp8 = system.model.kv_dtype or "sparse" in system.model.attention_kinds  # as for GLM-5 on Blackwell
        bf16 = "bfloat16" if auto_is_fp8 else "auto"
        return {
            F.REQUESTS: service.requests,
            F.TOKENS: _token_budget(service),
            F.GRAPH: service.decode_tokens if service.role.decodes else None,
            F.CONTEXT: self.deployment.context,
            F.KV_DTYPE: {"bf16": bf16, "fp8": "fp8", "fp4": "nvfp4"}[system.kv_dtype],
            "--gpu-memory-utilization": min(
                MAX_UTILIZATION, fraction(shares.weights + shares.working + shares.cache_allocated)
            ),
        }

    def router(self, port: Port = ROUTER_PORT) -> Process:
        routed = self.deployment.plan.prefix_cache and not self.ranks_unrouted
        return guarded(vllm_router(self.deployment, port, self.deployment.services[0].pool.dp if routed else 1))

    @property
    def ranks_unrouted(self) -> str | None:
        if len({service.pool.dp for service in self.deployment.services}) == 1:
            return None
        return "vllm-router chooses ranks only where all pools have as many"

    def client(self) -> Client:
        return vllm_client(self.deployment, COUNTERS, {})

    def left_open_by_servers(self) -> Iterator[str]:
        yield (
            "The servers ask for the key only under /v1, /v2, /inference and /cohere. Their other routes stay open, "
            "such as /metrics, /tokenize and /invocations, which runs requests."
        )

    def left_open_by_router(self) -> Iterator[str]:
        yield (
            "The router asks for the key on every route, but not for its metrics on port 29000. Without a key, whoever "
            "reaches it can add a worker and receive prompts."
        )

    def notes(self, service: Service) -> Iterator[str]:
        yield from deepep.rack_notes(service)


def _ranks_per_node(service: Service) -> int:
    """Attention ranks on each node; 0 if a rank spans several nodes."""
    return service.pool.dp // service.nodes if service.pool.dp % service.nodes == 0 else 0


def _layout(service: Service) -> Options:
    pool = service.pool
    local = _ranks_per_node(service)
    options: Options = {
        F.TP: pool.attention_tp,
        F.DP: pool.dp,
        F.PP: pool.pp if pool.pp > 1 else None,  # the stages before the last take the layers left over
        F.PREFILL_CP: pool.cp if service.prefill_cp > 1 else None,
        F.DECODE_CP: pool.cp if service.decode_cp > 1 else None,
    }
    if pool.dp > 1:
        options |= {
            F.LOCAL_DP: local or None,
            "--data-parallel-address": Variable.HEAD_ADDRESS,
            "--data-parallel-rpc-port": RENDEZVOUS_PORT,
        }
    if not local:
        options |= {
            F.NODES: service.nodes,
            F.NODE_RANK: Variable.NODE_RANK,
            "--master-addr": Variable.HEAD_ADDRESS,
            "--master-port": MASTER_PORT,
        }
    return options


def _drafter(service: Service) -> dict[str, Any]:
    if service.draft_model:
        return {F.DRAFTER.key: "eagle3", F.DRAFT_MODEL.key: service.draft_model}
    return {F.DRAFTER.key: "dspark" if service.system.model.drafts_in_parallel else "mtp"}


def _connector(service: Service) -> dict[str, Any] | None:
    """The connector to the other phase and to the host cache. --kv-offloading-size would replace the former."""
    pool = service.pool
    connectors: list[dict[str, Any]] = []
    kv_role = "kv_producer" if service.role.sends_cache else "kv_consumer"
    if service.role.disaggregated:
        connectors.append({"kv_connector": "NixlConnector", "kv_role": kv_role})
    rank_bytes = int(pool.host_gib_per_gpu * GIB) * pool.gpus // pool.dp
    if rank_bytes:
        size = {"kv_connector_extra_config": {"cpu_bytes_to_use": rank_bytes}}
        connectors.append({"kv_connector": "OffloadingConnector", "kv_role": "kv_both", **size})
    if len(connectors) < 2:
        return next(iter(connectors), None)
    return {
        "kv_connector": "MultiConnector",
        "kv_role": kv_role,
        "kv_connector_extra_config": {"connectors": connectors},
    }


def _low_latency(service: Service) -> bool:
    return service.support.library.deepep_limits and not service.role.prefills


def _token_budget(service: Service) -> int:
    """The most tokens in a step.

    In low-latency mode it also sizes DeepEP's buffer, whose tokens over all ranks must be a multiple of 4.
    """
    tokens = max(service.step_tokens, service.requests)
    return round_up(tokens, 4) if _low_latency(service) and tokens * service.pool.ep % 4 else tokens


def _experts(service: Service, steps: int | None) -> Options:
    pool = service.pool
    with_mode = f"{service.library}_{'low_latency' if _low_latency(service) else 'high_throughput'}"
    balancer = {F.REDUNDANT.key: pool.redundant_experts}
    if steps:  # between rebalances
        balancer |= {"step_interval": steps, "window_size": min(steps, USUAL_WINDOW_STEPS)}
    return {
        F.EP: pool.ep > 1,
        F.ALL_TO_ALL: BACKENDS.get(service.library, with_mode) if pool.dp * service.prefill_cp > 1 else None,
        F.BALANCER: service.balanced_online,
        F.BALANCING: balancer if service.balanced_online else None,
    }


def _overlap(service: Service) -> Options:
    if service.pool.microbatches == 1:
        return {}
    phase = "prefill" if service.role.prefills else "decode"
    half_full = max(2, service.step_tokens // 2)
    return {
        F.OVERLAP: True,
        f"--dbo-{phase}-token-threshold": half_full if half_full < DBO_THRESHOLDS[phase] else None,
    }


def _environment(service: Service) -> dict[str, Value]:
    env: dict[str, Value] = {"VLLM_HOST_IP": Variable.OWN_ADDRESS, "VLLM_API_KEY": Variable.API_KEY}
    if service.on_amd:
        env["VLLM_ROCM_USE_AITER"] = 1
    if service.role.disaggregated:
        env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = Variable.OWN_ADDRESS
        env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = SIDE_CHANNEL_PORT
        if "linear" in service.system.model.attention_kinds:
            env["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS"  # the only one that NIXL sends
    if service.library == "deepep" and service.role.prefills and service.spans_rack and service.pool.ep <= 8:
        env["VLLM_DEEPEP_HIGH_THROUGHPUT_FORCE_INTRA_NODE"] = 1  # DeepEP refuses an RDMA buffer at 8 ranks
    if service.pool.comm_sms and service.pool.microbatches > 1:
        env[F.COMM_SMS.key] = service.pool.comm_sms
    if service.library == "deepep" and _low_latency(service):
        env["NVSHMEM_QP_DEPTH"] = deepep.queue_depth(_token_budget(service))
        if service.spans_rack:
            env["VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL"] = 1
    return env
