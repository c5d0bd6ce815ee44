"""SGLang. Its limits on requests and prompt tokens are for the whole instance; its graph size is per attention rank."""

from collections.abc import Iterator
from dataclasses import replace

from moeplan.documents.engine_placements import engine_placement
from moeplan.launch import deepep
from moeplan.launch.launcher import Launcher
from moeplan.launch.routers import LISTEN, WORKERS, gateway, worker_urls
from moeplan.launch.service import BOOTSTRAP_PORT, SERVER_PORT, Service, fraction, round_up
from moeplan.launch.shell import MODEL, PORT, RANK, Code, Command, Options, beside, word
from moeplan.launch.traffic import Traffic, sglang_benchmark
from optimizer.max_batch import PAGE_TOKENS

DEEPEP_MODES = {"prefill": "normal", "decode": "low_latency", "aggregated": "auto"}
DEFAULT_PREFILL_TOKENS = 16384
EVENTS_PORT = 10000
CONTEXT_GIB = 1  # taken before the engine measures the free memory, of which its fraction is a share


class Sglang(Launcher):
    title = "SGLang"
    versions = ("0.5.10", "0.5.20", "0.5.23", "1.0.1")

    def server(self, service: Service) -> Command:
        options = {
            "--model-path": MODEL,
            "--trust-remote-code": True,
            "--host": "0.0.0.0",
            "--port": PORT,
            "--dist-init-addr": Code('"$head:$rendezvous_port"'),
            "--nnodes": service.nodes,
            "--node-rank": RANK,
        }
        for part in (self._layout, self._limits, _exchange, self._experts, _drafting, _transfer, self._events):
            options |= part(service)
        return Command(["sglang", "serve"], options, _environment(service))

    def _layout(self, service: Service) -> Options:
        pool = service.pool
        sizes: Options = {"--tp-size": pool.gpus, "--ep-size": pool.ep}
        if pool.dp == 1:
            return sizes
        if self.since("0.5.23"):
            return sizes | {"--attn-dp-size": pool.dp, "--enable-dp-lm-head": True}
        return sizes | {"--dp-size": pool.dp, "--enable-dp-attention": True, "--enable-dp-lm-head": True}

    def _limits(self, service: Service) -> Options:
        dp, room, free = service.pool.dp, service.room, 1 - CONTEXT_GIB / service.system.gpu.memory_gib
        graph_flag = "--cuda-graph-max-bs-decode" if self.since("0.5.20") else "--cuda-graph-max-bs"
        kv_dtypes = {"bf16": "bf16", "fp8": "fp8_e4m3", "fp4": "nvfp4" if self.since("0.5.20") else "fp4_e2m1"}
        return {
            "--max-running-requests": service.requests * dp,
            graph_flag: service.decodes and _graph_size(service),
            "--chunked-prefill-size": service.prefills and service.chunk * dp,
            "--max-prefill-tokens": service.chunk > DEFAULT_PREFILL_TOKENS and service.chunk,
            "--context-length": self.deployment.context,
            "--kv-cache-dtype": kv_dtypes[service.system.kv_dtype],
            "--mem-fraction-static": fraction((room.weights + room.cache_given) / free),
        }

    def _experts(self, service: Service) -> Options:
        redundancy: Options = {"--ep-num-redundant-experts": service.pool.redundant_experts}
        if service.placement:
            return redundancy | {"--init-expert-location": beside(_placement_file(service))}
        if service.balanced_online:
            return redundancy | {
                "--enable-eplb": True,
                "--eplb-algorithm": "deepseek_hierarchical" if service.pool.node_limited else "deepseek",
                "--expert-distribution-recorder-mode": "stat",
            }
        return {}

    def _events(self, service: Service) -> Options:
        """The router of 1.0 learns only from these which prefixes a rank holds."""
        if not (self.since("1.0") and service.workload.cache_hit):
            return {}
        config = word({"publisher": "zmq", "topic": "kv-events", "endpoint": "tcp://*:PORT"})
        port = f"'$(({EVENTS_PORT} + 100 * first_gpu))'"  # the first of two for each rank
        return {"--kv-events-config": Code(config.replace("PORT", port)), "--load-publish-endpoint": "auto"}

    def files(self, service: Service) -> dict[str, str]:
        if service.placement is None:
            return {}
        return {_placement_file(service): engine_placement(service.placement, "sglang", service.system.model)[1]}

    def router(self) -> Command:
        deployment, cached = self.deployment, self.deployment.plan.workload.cache_hit > 0
        # Each attention rank has a prefix cache of its own.
        by_rank: Options = {"--dp-aware": cached and any(s.prefills and s.pool.dp > 1 for s in deployment.services)}
        if not self.since("1.0"):
            program = ["python3", "-m", "sglang_router.launch_router"]
            command = gateway(deployment, program, "--pd-disaggregation", bootstrap=True)
            return replace(command, options=command.options | by_rank)
        workers: Options = {"--model-id": MODEL, "--worker-urls": WORKERS}  # it asks each for its role
        policy: Options = {"--policy": "cache_aware", "--tokenizer-path": MODEL} if cached else {"--no-tokenizer": True}
        return Command(["sgl-router"], workers | policy | by_rank | LISTEN, setup=[worker_urls(deployment)])

    def benchmark(self) -> Command:
        module = "sglang.benchmark.server_traffic" if self.since("1.0") else "sglang.bench_serving"
        return sglang_benchmark(Traffic.of(self.deployment.plan), module)

    def recording(self) -> str:
        return f"""\
1. Set `SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR` to a folder before you start the nodes.
2. Under real traffic, call the first node of one instance of each phase. The benchmark's random tokens will not do.

   ```sh
   curl -X POST http://NODE:{SERVER_PORT}/start_expert_distribution_record
   sleep 60
   curl -X POST http://NODE:{SERVER_PORT}/stop_expert_distribution_record
   curl -X POST http://NODE:{SERVER_PORT}/dump_expert_distribution_record
   ```

3. Give the `.pt` files in that folder to `moeplan optimize` as `--loads` and `--prefill-loads`, and export again."""

    def notes(self, service: Service) -> Iterator[str]:
        if service.chunk % PAGE_TOKENS:
            yield f"The engine's page size must divide the chunk of {service.chunk} tokens. Pin a multiple of 256."
        if not service.pool.all_to_all:
            return
        if service.on_amd:
            yield "On AMD GPUs the all-to-all is MoRI, with its own share of compute units; the plan assumes DeepEP."
            return
        yield from deepep.rack_notes(service)
        if service.decodes and (hidden := service.system.model.hidden) not in deepep.LOW_LATENCY_HIDDEN:
            yield f"DeepEP has no low-latency kernel for a hidden size of {hidden}. Plan for vllm, which pads it."
        if service.prefills and service.system.precision.experts == "nvfp4":
            yield "The NVFP4 runner flashinfer_cutedsl cannot use DeepEP's normal mode. Prefill needs another runner."


