"""SGLang. Its limits on requests and prompt tokens are for the whole instance; its graph size is per attention rank."""

import math
from collections.abc import Iterator
from functools import partial

from moeplan.documents.engine_placements import engine_placement
from moeplan.launch.engines import deepep, sglang_memory
from moeplan.launch.engines.clients import Client, Counters, sglang_client
from moeplan.launch.engines.flags import SglangFlag as F
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.engines.routers import address, sglang_router, timeout_s
from moeplan.launch.process import File, Options, Port, Process, Text, Tokenizer, Value, Variable, flags
from moeplan.launch.service import RENDEZVOUS_PORT, ROUTER_PORT, SERVER_PORT, Service, round_up
from optimizer.max_batch import PAGE_TOKENS

DEFAULT_PREFILL_TOKENS = 16384
USUAL_REBALANCE_STEPS = 1000
ROUTER_TIMEOUT_S = 600
BOOTSTRAP_PORT = Port("bootstrap", 8998)
EVENTS_PORT = Port("kv-events", 10000, stride=100)  # each attention rank takes a port from here on
USUAL_MATCHED_TOKENS = 1024  # sgl-router ignores a shorter prefix
COUNTERS = Counters("/metrics", "sglang:prompt_tokens_total", "sglang:cached_tokens_total")
PROFILED_CHUNK = 1.25  # the largest chunk that dynamic chunking times, as a multiple of the first
NO_TRANSFER = {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0}  # a marker that the engine knows, and never calls


