"""Every operator of a forward pass. The breakdown, the timeline and the total all come from this one list."""

import numpy as np

from costmodel import kernel_time
from costmodel.candidates import Array
from costmodel.kernel_time import Op, Stage
from costmodel.operators.attention import attention_ops
from costmodel.operators.collectives import all_reduce, exchange_ops
from costmodel.work import Work


def operators(w: Work) -> list[Op]:
    model, tp = w.system.model, w.c.attention_tp
    ops = [op for attention in model.attention for op in attention_ops(w, attention)]
    ops += all_reduce(w, "attention all-reduce", "attention", w.tokens, tp)
    ops.append(kernel_time.gemm(w, "router", "attention", w.ffn_tokens, model.hidden, model.experts, "bf16"))
    ops.append(kernel_time.streaming(w, "top-k and activation", "attention", 2, _routing_bytes(w)))
    if model.shared_width:
        ops += [_beside_experts(w, op) for op in _mlp(w, "shared", "shared", model.shared_width)]
    exchange = exchange_ops(w)
    ops += [*exchange[:1], kernel_time.routed_experts(w), *exchange[1:]]
    ops += all_reduce(w, "FFN all-reduce", "reduce", w.instance_tokens, w.ffn_tp)
    if model.dense_layer_ids:
        ops += _mlp(w, "dense", "dense", model.dense_width)
    sampled = (w.requests if w.prefill else w.tokens) * w.c.microbatches  # the head runs once, on both microbatches
    ops.append(kernel_time.gemm(w, "LM head", "head", sampled, model.hidden, model.vocab / tp, w.system.precision.head))
    ops.append(kernel_time.streaming(w, "sampling", "head", 4, 12 * model.vocab * sampled))  # three passes in FP32
    return ops


def _routing_bytes(w: Work) -> Array:
    """FP32 scores in and out, the shared expert's activation, and the sum of shared and routed outputs."""
    model = w.system.model
    return w.ffn_tokens * (8 * model.experts + 6 * model.shared_width / w.ffn_tp + 6 * model.hidden)


def _mlp(w: Work, name: str, stage: Stage, width: int) -> list[Op]:
    hidden, dtype, width = w.system.model.hidden, w.system.precision.shared, width / w.ffn_tp
    return [
        kernel_time.gemm(w, f"{name} up", stage, w.ffn_tokens, hidden, 2 * width, dtype),
        kernel_time.gemm(w, f"{name} down", stage, w.ffn_tokens, width, hidden, dtype),
    ]


def _beside_experts(w: Work, op: Op) -> Op:
    """A second stream hides some of the shared expert's latency, never its work. Routed, it is not run here at all."""
    exposed, here = np.minimum(w.system.parameters.shared_exposed, 1.0), w.c.shared_expert_gpus == 0
    time_s = exposed * op.time_s + (1 - exposed) * np.maximum(op.compute_s, op.memory_s)
    return op._replace(time_s=time_s * here, fixed_s=op.fixed_s * exposed * here, flops=op.flops * here)
