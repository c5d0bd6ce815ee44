"""Every operator of a forward pass. The breakdown, the timeline and the total all come from this one list."""

import numpy as np

from costmodel.kernel_time import Op
from costmodel.operators.attention import attention_ops
from costmodel.operators.collectives import all_reduce, dispatch_and_combine, stage_sends
from costmodel.operators.dense import dense_layer_ops, head_ops, router_ops, shared_expert_ops
from costmodel.operators.experts import routed_experts
from costmodel.operators.m_to_n import m_to_n
from costmodel.work import Work


def operators(w: Work) -> list[Op]:
    exchange = _exchange(w)
    reducing = np.where(w.groups.all_to_all, 1.0, w.groups.experts.gpus)
    return [
        *(op for attention in w.system.model.attention for op in attention_ops(w, attention)),
        *all_reduce(w, "attention all-reduce", "attention", w.tokens, w.groups.attention.tp, w.groups.all_to_all),
        *router_ops(w),
        *shared_expert_ops(w),
        *exchange[:1],
        routed_experts(w),
        *exchange[1:],
        *all_reduce(w, "FFN all-reduce", "reduce", w.instance_tokens, reducing, w.groups.gathers),
        *dense_layer_ops(w),
        *head_ops(w),
        *stage_sends(w),
    ]


def _exchange(w: Work) -> list[Op]:
    """Dispatch and combine, where some candidate has them."""
    colocated = dispatch_and_combine(w)
    apart = w.c.apart
    if not np.any(apart):
        return colocated
    if not colocated:
        return [op._replace(time_s=op.time_s * apart, fixed_s=op.fixed_s * apart) for op in m_to_n(w)]
    return [
        op._replace(time_s=op.time_s + remote.time_s * apart, fixed_s=op.fixed_s + remote.fixed_s * apart)
        for op, remote in zip(colocated, m_to_n(w), strict=True)
    ]
