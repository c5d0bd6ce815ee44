"""SGLang. Its limits on requests and prompt tokens are for the whole instance; its graph size is per attention rank."""

from collections.abc import Iterator

from moeplan.documents.engine_placements import engine_placement
from moeplan.launch.engines import deepep
from moeplan.launch.engines.benchmarks import Traffic, sglang_benchmark
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.engines.routers import LISTEN, address, router_arguments
from moeplan.launch.process import File, Options, Port, Process, Text, Variable, flags
from moeplan.launch.service import RENDEZVOUS_PORT, SERVER_PORT, Service, fraction, round_up
from optimizer.max_batch import PAGE_TOKENS

DEFAULT_PREFILL_TOKENS = 16384
BOOTSTRAP_PORT = Port("bootstrap", 8998)
EVENTS_PORT = Port("kv-events", 10000, stride=100)  # each attention rank takes two ports from here on
CONTEXT_GIB = 1  # the CUDA context; --mem-fraction-static is a share of the memory that is free after it


class Sglang(Launcher):
    title = "SGLang"
    versions = ("0.5.10", "0.5.20", "0.5.23", "1.0.1")

    def leader(self, service: Service) -> Process:
        options: Options = {
            "--model-path": Variable.MODEL,
            "--trust-remote-code": True,
            "--host": "0.0.0.0",
            "--port": SERVER_PORT,
            "--dist-init-addr": Text((Variable.HEAD_ADDRESS, ":", RENDEZVOUS_PORT)),
            "--nnodes": service.nodes,
            "--node-rank": Variable.NODE_RANK,
        }
        for part in (self._layout, self._limits, _all_to_all, self._experts, _drafting, self._kv_cache):
            options |= part(service)
        return Process(("sglang", "serve"), flags(options), _environment(service))

    def _layout(self, service: Service) -> Options:
        pool = service.pool
        sizes: Options = {"--tp-size": pool.gpus, "--ep-size": pool.ep}
        if pool.dp == 1:
            return sizes
        if self.since("0.5.23"):
            return sizes | {"--attn-dp-size": pool.dp, "--enable-dp-lm-head": True}
        return sizes | {"--dp-size": pool.dp, "--enable-dp-attention": True, "--enable-dp-lm-head": True}

    def _limits(self, service: Service) -> Options:
        dp, shares, free = service.pool.dp, service.shares, 1 - CONTEXT_GIB / service.system.gpu.memory_gib
        graph_flag = "--cuda-graph-max-bs-decode" if self.since("0.5.20") else "--cuda-graph-max-bs"
        kv_dtypes = {"bf16": "bf16", "fp8": "fp8_e4m3", "fp4": "nvfp4" if self.since("0.5.20") else "fp4_e2m1"}
        return {
            "--max-running-requests": service.requests * dp,
            graph_flag: service.role.decodes and _graph_size(service),
            "--chunked-prefill-size": service.role.prefills and service.chunk * dp,
            "--max-prefill-tokens": service.chunk > DEFAULT_PREFILL_TOKENS and service.chunk,
            "--context-length": self.deployment.context,
            "--kv-cache-dtype": kv_dtypes[service.system.kv_dtype],
            "--mem-fraction-static": fraction((shares.weights + shares.cache_allocated) / free),
        }

    def _experts(self, service: Service) -> Options:
        redundancy: Options = {"--ep-num-redundant-experts": service.pool.redundant_experts}
        if service.placement:
            _, text = engine_placement(service.placement, "sglang", service.system.model)
            return redundancy | {"--init-expert-location": File(f"{service.name}.placement.json", text)}
        if service.balanced_online:
            return redundancy | {
                "--enable-eplb": True,
                "--eplb-algorithm": "deepseek_hierarchical" if service.pool.node_limited else "deepseek",
                "--expert-distribution-recorder-mode": "stat",
            }
        return {}

    def _kv_cache(self, service: Service) -> Options:
        """Its transfer to decode, and the events that tell the router of 1.0 which prefixes each rank has cached."""
        events = self.since("1.0") and service.workload.cache_hit > 0
        publisher = {"publisher": "zmq", "topic": "kv-events", "endpoint": Text(("tcp://*:", EVENTS_PORT))}
        return {
            "--disaggregation-mode": service.role.disaggregated and service.pool.phase,
            "--disaggregation-bootstrap-port": service.role.sends_cache and BOOTSTRAP_PORT,
            "--kv-events-config": events and publisher,
            "--load-publish-endpoint": events and "auto",
        }

    def router(self) -> Process:
        deployment, cached = self.deployment, self.deployment.plan.workload.cache_hit > 0
        # Each attention rank has a prefix cache of its own.
        dp_aware = cached and any(service.role.prefills and service.pool.dp > 1 for service in deployment.services)
        if not self.since("1.0"):
            arguments = router_arguments(deployment, "--pd-disaggregation", BOOTSTRAP_PORT)
            return Process(
                ("python3", "-m", "sglang_router.launch_router"), arguments + flags({"--dp-aware": dp_aware})
            )
        options: Options = {
            "--model-id": Variable.MODEL,
            "--worker-urls": tuple(map(address, deployment.instances)),  # the router asks each for its role
            "--policy": cached and "cache_aware",
            "--tokenizer-path": cached and Variable.MODEL,
            "--no-tokenizer": not cached,
            "--dp-aware": dp_aware,
        }
        return Process(("sgl-router",), flags(options | LISTEN))

    def benchmark(self) -> Process:
        module = "sglang.benchmark.server_traffic" if self.since("1.0") else "sglang.bench_serving"
        return sglang_benchmark(Traffic.of(self.deployment.plan), module)

    def notes(self, service: Service) -> Iterator[str]:
        if service.chunk % PAGE_TOKENS:
            yield f"The engine's page size must divide the chunk of {service.chunk} tokens. Pin a multiple of 256."
        if not service.pool.all_to_all:
            return
        if service.on_amd:
            yield "On AMD GPUs the all-to-all is MoRI, with its own share of compute units; the plan assumes DeepEP."
            return
        yield from deepep.rack_notes(service)
        if service.role.decodes and (hidden := service.system.model.hidden) not in deepep.LOW_LATENCY_HIDDEN:
            yield f"DeepEP has no low-latency kernel for a hidden size of {hidden}. Plan for vllm, which pads it."
        if service.role.prefills and service.system.precision.experts == "nvfp4":
            yield "The NVFP4 runner flashinfer_cutedsl cannot use DeepEP's normal mode. Prefill needs another runner."


def _graph_size(service: Service) -> int:
    return round_up(service.requests, service.pool.attention_tp * service.pool.microbatches)


def _all_to_all(service: Service) -> Options:
    pool = service.pool
    if not pool.all_to_all:
        return {}
    tuned = service.role.prefills and not service.on_amd
    mode = "normal" if service.role.prefills else "low_latency"
    return {
        "--moe-a2a-backend": "mori" if service.on_amd else "deepep",
        "--deepep-mode": "auto" if service.role.prefills and service.role.decodes else mode,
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


def _environment(service: Service) -> dict[str, int]:
    env = {"SGLANG_USE_AITER": 1} if service.on_amd else {}
    limits = service.system.engine.deepep
    if not (service.pool.all_to_all and limits):
        return env
    # The padded batch exceeds the limit only with attention TP, where each GPU sends just a part of the batch.
    padded = round_up(_graph_size(service) * (1 + service.drafts), 4) * service.role.decodes
    tokens = min(padded, limits.max_low_latency_tokens)
    if service.on_amd:
        return env | {"SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK": max(tokens, service.chunk)}
    return {"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": tokens} if tokens else {}