def _placement_file(service: Service) -> str:
    return f"{service.name}.placement.json"


def _graph_size(service: Service) -> int:
    return round_up(service.requests, service.pool.attention_tp * service.pool.microbatches)


def _exchange(service: Service) -> Options:
    pool = service.pool
    if not pool.all_to_all:
        return {}
    tuned = service.prefills and not service.on_amd
    return {
        "--moe-a2a-backend": "mori" if service.on_amd else "deepep",
        "--deepep-mode": DEEPEP_MODES[pool.phase],
        "--deepep-config": tuned and deepep.normal_config(pool.ep, pool.comm_sms),
        "--moe-dense-tp-size": 1,
        "--enable-two-batch-overlap": pool.microbatches > 1,
    }


def _drafting(service: Service) -> Options:
    if not service.drafts:
        return {}
    return {
        "--speculative-algorithm": "EAGLE",
        "--speculative-num-steps": service.drafts,
        "--speculative-eagle-topk": 1,
        "--speculative-num-draft-tokens": service.drafts + 1,
    }


def _transfer(service: Service) -> Options:
    if not service.disaggregated:
        return {}
    return {
        "--disaggregation-mode": service.pool.phase,
        "--disaggregation-bootstrap-port": service.prefills and Code(f"$(({BOOTSTRAP_PORT} + first_gpu))"),
    }


def _environment(service: Service) -> dict[str, int]:
    env = {"SGLANG_USE_AITER": 1} if service.on_amd else {}
    limits = service.system.engine.deepep
    if not (service.pool.all_to_all and limits):
        return env
    # A padded batch passes the limit only with attention TP, which leaves each GPU a part of it.
    padded = round_up(_graph_size(service) * (1 + service.drafts), 4) * service.decodes
    tokens = min(padded, limits.max_low_latency_tokens)
    if service.on_amd:
        return env | {"SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK": max(tokens, service.chunk)}
    return {"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": tokens} if tokens else {}
