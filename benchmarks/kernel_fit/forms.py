"""The time of each timed kernel, from the cost model's own operators.

They read a `Work`, which describes a whole deployment. A timing describes one kernel, so each function here hands them
a stand-in with only the fields that they read.
"""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from costmodel import catalog, kernel_time
from costmodel.arrays import Values
from costmodel.calibration.parameters import Parameters
from costmodel.operators import collectives, experts
from costmodel.specs import LIBRARIES, USUAL_FORMATS, WIRE_BYTES, Form, Gpu, Kernels
from kernel_fit.timings import TOP_K, Rows

# These are costs that calibration adds on top of the presets. Fitting with them would take them out of the presets
# again, and so move every stored calibration.
KERNEL_ALONE = Parameters(narrow_width=0.0, small_latency=0.0, reduce_member=0.0, peer_latency=0.0)

WEIGHTS = {"bf16": USUAL_FORMATS["bf16"], "fp8": USUAL_FORMATS["fp8"], "fp4": USUAL_FORMATS["nvfp4"]}
CACHE_BYTES = {"bf16": 2, "fp8": 1}
MLA_KEY, MLA_VALUE = 576, 512  # absorbed widths
INDEX_WIDTH = 128  # the width of an indexer's head
INDEX_TILE = 128  # pairs of a query and a head that one SM takes at a time


class Kernel(NamedTuple):
    family: Any  # a Family, or a group of the links
    dtype: Any  # None for links
    gpu: Gpu
    values: Mapping[str, float]
    timed: bool = True  # as the benchmark ran it; else as an uncalibrated plan does


def time_us(kernel: Kernel, rows: Rows) -> Values:
    return _SECONDS[kernel.family](kernel, rows) * 1e6


def _work(k: Kernel, model: object = None, ranks: Values = 1, **fields: object) -> Any:
    values: dict[str, Any] = dict(k.values)
    forms = {k.family: {k.dtype: Form.model_construct(**values)}} if k.dtype else {}
    system = SimpleNamespace(
        gpu=k.gpu,
        model=model,
        kernels=Kernels.model_construct(forms=forms, links=SimpleNamespace(**values)),
        parameters=KERNEL_ALONE if k.timed else Parameters(),
        formats=SimpleNamespace(experts=WEIGHTS.get(k.dtype)),
        math_dtype=lambda _: k.dtype or "fp8",
        library=LIBRARIES["deepep"],
        combine_dtype="bf16",
    )
    group = SimpleNamespace(system=system, tp=1, ranks=ranks, gpus=ranks)
    supports = SimpleNamespace(each=lambda read: read(SimpleNamespace(library=system.library)))
    groups = SimpleNamespace(attention=group, experts=group, all_to_all=True, supports=supports)
    return SimpleNamespace(system=system, groups=groups, compute_share=1.0, **fields)


def _gemm(k: Kernel, r: Rows) -> Values:
    w = _work(k)
    return kernel_time.gemm(w, "", "dense", r["m"], r["k"], r["n"], w.system.formats.experts).time_s


def _experts(k: Kernel, r: Rows) -> Values:
    rows = r["local_experts"] * r["rows_per_expert"]
    model = SimpleNamespace(hidden=r["hidden"], expert_width=r["intermediate"], top_k=0)
    even = SimpleNamespace(balanced=True)
    w = _work(k, model, rows=rows, touched=r["local_experts"], instance_tokens=r["input_tokens"], c=even)
    time_s = experts._experts(w, k.family, k.dtype).time_s
    if not k.timed or k.family == "masked_experts":
        return time_s
    # The benchmarks pass over the tokens of the whole EP group. A server passes over only those that it received.
    unreceived = 4 * r["hidden"] * np.maximum(r["input_tokens"] - rows, 0)
    return time_s + k.values["a"] * unreceived / k.gpu.hbm_bytes_per_s


def _decode(k: Kernel, r: Rows) -> Values:
    entries = r["batch"] * r["context"]
    queries = r["heads"] * r["query_tokens"]
    padding: Values = 1.0
    if k.family == "mla_decode":
        width = r["head_dim"] + MLA_VALUE
        stored = r["head_dim"]
        padding = np.maximum(1, kernel_time.TILE_ROWS / queries)
    else:
        width = 2 * r["head_dim"]
        stored = 2 * r["kv_heads"] * r["head_dim"]
    flops = 2 * entries * queries * width
    read = entries * stored * CACHE_BYTES[k.dtype]
    return kernel_time.core_attention(_work(k, prefill=False), k.family, k.dtype, flops, read, padding).time_s