class Sglang(Launcher):
    title = "SGLang"

    def leader(self, service: Service) -> Process:
        options: Options = {
            F.MODEL: Variable.MODEL,
            "--trust-remote-code": self.deployment.trusts_remote_code,
            "--host": Variable.SERVER_ADDRESS,
            F.PORT: SERVER_PORT,
            "--dist-init-addr": Text((Variable.HEAD_ADDRESS, ":", RENDEZVOUS_PORT)),
            F.NODES: service.nodes,
            F.NODE_RANK: Variable.NODE_RANK,
        }
        for part in (
            self._layout,
            self._limits,
            partial(sglang_memory.options, context=self.deployment.context),
            self._all_to_all,
            self._experts,
            _drafting,
            self._kv_cache,
            self._front_end,
            self._api,
            self._without_other_phase,
        ):
            options |= part(service)
        env: dict[str, Value] = {"SGLANG_HOST_IP": Variable.OWN_ADDRESS}  # of its other sockets
        env |= _environment(service) | sglang_memory.environment(service, self.deployment.context)
        if accept_length := self.forced_acceptance(service):
            env["SGLANG_SIMULATE_ACC_LEN"] = accept_length
        return Process(("sglang", "serve"), flags(options), env)

    def _without_other_phase(self, service: Service) -> Options:
        """The options of an instance that runs without the other phase.

        The client gives all requests one bootstrap room, from which prefill would otherwise take their rank.
        """
        if not self.deployment.is_alone:
            return {}
        return {
            "--disaggregation-transfer-backend": "fake" if service.role.receives_cache else None,
            "--load-balance-method": "round_robin" if service.role.sends_cache else None,
        }

    def _api(self, service: Service) -> Options:
        parsers = self.deployment.chat_format.parsers("sglang")
        return {
            F.SERVED_NAME: self.deployment.served_name,
            "--tool-call-parser": parsers.tools,
            "--reasoning-parser": parsers.reasoning,
            "--enable-metrics": True,
            "--api-key": Variable.API_KEY if self._takes_key(service) else None,
        }

    def _takes_key(self, service: Service) -> bool:
        """Whether the server can take an API key. Before 1.0, one with several tokenizer workers refuses it."""
        return self.since("1.0.1") or service.front_end_workers == 1

    def _layout(self, service: Service) -> Options:
        pool = service.pool
        sizes: Options = {F.TP: pool.stage_gpus, F.EP: pool.ep} | _long_context(service)
        if pool.dp == 1:
            return sizes
        if self.since("0.5.23"):
            return sizes | {F.ATTENTION_DP: pool.dp, F.DP_HEAD: True}
        return sizes | {F.DP: pool.dp, F.DP_ATTENTION: True, F.DP_HEAD: True}

    def _limits(self, service: Service) -> Options:
        dp = service.pool.dp
        graph_flag = F.GRAPH if self.since("0.5.20") else F.GRAPH.spellings[1]
        wide = "auto" if service.system.precision.float16 else "bf16"  # the cache must match the activations
        kv_dtypes = {"bf16": wide, "fp8": "fp8_e4m3", "fp4": "nvfp4" if self.since("0.5.20") else "fp4_e2m1"}
        return {
            F.REQUESTS: service.requests * dp,
            graph_flag: _graph_size(service) if service.role.decodes else None,
            F.CHUNK: service.chunk * dp if service.role.prefills else None,
            F.PREFILL_TOKENS: service.chunk if service.chunk > DEFAULT_PREFILL_TOKENS else None,
            F.CONTEXT: self.deployment.context,
            F.KV_DTYPE: kv_dtypes[service.system.kv_dtype],
            "--page-size": service.support.page_tokens,
        }

    def _all_to_all(self, service: Service) -> Options:
        pool = service.pool
        role = service.role
        library = service.library
        support = service.support
        precision = service.system.precision
        is_modelopt_fp4 = precision.quant_method == "modelopt" and precision.formats.experts.activations == "fp4"
        options: Options = {
            F.QUANTIZATION: "modelopt_fp4" if is_modelopt_fp4 and pool.all_to_all else None,
            "--moe-runner-backend": support.runner,
            "--speculative-moe-runner-backend": support.draft_runner if service.mtp_layers > 0 else None,
        }
        if not pool.all_to_all:
            return options
        backends = {
            "nvlink": "flashinfer_nvlink_one_sided" if self.since("1.0.1") else "flashinfer",
            "deepep-v2": "deepep_v2",
        }
        mode = "low_latency"
        if role.prefills:
            mode = "auto" if role.decodes else "normal"
        uses_normal_mode = library == "deepep" and role.prefills
        spans_domains = pool.ep > service.system.gpu.domain_gpus
        return options | {
            F.ALL_TO_ALL: backends.get(library, library),
            F.DEEPEP_MODE: mode if support.library.deepep_limits else None,
            F.DEEPEP_CONFIG: deepep.normal_config(pool.ep, pool.comm_sms) if uses_normal_mode else None,
            "--deepep-v2-mode": "hybrid" if library == "deepep-v2" and spans_domains else None,
            "--speculative-moe-a2a-backend": "none" if library == "deepep-v2" and service.mtp_layers > 0 else None,
            "--moe-dense-tp-size": 1,
            F.OVERLAP: pool.microbatches > 1,
        }

    def _front_end(self, service: Service) -> Options:
        workers = service.front_end_workers if service.front_end_workers > 1 else None
        return {
            "--tokenizer-worker-num": workers,
            "--detokenizer-worker-num": workers if service.role.decodes and self.since("0.5.20") else None,
            "--stream-interval": service.stream_interval if service.stream_interval > 1 else None,
        }

    def _experts(self, service: Service) -> Options:
        redundancy: Options = {F.REDUNDANT: service.pool.redundant_experts}
        if service.placement:
            _, text = engine_placement(service.placement, "sglang", service.system.model)
            return redundancy | {F.PLACEMENT: File(f"{service.name}.placement.json", text)}
        if service.balanced_online:
            return redundancy | {
                F.BALANCER: True,
                F.BALANCER_ALGORITHM: "deepseek_hierarchical" if service.pool.node_limited else "deepseek",
                "--eplb-rebalance-num-iterations": self.early_rebalance(service, USUAL_REBALANCE_STEPS),
                "--expert-distribution-recorder-mode": "stat",
            }
        return {}

    def _kv_cache(self, service: Service) -> Options:
        """The cache's transfer to decode, and the events that tell the router of 1.0 which prefixes each rank has.

        Reports of its load are left off: their socket binds all interfaces or none.
        """
        events = self.since("1.0.1") and service.prompts_repeat
        endpoint = Text(("tcp://", Variable.SERVER_ADDRESS, ":", EVENTS_PORT))
        publisher = {"publisher": "zmq", "topic": "kv-events", "endpoint": endpoint, "bind": True}
        return {
            F.ROLE: service.pool.phase if service.role.disaggregated else None,
            "--disaggregation-bootstrap-port": BOOTSTRAP_PORT if service.role.sends_cache else None,
            "--kv-events-config": publisher if events else None,
            "--enable-cache-report": True,
        }

    def router(self, port: Port = ROUTER_PORT) -> Process:
        deployment = self.deployment
        cached = deployment.prompts_repeat
        if not self.since("1.0.1"):
            return sglang_router(deployment, port, BOOTSTRAP_PORT)
        # Each attention rank has a prefix cache of its own.
        dp_aware = cached and any(service.role.prefills and service.pool.dp > 1 for service in deployment.services)
        workload = deployment.plan.workload
        timeout = timeout_s(deployment)
        matched = math.ceil(workload.cache_hit * workload.input_len / 2)
        tokenizer = "tiktoken.model" if deployment.chat_format.has_custom_tokenizer else "tokenizer.json"
        options: Options = {
            "--model-id": deployment.served_name,
            "--worker-urls": tuple(map(address, deployment.instances)),  # the router asks each for its role
            "--policy": "cache_aware" if cached else "load_based",
            "--cache-affinity-min-matched-tokens": matched if 0 < matched < USUAL_MATCHED_TOKENS else None,
            "--tokenizer-path": Tokenizer(tokenizer) if cached else None,
            "--no-tokenizer": not cached,
            "--dp-aware": dp_aware,
            "--request-timeout-secs": timeout if timeout > ROUTER_TIMEOUT_S else None,
            "--stale-request-timeout-secs": timeout if timeout > ROUTER_TIMEOUT_S else None,
            "--host": Variable.ROUTER_ADDRESS,
            F.PORT: port,
            "--worker-api-key": Variable.API_KEY,
        }
        return Process(("sgl-router",), flags(options))

    @property
    def prefixes_unrouted(self) -> str | None:
        if self.since("1.0.1") or not self.deployment.disaggregated:
            return None
        return "sglang-router 0.3.2 follows no prefix between prefill and decode. Use SGLang 1.0, or --target dynamo"

    def client(self) -> Client:
        module = "sglang.benchmark.server_traffic" if self.since("1.0.1") else "sglang.bench_serving"
        extra_options: Options = {}
        if self.deployment.is_alone and self.deployment.disaggregated:
            extra_options = {"--fake-prefill": True} if self.since("0.5.20") else {"--extra-request-body": NO_TRANSFER}
        return sglang_client(self.deployment, module, None if self.since("0.5.20") else COUNTERS, extra_options)

    def left_open_by_servers(self) -> Iterator[str]:
        keyless = [service.name for service in self.deployment.services if not self._takes_key(service)]
        if keyless:
            yield (
                f"The {' and '.join(keyless)} servers take no key: SGLang {self.version} refuses one with several "
                "tokenizer workers. SGLang 1.0 takes it."
            )
        if len(keyless) < len(self.deployment.services):
            servers = "other servers" if keyless else "servers"
            logged = "" if self.since("1.0.1") else ", and this version prints it in its log"
            yield (
                f"The {servers} ask for the key, except on /health and /metrics. SGLang takes it only as an argument, "
                f"so other users of a node can see it{logged}."
            )
        yield "SGLang's benchmark client always trusts the checkpoint's code."

    def left_open_by_router(self) -> Iterator[str]:
        if self.since("1.0.1"):
            yield (
                "sgl-router checks no key itself. It gets the key for its own calls, and nothing confirms that it "
                "leaves a client's key for the servers to check. Put a gateway before it if others can reach it."
            )
            if self.deployment.prompts_repeat:
                yield (
                    f"The servers send it cache events from port {EVENTS_PORT.base} on. Those take no key, and hold "
                    "the prompts' tokens."
                )
        else:
            yield (
                "The router asks for the key, except for its health, its list of models and its metrics, which are "
                "also on port 29000. Without a key, whoever reaches it can add a worker and receive prompts."
            )

    def notes(self, service: Service) -> Iterator[str]:
        if service.chunk % PAGE_TOKENS:
            yield f"The engine's page size must divide the chunk of {service.chunk} tokens. Pin a multiple of 256."
        if service.library == "mori":
            yield "On AMD GPUs the all-to-all is MoRI, with its own share of compute units; the plan assumes DeepEP's."
        if not self.since("1.0.1"):
            yield from deepep.rack_notes(service)


