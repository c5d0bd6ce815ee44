"""The physical quantities that end-to-end measurements may adjust, and the coefficients that scale them.

A coefficient is a factor with a name such as `fused_memory@int4` or `latency@amd+vllm`: a parameter or a group of
them, and the tags that a system must all have for it to apply.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, fields
from typing import Any

from costmodel.arrays import Values


def parameter(prior: float, spread: float, meaning: str) -> Any:
    """`spread` is how far, in natural logs, a fit may plausibly move it from `prior`."""
    return field(default=prior, metadata={"spread": spread, "meaning": meaning})


@dataclass(frozen=True)
class Parameters:
    """Parameters with a prior of 1 multiply a time that kernel measurements give. A fit passes arrays."""

    gemm_latency: Values = parameter(1.0, 0.4, "fixed cost of a GEMM")
    gemm_compute: Values = parameter(1.0, 0.08, "time of a GEMM's arithmetic")
    gemm_memory: Values = parameter(1.0, 0.2, "time of a GEMM's reads")
    expert_traffic: Values = parameter(1.0, 0.3, "time to permute the experts' activations")
    expert_tile: Values = parameter(
        32.0, 0.5, "rows that an expert is padded to; some kernels swap operands to pad less"
    )
    expert_mixing: Values = parameter(
        0.5, 0.6, "how well uneven experts still hide their reads behind arithmetic; 1 if even"
    )
    narrow_width: Values = parameter(
        30.0, 0.5, "width of an expert's shard at which its weights are read at half the rate"
    )
    idle_rows: Values = parameter(0.15, 0.8, "share of other GPUs' rows that a fused expert kernel still moves")
    grouped_latency: Values = parameter(
        1.0, 0.3, "fixed cost of the experts behind an all-to-all, in DeepGEMM's kernels"
    )
    grouped_compute: Values = parameter(1.0, 0.1, "time of their arithmetic there")
    grouped_memory: Values = parameter(1.0, 0.15, "time to read their weights there")
    fused_latency: Values = parameter(1.0, 0.4, "fixed cost of the experts in a fused kernel, which each engine brings")
    fused_compute: Values = parameter(1.0, 0.3, "time of their arithmetic there")
    fused_memory: Values = parameter(1.0, 0.15, "time to read their weights there")
    attention_latency: Values = parameter(1.0, 0.4, "fixed cost of core attention")
    prefill_attention_compute: Values = parameter(1.0, 0.2, "time of core attention's arithmetic in prefill")
    decode_attention_compute: Values = parameter(1.0, 0.1, "the same in decode")
    attention_memory: Values = parameter(1.0, 0.15, "time to read the KV cache")
    indexer_time: Values = parameter(1.0, 0.4, "time to score and select sparse entries")
    recurrent_time: Values = parameter(1.0, 0.5, "time of linear attention's recurrence")
    small_latency: Values = parameter(2e-6, 0.5, "seconds per norm, RoPE, activation or top-k kernel")
    small_traffic: Values = parameter(1.0, 0.3, "time of those kernels' reads and writes")
    exchange_latency: Values = parameter(1.0, 0.12, "fixed cost of a dispatch or combine")
    exchange_transfer: Values = parameter(1.0, 0.12, "time on the wire of a dispatch or combine")
    exchange_skew: Values = parameter(0.7, 0.5, "share of the imbalance that also delays a dispatch or combine")
    nic_delay: Values = parameter(1.0, 0.3, "latency of the network, over the fabric's own figure")
    proxy_delay: Values = parameter(5e-5, 0.8, "seconds that a CPU proxy adds to a dispatch or combine across NICs")
    overlap_contention: Values = parameter(0.3, 0.05, "share by which compute slows prefill's transfers beside it")
    reduce_latency: Values = parameter(1.0, 0.4, "fixed cost of an all-reduce")
    reduce_member: Values = parameter(3e-7, 0.7, "seconds that each further member adds to it")
    reduce_transfer: Values = parameter(1.0, 0.25, "time on the wire of an all-reduce")
    reduce_nic: Values = parameter(2.0, 0.6, "time on the NICs of an all-reduce across domains, over its bound")
    gather_latency: Values = parameter(1.0, 0.7, "further all-reduce latencies where one is split in two")
    gather_transfer: Values = parameter(0.5, 0.7, "further share of wire time that gathering attention ranks takes")
    gather_nic: Values = parameter(0.2, 0.8, "share of gathered bytes that each NIC carries, as in a flat ring")
    gather_padding: Values = parameter(1.0, 0.01, "share of the idle ranks that are padded before a gather")
    peer_latency: Values = parameter(
        2e-6, 0.7, "seconds that a dispatch or combine waits for stragglers, per doubling of EP"
    )
    shared_exposed: Values = parameter(
        0.5, 0.6, "share of the shared expert's latency that a second stream leaves exposed"
    )
    prefill_leak: Values = parameter(0.05, 1.0, "share of overlapped prefill work that still shows")
    decode_leak: Values = parameter(0.03, 0.4, "the same in decode, whose transfers take no SMs")
    fused_leak: Values = parameter(0.3, 0.7, "the same for tokens that a fused kernel moves to and from expert GPUs")
    step_overhead: Values = parameter(4e-4, 0.7, "seconds of scheduling per step")
    request_overhead: Values = parameter(4e-6, 0.7, "seconds of scheduling and sampling per running request and step")
    rank_sync: Values = parameter(1e-3, 0.7, "seconds per step to keep attention ranks in step")
    draft_overhead: Values = parameter(5e-4, 0.9, "seconds of bookkeeping per draft pass")
    eager_launch: Values = parameter(6e-4, 0.5, "seconds that the CPU needs to launch a prefill layer without a graph")
    exchange_launch: Values = parameter(5e-4, 0.8, "further seconds for a layer with an all-to-all")
    launch_stall: Values = parameter(0.3, 0.7, "share of those launches that the GPU sits out after a handshake")
    nic_handshake: Values = parameter(3e-4, 0.9, "seconds of that handshake across NICs, per layer")
    prompt_overhead: Values = parameter(5e-4, 0.9, "seconds of scheduling per prompt on an attention rank")
    stage_overhead: Values = parameter(5e-4, 0.9, "seconds to hand a pass to the next pipeline stage")
    stage_scheduling: Values = parameter(4e-3, 0.7, "seconds that a stage's GPUs wait where the CPU does not run ahead")
    pipeline_stall: Values = parameter(0.1, 0.5, "share by which each doubling of the stages slows a full pipeline")
    rank_spread: Values = parameter(0.3, 0.7, "standard deviation of a request's context, over the mean")
    topic_skew: Values = parameter(1.5, 0.3, "relative deviation of one prompt's expert loads from the usual")
    skew: Values = parameter(0.53, 0.5, "variance of the experts' loads over their squared mean")
    drift: Values = parameter(0.12, 0.4, "relative change of an expert's load since it was placed")
    first_acceptance: Values = parameter(0.8, 0.08, "chance that the first draft token is accepted")
    later_acceptance: Values = parameter(0.6, 0.15, "chance for each later one")
    interruption: Values = parameter(1.0, 0.3, "share of a prefill pass for which running requests stall")
    prompt_bunching: Values = parameter(
        0.5, 0.4, "exponent of the attention ranks in the prompts that share a prefill pass"
    )
    handoff: Values = parameter(0.08, 1.5, "seconds from the router through prefill to decode, besides the work")
    burst: Values = parameter(0.1, 1.5, "share of a closed loop's other prompts that a request finds ahead of it")
    startup: Values = parameter(0.05, 1.5, "the same at its start, which raises the mean TTFT but not the median")
    ramp: Values = parameter(0.03, 1.5, "share of a benchmark's clients that its start and its drain leave idle")


SPREAD: dict[str, float] = {f.name: f.metadata["spread"] for f in fields(Parameters)}
MEANING: dict[str, str] = {f.name: f.metadata["meaning"] for f in fields(Parameters)}

GROUPS = {
    "latency": [name for name in SPREAD if name.endswith("_latency")],
    "compute": [name for name in SPREAD if name.endswith("_compute")],
    "memory": [name for name in SPREAD if name.endswith(("_memory", "_traffic"))],
    "fused": ["fused_latency", "fused_compute", "fused_memory"],
    "grouped": ["grouped_latency", "grouped_compute", "grouped_memory"],
    "attention": ["attention_latency", "attention_memory"],
    "host": [
        "step_overhead",
        "request_overhead",
        "rank_sync",
        "draft_overhead",
        "eager_launch",
        "exchange_launch",
        "nic_handshake",
        "stage_scheduling",
        "prompt_overhead",
    ],
}
GROUPS["all"] = [
    *(name for group in ("latency", "compute", "memory", "host") for name in GROUPS[group]),
    *("indexer_time", "recurrent_time", "exchange_transfer", "reduce_transfer"),
]


def scaled_parameters(coefficient: str, tags: Set[str]) -> list[str]:
    """The parameters that a coefficient moves on a system with these tags."""
    target, _, scope = coefficient.partition("@")
    if scope and not tags >= set(scope.split("+")):
        return []
    return GROUPS.get(target, [target])


def parameters_for(coefficients: Mapping[str, float], tags: Set[str]) -> Parameters:
    values = vars(Parameters()).copy()
    for coefficient, factor in coefficients.items():
        for name in scaled_parameters(coefficient, tags):
            values[name] *= factor
    return Parameters(**values)
