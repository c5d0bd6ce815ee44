"""TensorRT-LLM. Its settings go in a YAML file, with limits per attention rank; it runs one MPI task per GPU."""

from collections.abc import Iterator
from typing import Any

import yaml

from costmodel.specs import GIB
from moeplan.documents.engine_placements import engine_placement
from moeplan.launch.engines.clients import Client, Counters, vllm_client
from moeplan.launch.engines.flags import TrtllmFlag as F
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.engines.routers import address, vllm_router
from moeplan.launch.process import File, Options, Port, Process, Text, Value, Variable, flags
from moeplan.launch.service import ROUTER_PORT, SERVER_PORT, Instance, Service, fraction, round_up

MAX_CACHE_FRACTION = 0.95  # of the memory that is left; CUDA graphs are captured after the cache is made
CACHE_EVENTS = 16384  # how many events may wait for the router to fetch them
KV_DTYPES = {"bf16": "auto", "fp8": "fp8", "fp4": "nvfp4"}
COUNTERS = Counters("/prometheus/metrics", "trtllm_prompt_tokens_total", "trtllm_prompt_cached_tokens_total")


class Trtllm(Launcher):
    title = "TensorRT-LLM"

    def leader(self, service: Service) -> Process:
        parsers = self.deployment.chat_format.parsers("trtllm")
        options: Options = {
            "--host": Variable.SERVER_ADDRESS,
            F.PORT: SERVER_PORT,
            "--trust_remote_code": self.deployment.trusts_remote_code,
            F.SERVED_NAME: self.deployment.given_name,
            "--tool_parser": parsers.tools,
            "--reasoning_parser": parsers.reasoning,
            F.CONFIG: File(f"{service.name}.yaml", self._config(service)),
        }
        return Process(
            ("trtllm-serve",),
            ((Variable.MODEL,), *flags(options)),
            _environment(service) | self._without_prefill,
            mpi_wrapper="trtllm-llmapi-launch",
        )

    @property
    def _without_prefill(self) -> dict[str, Value]:
        """The environment of a decode instance that runs alone, and of the router that it still needs."""
        deployment = self.deployment
        return {"TRTLLM_DISAGG_BENCHMARK_GEN_ONLY": 1} if deployment.is_alone and deployment.decode_instances else {}

    @property
    def has_router(self) -> bool:
        return super().has_router or bool(self._without_prefill)

    def _config(self, service: Service) -> dict[str, Any]:
        config = _layout(service) | self._limits(service) | self._scheduling(service)
        config |= {"return_perf_metrics": True, "enable_iter_perf_stats": True}  # for /prometheus/metrics
        if service.stream_interval > 1:
            config |= {"stream_interval": service.stream_interval, "num_postprocess_workers": service.front_end_workers}
        if service.drafts:
            config[F.DRAFTING.key] = _drafter(service) | {F.DRAFTS.key: service.drafts}
        if service.placement or service.balanced_online:
            config["moe_config"] = {F.BALANCING.key: _balancer(service)}
        return config

    def _limits(self, service: Service) -> dict[str, Any]:
        shares = service.shares
        cache_fraction = min(
            MAX_CACHE_FRACTION, fraction(shares.cache_allocated / (1 - shares.weights - shares.working))
        )
        return {
            F.REQUESTS.key: service.batch,
            F.TOKENS.key: service.step_tokens,
            F.CONTEXT.key: self.deployment.context,
            "enable_chunked_prefill": service.role.prefills,
            "kv_cache_config": {
                F.KV_DTYPE.key: KV_DTYPES[service.system.kv_dtype],
                "free_gpu_memory_fraction": cache_fraction,
                **_cache_options(service),
            },
        }

    def _scheduling(self, service: Service) -> dict[str, Any]:
        config: dict[str, Any] = {F.NO_OVERLAP.key: True, "cuda_graph_config": None}
        if service.role.decodes:
            config = {"cuda_graph_config": {"enable_padding": True, "batch_sizes": _graph_sizes(service.batch)}}
        if service.role.disaggregated:
            # The buffer is allocated whole, so it is sized for the plan's requests and not for the context limit.
            tokens = min(self.deployment.context, round_up(service.workload.longest, 256))
            config["cache_transceiver_config"] = {F.TRANSFER.key: "NIXL", "max_tokens_in_buffer": tokens}
        return config

    def router(self, port: Port = ROUTER_PORT) -> Process:
        if not self.deployment.disaggregated:  # its own router serves only prefill and decode
            return vllm_router(self.deployment, port)
        prefill_policy = "kv_cache_aware" if self.deployment.plan.prefix_cache else "load_balancing"
        config = {
            "hostname": Variable.ROUTER_ADDRESS,
            "port": port,
            "backend": "pytorch",
            "context_servers": _servers(self.deployment.prefill_instances, prefill_policy),
            "generation_servers": _servers(self.deployment.decode_instances, "load_balancing"),
        }
        arguments = flags({"-c": File("router.yaml", config)})
        return Process(("trtllm-serve", "disaggregated"), arguments, self._without_prefill)

    @property
    def ranks_unrouted(self) -> str:
        return "the engine chooses the rank by its load"

    def client(self) -> Client:
        """vLLM's client. It records its backend as `openai`, so the result has to name the engine itself."""
        return vllm_client(self.deployment, COUNTERS, {"--metadata": "engine=trtllm"})

    def left_open_by_servers(self) -> Iterator[str]:
        yield "The servers ask for no key: moeplan knows of none for TensorRT-LLM."

    def left_open_by_router(self) -> Iterator[str]:
        risk = "" if self.deployment.disaggregated else " Whoever reaches it can add a worker and receive prompts."
        yield f"The router asks for no key.{risk} Put a gateway before it if others can reach it."

    def notes(self, service: Service) -> Iterator[str]:
        system = service.system
        model = service.system.model
        if service.balanced_online:
            yield (
                f"The online balancer keeps all experts in /dev/shm on each node: {service.expert_gib:,} GiB for "
                "each instance. On x86 nodes it needs GDRCopy. A placement from --loads needs neither."
            )
        if self.forced_acceptance(service):
            yield "The drafts' acceptance is neither forced nor recorded, so it will distort the result."
        if service.decode_cp > 1:
            yield "Helix copies the queries' projections to each GPU, which the plan's memory does not count."
        if service.drafts and model.drafts_in_parallel:
            yield f"{model.name} drafts all tokens in one pass. The files ask for MTP; name the engine's method for it."
        if system.kv_dtype == "bf16" and system.model.kv_dtype not in (None, "bf16"):
            yield f"The cache will be {system.model.kv_dtype}, as the checkpoint says, where the plan assumes bf16."