def _long_context(service: Service) -> Options:
    """The options for PP and CP. SGLang splits the layers as the plan does: the last stages take those left over."""
    pool = service.pool
    splits_prompts = service.prefill_cp > 1
    sparse = not {"sparse", "compressed"}.isdisjoint(service.system.model.attention_kinds)
    strategy = "interleave" if sparse else "zigzag"
    return {
        F.PP: pool.pp if pool.pp > 1 else None,
        F.DYNAMIC_CHUNKS: pool.pp > 1 and service.role.prefills,
        F.PREFILL_CP: splits_prompts,
        F.CP: pool.cp if splits_prompts else None,
        "--cp-strategy": strategy if splits_prompts else None,
        F.DECODE_CP: pool.cp if service.decode_cp > 1 else None,
    }


def _graph_size(service: Service) -> int:
    return round_up(service.batch, service.pool.attention_tp * service.pool.microbatches)


def _drafting(service: Service) -> Options:
    if not service.drafts:
        return {}
    if service.system.model.drafts_in_parallel:
        return {F.DRAFTER: "DSPARK", F.DRAFT_BLOCK: service.drafts}
    return {
        F.DRAFTER: "EAGLE3" if service.draft_model else "EAGLE",
        F.DRAFT_MODEL: service.draft_model,
        F.DRAFT_STEPS: service.drafts,
        F.DRAFT_BRANCHES: 1,
        F.VERIFIED_TOKENS: service.drafts + 1,
    }


def _environment(service: Service) -> dict[str, int]:
    env = {"SGLANG_USE_AITER": 1, "SGLANG_AITER_HONOR_EXPLICIT_MEM_FRACTION": 1} if service.on_amd else {}
    if service.copies_shared_expert:
        env["SGLANG_SHARED_EXPERT_TP1"] = 1
    rank_tokens = _graph_size(service) * (1 + service.drafts) if service.role.decodes else 0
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
        env[F.DEEPEP_V2_SMS.key] = service.pool.comm_sms
    return env
