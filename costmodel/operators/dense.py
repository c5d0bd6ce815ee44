"""What every token passes besides attention: the router, the shared expert, dense layers and the LM head."""

import numpy as np

from costmodel.kernel_time import Op, Stage, gemm, streaming
from costmodel.specs import USUAL_FORMATS
from costmodel.work import Work


def router_ops(w: Work) -> list[Op]:
    model = w.system.model
    # FP32 scores in and out, the shared expert's activation, and the sum of shared and routed outputs.
    moved = w.ffn_tokens * (8 * model.experts + 6 * model.shared_width / w.groups.ffn_tp + 6 * model.hidden)
    return [
        gemm(w, "router", "attention", w.ffn_tokens, model.hidden, model.experts, USUAL_FORMATS["bf16"]),
        streaming(w, "top-k and activation", "attention", 2, moved),
    ]


def shared_expert_ops(w: Work) -> list[Op]:
    """A second stream hides some of its latency, never its work. Where it is routed, it does not run here at all."""
    exposed = np.minimum(w.system.parameters.shared_exposed, 1.0)
    runs_here = w.c.shared_expert_gpus == 0

    def on_second_stream(op: Op) -> Op:
        time_s = exposed * op.time_s + (1 - exposed) * np.maximum(op.compute_s, op.memory_s)
        return op._replace(
            time_s=time_s * runs_here, fixed_s=op.fixed_s * exposed * runs_here, flops=op.flops * runs_here
        )

    return [on_second_stream(op) for op in _mlp(w, "shared", w.system.model.shared_width)]


def dense_layer_ops(w: Work) -> list[Op]:
    return _mlp(w, "dense", w.system.model.dense_width) if w.system.model.dense_layer_ids else []


def head_ops(w: Work) -> list[Op]:
    """The head runs once, on both microbatches."""
    model = w.system.model
    sampled = (w.requests if w.prefill else w.tokens) * w.c.microbatches
    return [
        gemm(w, "LM head", "head", sampled, model.hidden, model.vocab / w.groups.attention.tp, w.system.formats.head),
        streaming(w, "sampling", "head", 4, 12 * model.vocab * sampled),  # three passes in FP32
    ]


def _mlp(w: Work, stage: Stage, width: int) -> list[Op]:
    if not width:
        return []
    hidden = w.system.model.hidden
    weights = w.system.formats.shared
    shard = width / w.groups.ffn_tp
    return [
        gemm(w, f"{stage} up", stage, w.ffn_tokens, hidden, 2 * shard, weights),
        gemm(w, f"{stage} down", stage, w.ffn_tokens, shard, hidden, weights),
    ]