def _prefill(k: Kernel, r: Rows) -> Values:
    context = r["seq_len"] / 2  # a causal token sees half its sequence
    width = r["head_dim"] + r["v_head_dim"]
    flops = 2 * r["batch"] * r["seq_len"] * context * r["heads"] * width
    stored = MLA_KEY if k.family == "mla_prefill" else r["kv_heads"] * width
    read = r["batch"] * context * stored * CACHE_BYTES[k.dtype]
    return kernel_time.core_attention(_work(k, prefill=True, context=context), k.family, k.dtype, flops, read).time_s


def _sparse(k: Kernel, r: Rows) -> Values:
    seen = r["batch"] * np.minimum(r["context"], r["top_k"])
    flops = 2 * r["query_tokens"] * seen * r["heads"] * (MLA_KEY + MLA_VALUE)
    read = seen * MLA_KEY * CACHE_BYTES["bf16"]
    padding = np.maximum(1, kernel_time.TILE_ROWS / r["heads"])
    return kernel_time.core_attention(_work(k, prefill=True), k.family, k.dtype, flops, read, padding).time_s


def _indexer(k: Kernel, r: Rows) -> Values:
    queries = r["query_tokens"]
    entries = r["batch"] * (r["context"] - queries / 2)
    # A wave that leaves SMs idle takes as long as a full one. The timed kernel writes scores but picks no top-k.
    wave = k.gpu.sms * INDEX_TILE / r["heads"]
    executed = np.ceil(queries / wave) * wave if k.timed else queries
    flops = 2 * executed * entries * r["heads"] * INDEX_WIDTH
    read = entries * (INDEX_WIDTH + 4 + (4 if k.timed else 8) * queries)
    return kernel_time.indexer(_work(k), k.dtype, flops, read).time_s


def _exchange(k: Kernel, r: Rows) -> Values:
    model = catalog.model("deepseek-v3").model_copy(update={"hidden": r["hidden"], "top_k": TOP_K})
    layout = SimpleNamespace(
        ep=r["ep"],
        comm_sms=r["sms"],
        microbatches=1,
        shared_expert_gpus=0,
        node_limited=False,
        balanced=True,
        apart=False,
    )
    tokens = {"ffn_tokens": r["tokens_per_gpu"], "instance_tokens": r["tokens_per_gpu"] * r["ep"]}
    w = _work(k, model, r["ep"], c=layout, prefill=k.family == "normal", imbalance=1.0, **tokens)
    dispatch, combine = collectives.dispatch_and_combine(w)
    return np.where(r["way"] == "dispatch", dispatch.time_s, combine.time_s)


def _reduce(k: Kernel, r: Rows) -> Values:
    w = _work(k, SimpleNamespace(hidden=1))
    return collectives.all_reduce(w, "", "reduce", r["bytes"] / WIRE_BYTES["bf16"], r["gpus"], False)[0].time_s


def _across_nodes(k: Kernel, r: Rows) -> Values:
    """Normal mode with a norm in place of the cost model's maximum; without a `p`, the maximum."""
    v = k.values
    payload = (
        r["tokens_per_gpu"] * r["hidden"] * np.where(r["way"] == "dispatch", WIRE_BYTES["fp8"], WIRE_BYTES["bf16"])
    )
    sm_s = payload * r["copies"] / (r["sms"] * v["sm_gb_s"] * 1e9 * v["forwarding_share"])
    link_s = payload * r["nvlink_copies"] / (v["normal_gb_s"] * 1e9)
    nic_s = payload * r["rdma_copies"] / (v["nic_gb_s"] * 1e9)
    busy_s = kernel_time.p_norm(v["p"], sm_s, link_s, nic_s) if "p" in v else np.max([sm_s, link_s, nic_s], axis=0)
    return v["t0_us"] * 1e-6 + busy_s


_SECONDS: dict[str, Callable[[Kernel, Rows], Values]] = {
    "gemm": _gemm,
    "fused_experts": _experts,
    "masked_experts": _experts,
    "contiguous_experts": _experts,
    "mla_decode": _decode,
    "gqa_decode": _decode,
    "mla_prefill": _prefill,
    "gqa_prefill": _prefill,
    "sparse_attention": _sparse,
    "indexer": _indexer,
    "low_latency": _exchange,
    "normal": _exchange,
    "across_nodes": _across_nodes,
    "reduce": _reduce,
}
