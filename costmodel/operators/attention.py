"""The operators of each kind of attention. Its projections give both the GEMMs and the weights that a GPU holds."""

from typing import NamedTuple

import numpy as np

from costmodel import kernel_time
from costmodel.arrays import Values
from costmodel.kernel_time import TILE_ROWS, Op, Stage
from costmodel.operators.context import context_exchange
from costmodel.specs import Attention, Compressed, Gqa, Indexer, Linear, MathDtype, Mla, WeightFormat
from costmodel.system import System
from costmodel.work import Work


class Projection(NamedTuple):
    """`batch` weights of [k, n] on one GPU."""

    name: str
    stage: Stage
    k: Values
    n: Values
    weights: WeightFormat
    batch: Values = 1
    expands_cache: bool = False  # also runs over the cached prefix


def projections(system: System, a: Attention, tp: Values, prefill: bool) -> list[Projection]:
    hidden = system.model.hidden
    weights = system.formats.attention

    def pre_attention(name: str, k: Values, n: Values, batch: Values = 1) -> Projection:
        return Projection(name, "qkv", k, n, weights, batch)

    def output(k: Values) -> Projection:
        return Projection("output projection", "attention", k, hidden, system.formats.attention_output)

    def index(rank: int, indexer: Indexer | None) -> list[Projection]:
        return [pre_attention("indexer query", rank, indexer.heads * indexer.head_dim)] if indexer else []

    match a:
        case Gqa():
            queries = (1 + a.gated) * a.heads / tp * a.head_dim
            kv_heads = np.maximum(1, a.kv_heads / tp)
            return [
                pre_attention("QKV projection", hidden, queries + kv_heads * a.pair_dim),
                output(a.output_width / tp),
            ]
        case Linear():
            return [pre_attention("input projection", hidden, a.input_width / tp), output(a.output_width / tp)]
        case Compressed():
            width = a.heads * a.head_dim / tp
            ranks = a.output_width / tp
            return [
                pre_attention("down projection", hidden, a.q_rank + a.head_dim + a.compressor_width()),
                pre_attention("query up", a.q_rank, width),
                *index(a.q_rank, a.indexer),
                Projection("output groups", "attention", width / (a.o_groups / tp), a.o_rank, weights, a.o_groups / tp),
                output(ranks),
            ]
        case Mla():
            heads = a.heads / tp
            keys = a.indexer.head_dim + a.indexer.heads if a.indexer else 0
            if prefill and not a.top_k:  # expanded: fewer FLOPs per pair of tokens
                kv_up = [pre_attention("KV up", a.kv_rank, heads * (a.nope_dim + a.v_dim))._replace(expands_cache=True)]
            else:  # absorbed: attention runs on the latents themselves
                kv_up = [
                    pre_attention("absorb keys", a.nope_dim, a.kv_rank, heads),
                    Projection("absorb values", "attention", a.kv_rank, a.v_dim, weights, heads),
                ]
            return [
                pre_attention("down projection", hidden, (a.q_rank or 0) + a.kv_rank + a.rope_dim + keys),
                pre_attention("query up", a.q_rank or hidden, heads * (a.nope_dim + a.rope_dim)),
                *index(a.q_rank or hidden, a.indexer),
                *kv_up,
                output(heads * a.v_dim),
            ]


def attention_ops(w: Work, a: Attention) -> list[Op]:
    system = w.system
    parts = projections(system, a, w.groups.attention.tp, w.prefill)
    gemms = [
        kernel_time.gemm(
            w, p.name, p.stage, _expanded(w) if p.expands_cache else w.tokens, p.k, p.n, p.weights, p.batch
        )
        for p in parts
    ]
    # Two norms each read and write the activation and every residual stream; RoPE and cache writes pass over Q, K, V.
    streams = a.streams if isinstance(a, Compressed) else 1
    elements = 4 * (1 + streams) * system.model.hidden + sum(p.n for p in parts if p.stage == "qkv")
    small = kernel_time.streaming(w, "norms and RoPE", "qkv", 4 if streams == 1 else 8, 2 * w.tokens * elements)
    core = [*_core(w, a), *context_exchange(w, a)]
    ops = [small, *(op for op in gemms if op.stage == "qkv"), *core, *(op for op in gemms if op.stage != "qkv")]
    return [op._replace(layer_share=a.layers / system.model.layers) for op in ops]


