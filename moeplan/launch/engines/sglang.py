"""SGLang. Its limits on requests and prompt tokens are for the whole instance; its graph size is per attention rank."""

import math
from collections.abc import Iterator

from moeplan.documents.engine_placements import engine_placement
from moeplan.launch.engines import deepep, sglang_memory
from moeplan.launch.engines.benchmarks import Traffic, sglang_benchmark
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.engines.routers import LISTEN, address, router_arguments
from moeplan.launch.process import File, Options, Port, Process, Text, Variable, flags
from moeplan.launch.service import RENDEZVOUS_PORT, SERVER_PORT, Service, round_up
from optimizer.max_batch import PAGE_TOKENS

DEFAULT_PREFILL_TOKENS, USUAL_REBALANCE_STEPS, ROUTER_TIMEOUT_S = 16384, 1000, 600
BOOTSTRAP_PORT = Port("bootstrap", 8998)
EVENTS_PORT = Port("kv-events", 10000, stride=100)  # each attention rank takes two ports from here on
PROFILED_CHUNK = 1.25  # times the first


class Sglang(Launcher):
    title = "SGLang"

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
        for part in (
            self._layout,
            self._limits,
            sglang_memory.options,
            self._all_to_all,
            self._experts,
            _drafting,
            self._kv_cache,
            self._front_end,
        ):
            options |= part(service)
        return Process(("sglang", "serve"), flags(options), _environment(service) | sglang_memory.environment(service))

    def _layout(self, service: Service) -> Options:
        pool = service.pool
        sizes: Options = {"--tp-size": pool.stage_gpus, "--ep-size": pool.ep} | _long_context(service)
        if pool.dp == 1:
            return sizes
        if self.since("0.5.23"):
            return sizes | {"--attn-dp-size": pool.dp, "--enable-dp-lm-head": True}
        return sizes | {"--dp-size": pool.dp, "--enable-dp-attention": True, "--enable-dp-lm-head": True}

    def _limits(self, service: Service) -> Options:
        dp = service.pool.dp
        graph_flag = "--cuda-graph-max-bs-decode" if self.since("0.5.20") else "--cuda-graph-max-bs"
        wide = "auto" if service.system.precision.float16 else "bf16"  # the cache must match the activations
        kv_dtypes = {"bf16": wide, "fp8": "fp8_e4m3", "fp4": "nvfp4" if self.since("0.5.20") else "fp4_e2m1"}
        return {
            "--max-running-requests": service.requests * dp,
            graph_flag: service.role.decodes and _graph_size(service),
            "--chunked-prefill-size": service.role.prefills and service.chunk * dp,
            "--max-prefill-tokens": service.chunk > DEFAULT_PREFILL_TOKENS and service.chunk,
            "--context-length": self.deployment.context,
            "--kv-cache-dtype": kv_dtypes[service.system.kv_dtype],
            "--page-size": service.support.page_tokens,
        }

    def _all_to_all(self, service: Service) -> Options:
        pool, role, library, support = service.pool, service.role, service.library, service.support
        precision = service.system.precision
        is_modelopt_fp4 = precision.quant_method == "modelopt" and precision.formats.experts.activations == "fp4"
        options: Options = {
            "--quantization": is_modelopt_fp4 and pool.all_to_all and "modelopt_fp4",
            "--moe-runner-backend": support.runner,
            "--speculative-moe-runner-backend": service.mtp_layers > 0 and support.draft_runner,
        }
        if not pool.all_to_all:
            return options
        backends = {
            "nvlink": "flashinfer_nvlink_one_sided" if self.since("1.0.1") else "flashinfer",
            "deepep-v2": "deepep_v2",
        }
        mode = "auto" if role.prefills and role.decodes else "normal" if role.prefills else "low_latency"
        return options | {
            "--moe-a2a-backend": backends.get(library, library),
            "--deepep-mode": support.library.deepep_limits and mode,
            "--deepep-config": library == "deepep" and role.prefills and deepep.normal_config(pool.ep, pool.comm_sms),
            "--deepep-v2-mode": library == "deepep-v2" and pool.ep > service.system.gpu.domain_gpus and "hybrid",
            "--speculative-moe-a2a-backend": library == "deepep-v2" and service.mtp_layers > 0 and "none",
            "--moe-dense-tp-size": 1,
            "--enable-two-batch-overlap": pool.microbatches > 1,
        }

    def _front_end(self, service: Service) -> Options:
        workers = service.front_end_workers > 1 and service.front_end_workers
        return {
            "--tokenizer-worker-num": workers,
            "--detokenizer-worker-num": service.role.decodes and self.since("0.5.20") and workers,
            "--stream-interval": service.stream_interval > 1 and service.stream_interval,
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
                "--eplb-rebalance-num-iterations": service.steps_between_rebalances(USUAL_REBALANCE_STEPS),
                "--expert-distribution-recorder-mode": "stat",
            }
        return {}

    def _kv_cache(self, service: Service) -> Options:
        """Its transfer to decode, and the events that tell the router of 1.0 which prefixes each rank has cached."""
        events = self.since("1.0.1") and service.prompts_repeat
        publisher = {"publisher": "zmq", "topic": "kv-events", "endpoint": Text(("tcp://*:", EVENTS_PORT))}
        return {
            "--disaggregation-mode": service.role.disaggregated and service.pool.phase,
            "--disaggregation-bootstrap-port": service.role.sends_cache and BOOTSTRAP_PORT,
            "--kv-events-config": events and publisher,
            "--load-publish-endpoint": events and "auto",
            "--enable-cache-report": service.prefix_cache is not None,
        }

    def router(self) -> Process:
        deployment, cached = self.deployment, self.deployment.prompts_repeat
        # Each attention rank has a prefix cache of its own.
        dp_aware = cached and any(service.role.prefills and service.pool.dp > 1 for service in deployment.services)
        plan = deployment.plan
        longest_s = math.ceil(2 * (plan.ttft_ms + plan.tpot_ms * deployment.context) / 1e3)
        if not self.since("1.0.1"):
            arguments = router_arguments(deployment, "--pd-disaggregation", BOOTSTRAP_PORT)
            own = flags({"--dp-aware": dp_aware, "--request-timeout-secs": longest_s > ROUTER_TIMEOUT_S and longest_s})
            return Process(("python3", "-m", "sglang_router.launch_router"), arguments + own)
        options: Options = {
            "--model-id": Variable.MODEL,
            "--worker-urls": tuple(map(address, deployment.instances)),  # the router asks each for its role
            "--policy": cached and "cache_aware",
            "--tokenizer-path": cached and Variable.MODEL,
            "--no-tokenizer": not cached,
            "--dp-aware": dp_aware,
            "--stale-request-timeout-secs": longest_s > ROUTER_TIMEOUT_S and longest_s,
        }
        return Process(("sgl-router",), flags(options | LISTEN))

    def benchmark(self) -> Process:
        module = "sglang.benchmark.server_traffic" if self.since("1.0.1") else "sglang.bench_serving"
        reports_hits = self.deployment.plan.prefix_cache is not None and self.since("0.5.20")
        return sglang_benchmark(Traffic.of(self.deployment.plan), module).changed({"--cache-report": reports_hits})

    def notes(self, service: Service) -> Iterator[str]:
        if service.chunk % PAGE_TOKENS:
            yield f"The engine's page size must divide the chunk of {service.chunk} tokens. Pin a multiple of 256."
        if service.library == "mori":
            yield "On AMD GPUs the all-to-all is MoRI, with its own share of compute units; the plan assumes DeepEP's."
        if not self.since("1.0.1"):
            yield from deepep.rack_notes(service)