def _cache_options(service: Service) -> dict[str, int]:
    """The further keys of `kv_cache_config`. The engine's router learns from events which blocks an instance has."""
    options = {
        "tokens_per_block": service.support.page_tokens,
        F.HOST_CACHE_BYTES.key: int(service.pool.host_gib_per_gpu * GIB),
        "event_buffer_max_size": CACHE_EVENTS if service.prefix_cache and service.role.sends_cache else None,
    }
    return {key: value for key, value in options.items() if value}


def _drafter(service: Service) -> dict[str, Any]:
    if service.draft_model:
        return {F.DRAFTER.key: "Eagle3", F.DRAFT_MODEL.key: service.draft_model}
    return {F.DRAFTER.key: "MTP"}


def _environment(service: Service) -> dict[str, Value]:
    """Unless the all-to-all is forced, a failure falls back on the next without an error, and at last on all-gather."""
    env: dict[str, Value] = {}
    if service.library == "nvlink" and service.spans_rack:
        env[F.ALL_TO_ALL.key] = "NVLINK_ONE_SIDED"
    if service.library == "deepep":
        env[F.ALL_TO_ALL.key] = "DEEPEP" if service.role.prefills else "DEEPEPLOWLATENCY"
    if service.balanced_online:  # with the default name, instances on one node remove each other's memory
        env["TRTLLM_EPLB_SHM_NAME"] = Text(("moeplan_", SERVER_PORT))
    return env


def _servers(instances: list[Instance], policy: str) -> dict[str, Any]:
    urls = [address(instance, scheme="") for instance in instances]
    return {"num_instances": len(instances), "urls": urls, "router": {"type": policy}}


def _layout(service: Service) -> dict[str, Any]:
    pool = service.pool
    layout: dict[str, Any] = {
        F.TP.key: pool.stage_gpus // pool.cp,  # Helix multiplies it
        F.EP.key: pool.ep,
        F.EXPERT_TP.key: pool.stage_gpus // pool.ep,
        F.ATTENTION_DP.key: pool.dp > 1,
    }
    if pool.pp > 1:
        layout[F.PP.key] = pool.pp
    if pool.cp > 1:
        helix = {F.CP_KIND.key: "HELIX", "tokens_per_block": service.support.page_tokens}
        layout |= {F.CP.key: pool.cp, "cp_config": helix}
    return layout


def _balancer(service: Service) -> dict[str, Any]:
    """A placement goes into the config itself: a path to it would depend on the folder that the engine starts in."""
    model = service.system.model
    if service.placement is None:
        return {F.SLOTS.key: model.experts + service.pool.redundant_experts, F.BALANCER.key: 1}
    _, text = engine_placement(service.placement, "trtllm", model, service.mtp_layers)
    return yaml.safe_load(text)


def _graph_sizes(requests: int) -> list[int]:
    """Powers of two, and eighths of the planned batch, near which most steps run."""
    powers = (2**exponent for exponent in range(requests.bit_length()))
    return sorted({*powers, *(-(-requests * eighth // 8) for eighth in range(4, 9))})
