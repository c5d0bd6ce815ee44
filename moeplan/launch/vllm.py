"""vLLM. Its limits are all per attention rank. An instance has one endpoint, on its first node."""

from collections.abc import Iterator

from moeplan.launch import deepep
from moeplan.launch.launcher import Launcher
from moeplan.launch.routers import vllm_router
from moeplan.launch.service import SIDE_CHANNEL_PORT, Service, fraction, round_up
from moeplan.launch.shell import HEAD, MODEL, RANK, RENDEZVOUS_PORT, Code, Command, Options
from moeplan.launch.traffic import Traffic, openai_benchmark

MAX_UTILIZATION = 0.98  # vLLM refuses a share that is not free, and its CUDA context is there already
DBO_THRESHOLDS = {"decode": 32, "prefill": 512}  # the tokens of a step from which it overlaps by default


class Vllm(Launcher):
    title = "vLLM"
    versions = ("0.35.0",)

    def server(self, service: Service) -> Command:
        options: Options = {"--trust-remote-code": True}
        for part in (_layout, self._limits, _experts, _overlap, _drafting, _transfer):
            options |= part(service)
        program = ["vllm", "serve", MODEL, Code('"${role[@]}"')]
        return Command(program, options, _environment(service), _role(service))

    def _limits(self, service: Service) -> Options:
        room, system = service.room, service.system
        unless_overridden = "bfloat16" if system.model.kv_dtype else "auto"  # auto follows the checkpoint
        return {
            "--max-num-seqs": service.requests,
            "--max-num-batched-tokens": _token_budget(service),
            "--max-cudagraph-capture-size": service.decodes and service.decode_tokens,
            "--max-model-len": self.deployment.context,
            "--kv-cache-dtype": {"bf16": unless_overridden, "fp8": "fp8", "fp4": "nvfp4"}[system.kv_dtype],
            "--gpu-memory-utilization": min(MAX_UTILIZATION, fraction(room.weights + room.working + room.cache_given)),
        }

    def router(self) -> Command:
        return vllm_router(self.deployment)

    def benchmark(self) -> Command:
        return openai_benchmark(Traffic.of(self.deployment.plan))

    def recording(self) -> str:
        return """\
vLLM takes no placement, so its balancer stays on; recorded loads only make the plan more exact. It writes no load file:

1. Start the nodes with `--enable-return-routed-experts`, and send real prompts.
2. Each completion has `routed_experts`, a base64 `.npy` of expert ids. Count them into a `[layer, expert]` array.
3. Save that with `numpy.save`, give it to `moeplan optimize` as `--loads`, and export again."""

    def notes(self, service: Service) -> Iterator[str]:
        yield from deepep.rack_notes(service)
        if service.pool.all_to_all and service.on_amd:
            yield "On AMD GPUs this needs the ROCm build of DeepEP."


def _ranks_per_node(service: Service) -> int:
    """Attention ranks; 0 where one spans nodes."""
    return service.pool.dp // service.nodes if service.pool.dp % service.nodes == 0 else 0


def _role(service: Service) -> list[str]:
    lines = ['role=(--host 0.0.0.0 --port "$port")']
    if service.nodes > 1:
        local = _ranks_per_node(service)
        start = f" --data-parallel-start-rank $((rank * {local}))" if local else ""
        lines.append(f"((rank == 0)) || role=(--headless{start})")
    return lines


def _layout(service: Service) -> Options:
    pool, local = service.pool, _ranks_per_node(service)
    options: Options = {"--tensor-parallel-size": pool.attention_tp, "--data-parallel-size": pool.dp}
    if pool.dp > 1:
        options |= {
            "--data-parallel-size-local": local or None,
            "--data-parallel-address": HEAD,
            "--data-parallel-rpc-port": RENDEZVOUS_PORT,
        }
    if not local:
        options |= {
            "--nnodes": service.nodes,
            "--node-rank": RANK,
            "--master-addr": HEAD,
            "--master-port": Code("$((rendezvous_port + 1))"),
        }
    return options


def _low_latency(service: Service) -> bool:
    return service.pool.all_to_all and not service.prefills


def _token_budget(service: Service) -> int:
    """In low-latency mode it also sizes DeepEP's buffer, whose tokens over all ranks must be a multiple of 4."""
    whole = not _low_latency(service) or service.step_tokens * service.pool.ep % 4 == 0
    return service.step_tokens if whole else round_up(service.step_tokens, 4)


def _experts(service: Service) -> Options:
    pool = service.pool
    deepep_backend = "deepep_low_latency" if _low_latency(service) else "deepep_high_throughput"
    return {
        "--enable-expert-parallel": pool.ep > 1,
        "--all2all-backend": pool.dp > 1 and (deepep_backend if pool.all_to_all else "allgather_reducescatter"),
        "--enable-eplb": service.balanced_online,
        "--eplb-config": service.balanced_online and {"num_redundant_experts": pool.redundant_experts},
    }


def _overlap(service: Service) -> Options:
    if service.pool.microbatches == 1:
        return {}
    phase, half_full = "prefill" if service.prefills else "decode", max(2, service.step_tokens // 2)
    return {
        "--enable-dbo": True,
        f"--dbo-{phase}-token-threshold": half_full < DBO_THRESHOLDS[phase] and half_full,
    }


def _drafting(service: Service) -> Options:
    return {"--speculative-config": service.drafts > 0 and {"method": "mtp", "num_speculative_tokens": service.drafts}}


def _transfer(service: Service) -> Options:
    role = "kv_producer" if service.prefills else "kv_consumer"
    return {"--kv-transfer-config": service.disaggregated and {"kv_connector": "NixlConnector", "kv_role": role}}


def _environment(service: Service) -> dict[str, object]:
    env: dict[str, object] = {"VLLM_ROCM_USE_AITER": 1} if service.on_amd else {}
    if service.disaggregated:
        env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = Code('"${hosts[nodes[rank]]}"')
        env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = Code(f"$(({SIDE_CHANNEL_PORT} + first_gpu))")  # each rank adds its own
    if service.pool.comm_sms and service.pool.microbatches > 1:
        env["VLLM_DBO_COMM_SMS"] = service.pool.comm_sms
    if _low_latency(service):
        env["NVSHMEM_QP_DEPTH"] = deepep.queue_depth(_token_budget(service))
        if service.spans_rack:
            env["VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL"] = 1
    return env