def _long_context(service: Service) -> Options:
    """Its own split of the layers is the plan's: the last stages take those left over."""
    pool, splits_prompts = service.pool, service.prefill_cp > 1
    sparse = not {"sparse", "compressed"}.isdisjoint(service.system.model.attention_kinds)
    return {
        "--pp-size": pool.pp > 1 and pool.pp,
        "--enable-dynamic-chunking": pool.pp > 1 and service.role.prefills,
        "--enable-prefill-cp": splits_prompts,
        "--attn-cp-size": splits_prompts and pool.cp,
        "--cp-strategy": splits_prompts and ("interleave" if sparse else "zigzag"),
        "--dcp-size": service.decode_cp > 1 and pool.cp,
    }


def _graph_size(service: Service) -> int:
    return round_up(service.batch, service.pool.attention_tp * service.pool.microbatches)


def _drafting(service: Service) -> Options:
    if not service.drafts:
        return {}
    if service.system.model.drafts_in_parallel:
        return {"--speculative-algorithm": "DSPARK", "--speculative-dspark-block-size": service.drafts}
    return {
        "--speculative-algorithm": "EAGLE3" if service.draft_model else "EAGLE",
        "--speculative-draft-model-path": service.draft_model,
        "--speculative-num-steps": service.drafts,
        "--speculative-eagle-topk": 1,
        "--speculative-num-draft-tokens": service.drafts + 1,
    }


def _environment(service: Service) -> dict[str, int]:
    env = {"SGLANG_USE_AITER": 1, "SGLANG_AITER_HONOR_EXPLICIT_MEM_FRACTION": 1} if service.on_amd else {}
    if service.copies_shared_expert:
        env["SGLANG_SHARED_EXPERT_TP1"] = 1
    if service.draft_model and service.workload.longest <= (service.system.model.max_context or math.inf):
        env["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = 1  # a draft's config often names a short context
    rank_tokens = _graph_size(service) * (1 + service.drafts) * service.role.decodes
    gpu_tokens = round_up(rank_tokens / service.pool.attention_tp, 4)  # each GPU of a rank sends its part
    chunk = service.chunk
    if service.pool.pp > 1 and service.role.prefills:  # dynamic chunking times larger ones as it starts
        chunk = max(DEFAULT_PREFILL_TOKENS, math.ceil(PROFILED_CHUNK * chunk))
    tokens = {
        "deepep": ("DEEPEP", gpu_tokens),
        "deepep-v2": ("DEEPEP_V2", max(gpu_tokens, chunk)),
        "mori": ("MORI", max(gpu_tokens, chunk)),
        "nvlink": ("FLASHINFER", max(rank_tokens, chunk)),
    }
    name, most = tokens.get(service.library, ("", 0))
    if most:
        env[f"SGLANG_{name}_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = most
    if service.library == "deepep-v2" and service.pool.comm_sms:
        env["SGLANG_DEEPEP_V2_NUM_SMS"] = service.pool.comm_sms
    return env
