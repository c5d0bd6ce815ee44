"""Tokens on their way from M attention GPUs to N expert GPUs, and back."""

import numpy as np

from costmodel.arrays import Values
from costmodel.kernel_time import Op, Stage
from costmodel.operators.collectives import LINK_SHARE, LOW_LATENCY_HOPS, NIC_SHARE, hop_us
from costmodel.specs import WIRE_BYTES, Gpu, MathDtype
from costmodel.work import Work


def copies_per_expert_gpu(w: Work) -> Values:
    """A token is copied to each expert that it picks; over NICs, to each expert node if that is fewer (StepMesh)."""
    experts = w.groups.experts
    by_node = w.instance_tokens / np.minimum(experts.gpus, experts.system.gpu.gpus_per_node)
    return np.where(w.crosses_nics, np.minimum(w.rows, by_node), w.rows)


def m_to_n(w: Work) -> list[Op]:
    """The busier end sets the time. A node that gets each token once passes it round over its link meanwhile."""
    system = w.system
    experts = w.groups.experts
    crosses = w.crosses_nics

    def rate(gpu: Gpu) -> Values:
        return np.where(crosses, gpu.nic_bytes_per_s * NIC_SHARE, gpu.link_bytes_per_s * LINK_SHARE)

    received = copies_per_expert_gpu(w)
    sent = received * experts.gpus / w.groups.attention.gpus
    passed_round = w.instance_tokens * (received < w.rows) / (experts.system.gpu.link_bytes_per_s * LINK_SHARE)
    byte_s = np.maximum(np.maximum(received / rate(experts.system.gpu), sent / rate(system.gpu)), passed_round)
    fixed_s = (system.kernels.links.low_latency_us + crosses * LOW_LATENCY_HOPS * hop_us(system)) * 1e-6

    def op(name: Stage, dtype: MathDtype) -> Op:
        return Op(name, name, fixed_s + system.model.hidden * WIRE_BYTES[dtype] * byte_s, fixed_s, on_link=True)

    sent_dtype = experts.system.math_dtype(system.formats.experts)
    return [op("dispatch", sent_dtype), op("combine", system.combine_dtype)]
