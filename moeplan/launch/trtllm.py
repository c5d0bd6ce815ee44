"""TensorRT-LLM. Its settings go in a YAML file, with limits per attention rank; Slurm starts one task per GPU."""

from collections.abc import Iterator
from typing import Any

import yaml

from costmodel.errors import InputError
from moeplan.documents.engine_placements import engine_placement
from moeplan.launch.deployment import Deployment
from moeplan.launch.launcher import Launcher, address
from moeplan.launch.routers import vllm_router
from moeplan.launch.service import ROUTER_PORT, Service, fraction
from moeplan.launch.shell import MODEL, PORT, Code, Command, beside, comment
from moeplan.launch.traffic import Traffic, openai_benchmark

MAX_CACHE_FRACTION = 0.95  # of the memory that is left; CUDA graphs are captured after the cache is made
KV_DTYPES = {"bf16": "auto", "fp8": "fp8", "fp4": "nvfp4"}


class Trtllm(Launcher):
    title = "TensorRT-LLM"
    versions = ("1.3",)
    starts_every_node = True

    def __init__(self, deployment: Deployment, version: str | None = None) -> None:
        super().__init__(deployment, version)
        if amd := [service.system.gpu.name for service in deployment.services if service.on_amd]:
            raise InputError(f"{self.title} does not run on {amd[0]}. Plan again with --engine sglang or vllm.")

    def server(self, service: Service) -> Command:
        program, setup, env = ["trtllm-serve", MODEL], [], {}
        if service.nodes > 1:
            setup = [
                "nodelist=$head",
                'for node in "${nodes[@]:1}"; do nodelist+=,${hosts[node]}; done',
                f'slurm=(srun --nodelist "$nodelist" --nodes {service.nodes} --ntasks {service.pool.gpus}'
                f" --ntasks-per-node {service.pool.gpus // service.nodes} --mpi=pmix)",
            ]
            program = [Code('"${slurm[@]}"'), "trtllm-llmapi-launch", *program]
        if service.pool.all_to_all and service.spans_rack and service.pool.gpus <= service.system.gpu.domain_gpus:
            env["TRTLLM_FORCE_COMM_METHOD"] = "NVLINK_ONE_SIDED"  # or a failure falls back to all-gather unseen
        options = {
            "--host": "0.0.0.0",
            "--port": PORT,
            "--trust_remote_code": True,
            "--config": beside(f"{service.name}.yaml"),
        }
        return Command(program, options, env, setup)

    def files(self, service: Service) -> dict[str, str]:
        config = _layout(service) | self._limits(service) | self._role(service)
        if service.drafts:
            config["speculative_config"] = {"decoding_type": "MTP", "max_draft_len": service.drafts}
        if service.placement or service.balanced_online:
            config["moe_config"] = {"load_balancer": _balancer(service)}
        text = yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=2**30)
        return {f"{service.name}.yaml": f"{comment(self.disclaimer)}\n{text}"}

    def _limits(self, service: Service) -> dict[str, Any]:
        room = service.room
        cache_fraction = min(MAX_CACHE_FRACTION, fraction(room.cache_given / (room.cache + room.spare)))
        return {
            "max_batch_size": service.requests,
            "max_num_tokens": service.step_tokens,
            "max_seq_len": self.deployment.context,
            "enable_chunked_prefill": service.prefills,
            "kv_cache_config": {
                "dtype": KV_DTYPES[service.system.kv_dtype],
                "free_gpu_memory_fraction": cache_fraction,
            },
        }

    def _role(self, service: Service) -> dict[str, Any]:
        config: dict[str, Any] = {"disable_overlap_scheduler": True, "cuda_graph_config": None}
        if service.decodes:
            config = {"cuda_graph_config": {"enable_padding": True, "batch_sizes": _graph_sizes(service.requests)}}
        if service.disaggregated:
            config["cache_transceiver_config"] = {"backend": "NIXL", "max_tokens_in_buffer": self.deployment.context}
        return config

    def router(self) -> Command:
        if not self.deployment.disaggregated:  # its own router serves only prefill and decode
            return vllm_router(self.deployment)
        lines = ["hostname: 0.0.0.0", f"port: {ROUTER_PORT}", "backend: pytorch"]
        for key, phase in (("context_servers", "prefill"), ("generation_servers", "decode")):
            instances = self.deployment.instances(phase)
            lines += [f"{key}:", f"  num_instances: {len(instances)}", "  urls:"]
            lines += [f'    - "{address(instance)}"' for instance in instances]
        setup = ["config=$(mktemp)", 'cat >"$config" <<END', *lines, "END"]
        return Command(["trtllm-serve", "disaggregated"], {"-c": Code('"$config"')}, setup=setup)

    def benchmark(self) -> Command:
        return openai_benchmark(Traffic.of(self.deployment.plan))

    def recording(self) -> str:
        return """\
1. Take `moe_config` out of a copy of the pool's YAML, so that the counts are of experts and not of slots.
2. Start one instance with that copy as `--config`, with `EXPERT_STATISTIC_ITER_RANGE=100-200`, and with
   `EXPERT_STATISTIC_PATH` set to a folder that its nodes share. Send real traffic until step 200.
3. Give that folder to `moeplan optimize` as `--loads` or `--prefill-loads`, and export again."""

    def notes(self, service: Service) -> Iterator[str]:
        system = service.system
        if system.kv_dtype == "bf16" and system.model.kv_dtype not in (None, "bf16"):
            yield f"The cache will be {system.model.kv_dtype}, as the checkpoint says, where the plan assumes bf16."


def _layout(service: Service) -> dict[str, Any]:
    pool = service.pool
    return {
        "tensor_parallel_size": pool.gpus,
        "moe_expert_parallel_size": pool.ep,
        "moe_tensor_parallel_size": pool.gpus // pool.ep,
        "enable_attention_dp": pool.dp > 1,
    }


def _balancer(service: Service) -> dict[str, Any]:
    """A placement goes into the config itself: a path to it would depend on the folder that the engine starts in."""
    model = service.system.model
    if service.placement is None:
        return {"num_slots": model.experts + service.pool.redundant_experts, "layer_updates_per_iter": 1}
    _, text = engine_placement(service.placement, "trtllm", model, model.mtp_layers * (service.drafts > 0))
    return yaml.safe_load(text)


def _graph_sizes(requests: int) -> list[int]:
    """Powers of two, and eighths of the planned batch, near which most steps run."""
    powers = (2**exponent for exponent in range(requests.bit_length()))
    return sorted({*powers, *(-(-requests * eighth // 8) for eighth in range(4, 9))})
