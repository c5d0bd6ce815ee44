"""Dispatch, combine and all-reduce over the scale-up link and the NIC.

The constants come from DeepEP timings on H100 and H800 clusters; docs/model.md names the sources.
"""

import numpy as np

from costmodel import routing
from costmodel.arrays import Values
from costmodel.kernel_time import Op, Stage
from costmodel.specs import WIRE_BYTES
from costmodel.system import System
from costmodel.work import Work

LINK_SHARE = 0.8  # the H800's NVLink delivers 160 of its 200 GB/s
NIC_SHARE = 0.86  # 43 of 50 GB/s
BEST_SPEEDUP = 0.93  # no fit may make a transfer quicker than this: the best on record is 46 of 50 GB/s
# Leaving the domain adds this many NIC latencies: 8.5 µs in low-latency mode, 63 µs with normal mode's handshakes.
LOW_LATENCY_HOPS, NORMAL_HOPS, REDUCE_HOPS = 2.3, 17, 4
FORWARDING_SM_SHARE = 0.55  # an SM moves this much less when it also forwards between the NIC and the link


def _link_rate(system: System, members: Values, kernel_gb_s: float) -> Values:
    gpu = system.gpu
    wired = np.maximum(members - 1, 1) / max(gpu.domain_gpus - 1, 1) if gpu.link_is_mesh else 1.0
    return np.minimum(gpu.link_bytes_per_s * LINK_SHARE * wired, kernel_gb_s * 1e9)


def dispatch_and_combine(w: Work) -> list[Op]:
    """Each takes `fixed_s + tokens × bytes per token × s_per_byte`, or no time in a layout without an all-to-all."""
    if not np.any(w.groups.all_to_all):
        return []
    system, parameters = w.system, w.system.parameters
    latency_s, s_per_byte = _normal(w) if w.prefill else _low_latency(w)
    stragglers_s = (
        parameters.peer_latency * np.log2(w.groups.experts.ranks) / w.c.microbatches
    )  # a second microbatch fills some of the wait
    fixed_s = (latency_s * parameters.exchange_latency + stragglers_s) * w.groups.all_to_all
    # The busiest GPU receives the most and the busiest rank sends the most.
    tokens = np.maximum(
        w.ffn_tokens, w.instance_tokens / w.groups.experts.gpus * (1 + parameters.exchange_skew * (w.imbalance - 1))
    )
    s_per_element = tokens * s_per_byte * (system.model.hidden * np.maximum(parameters.exchange_transfer, BEST_SPEEDUP))
    s_per_element = s_per_element * w.groups.all_to_all
    sent = WIRE_BYTES[system.math_dtype(system.precision.experts)]
    return [
        Op("dispatch", "dispatch", fixed_s + s_per_element * sent, fixed_s, on_link=True),
        Op("combine", "combine", fixed_s + s_per_element * WIRE_BYTES[system.combine_dtype], fixed_s, on_link=True),
    ]


def _low_latency(w: Work) -> tuple[Values, Values]:
    """One copy per expert, straight to its GPU. Returns the latency, and the seconds per byte of a token."""
    system, gpu, ep = w.system, w.system.gpu, w.groups.experts.ranks
    local = np.minimum(ep, gpu.domain_gpus)
    per_gpu = (system.model.top_k + (w.c.shared_expert_gpus > 0)) / ep
    link_s = per_gpu * (local - 1) / _link_rate(system, local, system.kernels.links.low_latency_gb_s)
    nic_s = per_gpu * (ep - local) / (gpu.nic_bytes_per_s * NIC_SHARE)
    latency_us = system.kernels.links.low_latency_us + (ep > local) * (LOW_LATENCY_HOPS * gpu.nic_latency_us)
    return latency_us * 1e-6, np.maximum(link_s, nic_s)


def _normal(w: Work) -> tuple[Values, Values]:
    """One copy per node over the NIC, then one per GPU over the link, all moved by the communication SMs."""
    system, gpu, links, c = w.system, w.system.gpu, w.system.kernels.links, w.c
    top_k = np.add(system.model.top_k, c.shared_expert_gpus > 0)
    local, domains = np.minimum(c.ep, gpu.domain_gpus), np.ceil(c.ep / gpu.domain_gpus)
    gpus_hit: Values = c.ep * (1 - (1 - 1 / c.ep) ** top_k)
    remote: Values = np.where(
        c.node_limited, routing.node_limited_copies(system.model, domains), routing.deduplicated_copies(top_k, domains)
    )
    sms: Values = np.where(c.comm_sms > 0, c.comm_sms, gpu.sms) * np.where(domains > 1, FORWARDING_SM_SHARE, 1.0)
    sm_s = gpus_hit / (sms * links.sm_gb_s * 1e9)
    link_s = gpus_hit * (1 - 1 / local) / _link_rate(system, local, links.normal_gb_s)
    nic_s = remote / (gpu.nic_bytes_per_s * NIC_SHARE)
    latency_us = links.normal_us + (domains > 1) * (NORMAL_HOPS * gpu.nic_latency_us)
    return latency_us * 1e-6, np.maximum(sm_s, np.maximum(link_s, nic_s))


def all_reduce(w: Work, name: str, stage: Stage, tokens: Values, members: Values) -> list[Op]:
    """Of BF16 activations. A gather followed by a reduce-scatter moves the same bytes."""
    if not np.any(members > 1):
        return []
    system, gpu, links, parameters = w.system, w.system.gpu, w.system.kernels.links, w.system.parameters
    local = np.minimum(members, gpu.domain_gpus)
    both_ways = 4 * system.model.hidden * tokens
    link_s = both_ways * (1 - 1 / local) / _link_rate(system, local, links.reduce_gb_s)
    nic_s = both_ways * (1 / local - 1 / members) / (gpu.nic_bytes_per_s * NIC_SHARE)  # a domain's NICs share it
    latency_us = links.reduce_us * (members > 1) + (members > local) * (REDUCE_HOPS * gpu.nic_latency_us)
    fixed_s = (latency_us * 1e-6 + parameters.reduce_member * (members - 1)) * parameters.reduce_latency
    ramp_s = links.reduce_a * 1e-3 * np.sqrt(link_s + nic_s) * parameters.reduce_latency
    wire_s = link_s * np.maximum(parameters.reduce_transfer, BEST_SPEEDUP) + nic_s * np.maximum(
        parameters.reduce_nic, 1.0
    )
    return [Op(name, stage, fixed_s + ramp_s + wire_s, fixed_s, on_link=True)]