def _expanded(w: Work) -> Values:
    """A chunk's new tokens, and the cached prefixes behind them."""
    return w.tokens * (w.c.prompt_cp * w.c.input_len / w.c.new_len)


def _core(w: Work, a: Attention) -> list[Op]:
    """Under decode's context parallelism, a GPU runs `cp` times the heads on its share of the tokens."""
    kv = w.system.kv_dtype
    tp = w.groups.attention.tp
    cp = 1.0 if w.prefill else w.c.cache_cp
    math: MathDtype = "bf16" if kv == "bf16" else "fp8"
    match a:
        case Linear():
            return [_recurrence(w, a)]
        case Gqa():
            seen = np.minimum(w.context, a.window) if a.window else w.context
            flops = 2 * w.tokens * seen * a.heads / tp * a.pair_dim
            read = w.requests * a.cache(kv, tp).bytes(w.context * w.longest_contexts) / cp
            return [kernel_time.core_attention(w, "gqa_prefill" if w.prefill else "gqa_decode", math, flops, read)]
        case Compressed():
            entries = w.context / a.ratio if a.ratio else 0.0
            seen = np.minimum(w.context, a.window) + np.minimum(entries, a.top_k or np.inf)
            core = _sparse(w, a.heads, seen, 2 * a.head_dim, a.entry_bytes(kv))
            return [*_index(w, a.indexer, entries, a.key_bytes(kv), "fp4" if a.cache_dtype == "fp4" else "fp8"), core]
        case Mla() if a.top_k:
            seen = np.minimum(w.context, a.top_k) / cp
            core = _sparse(w, a.heads * cp, seen, 2 * a.kv_rank + a.rope_dim, a.entry_bytes(kv))
            return [*_index(w, a.indexer, w.context, a.key_bytes(kv), "fp8"), core]
        case Mla():
            pairs = w.tokens * w.context * a.heads / tp
            read = w.requests * w.context * a.entry_bytes(kv) / cp
            if w.prefill:
                flops = 2 * pairs * (a.nope_dim + a.rope_dim + a.v_dim)
                return [kernel_time.core_attention(w, "mla_prefill", math, flops, read)]
            padding = np.maximum(1, TILE_ROWS * tp / (a.heads * cp * (1 + w.c.draft_tokens)))
            flops = 2 * pairs * (2 * a.kv_rank + a.rope_dim)
            longest = w.longest_contexts
            return [kernel_time.core_attention(w, "mla_decode", math, flops, read * longest, padding * longest)]


def _sparse(w: Work, heads: Values, seen: Values, width: int, entry_bytes: float) -> Op:
    """Each query gathers entries of its own; in prefill its neighbours' picks are still in the L2 cache."""
    heads = heads / w.groups.attention.tp
    read = (w.requests if w.prefill else w.tokens) * seen * entry_bytes
    flops = 2 * w.tokens * seen * heads * width
    return kernel_time.core_attention(w, "sparse_attention", "bf16", flops, read, np.maximum(1, TILE_ROWS / heads))


def _index(w: Work, indexer: Indexer | None, entries: Values, key_bytes: float, dtype: MathDtype) -> list[Op]:
    """Every rank of an attention group scores all keys, writes the FP32 scores, and reads them to pick the best."""
    if indexer is None:
        return []
    flops = 2 * w.tokens * entries * indexer.heads * indexer.head_dim
    return [kernel_time.indexer(w, dtype, flops, entries * (w.requests * key_bytes + 8 * w.tokens))]


def _recurrence(w: Work, a: Linear) -> Op:
    """Decode reads the state and writes one per token. Prefill does so per chunk of 64, in several passes."""
    state = a.cache(w.system.kv_dtype, w.groups.attention.tp).state
    states = w.requests + (w.tokens / 32 if w.prefill else w.tokens)
    moved = states * state + w.tokens * 16 * a.conv_channels / w.groups.attention.tp
    return kernel_time.streaming(w, "recurrence", "attention", 4, moved, w.system.parameters.recurrent_time)
