"""Dispatch, combine, all-reduce, all-gather and a pipeline's sends, over the scale-up link and the NIC.

The constants come from DeepEP timings on H100 and H800 clusters; docs/internals/cost-model.md names the sources.
"""

from typing import NamedTuple

import numpy as np

from costmodel import routing
from costmodel.arrays import Condition, Values
from costmodel.kernel_time import Op, Stage
from costmodel.specs import WIRE_BYTES, MathDtype
from costmodel.system import System
from costmodel.work import Work

LINK_SHARE = 0.8  # the H800's NVLink delivers 160 of its 200 GB/s
NIC_SHARE = 0.86  # 43 of 50 GB/s
BEST_SPEEDUP = 0.93  # no fit may make a transfer quicker than this: the best on record is 46 of 50 GB/s
# Leaving the domain adds this many NIC latencies.
LOW_LATENCY_HOPS = 2.3  # 8.5 µs
NORMAL_HOPS = 17  # 63 µs, with normal mode's handshakes
REDUCE_HOPS = 4
# An SM moves this share of its bytes when it also forwards between the NIC and the link; from a sweep of SM counts.
FORWARDING_SM_SHARE = {"dispatch": 0.64, "combine": 0.49}


class Exchange(NamedTuple):
    latency_s: Values
    wire_s: Values  # seconds per byte of a token, over the link or the NIC
    sm_s: Values = 0.0  # the same through the communication SMs


def _link_rate(system: System, members: Values, kernel_gb_s: float) -> Values:
    gpu = system.gpu
    wired = np.maximum(members - 1, 1) / max(gpu.domain_gpus - 1, 1) if gpu.link_is_mesh else 1.0
    return np.minimum(gpu.link_bytes_per_s * LINK_SHARE * wired, kernel_gb_s * 1e9)


def hop_us(system: System) -> Values:
    return system.gpu.nic_latency_us * system.parameters.nic_delay


def dispatch_and_combine(w: Work) -> list[Op]:
    """Each takes a fixed time plus its bytes at the slowest resource's rate; no time without an all-to-all."""
    used = w.groups.all_to_all & np.logical_not(w.c.apart)
    experts = w.groups.experts
    if not np.any(used):
        return []
    system = w.system
    parameters = w.system.parameters
    leaves_domain = experts.gpus > w.system.gpu.domain_gpus
    mode = _normal(w) if w.prefill else _low_latency(w)
    stragglers_s = parameters.peer_latency * np.log2(experts.ranks) / w.c.microbatches  # overlap fills some of it
    proxied = w.groups.supports.each(lambda support: system.gpu.network in support.library.proxied_on)
    proxy_s = parameters.proxy_delay * (leaves_domain & proxied)
    fixed_s = (mode.latency_s * parameters.exchange_latency + stragglers_s + proxy_s) * used
    # The busiest GPU receives the most and the busiest rank sends the most.
    received = w.instance_tokens / experts.gpus * (1 + parameters.exchange_skew * (w.imbalance - 1))
    slowdown = np.maximum(parameters.exchange_transfer, BEST_SPEEDUP)
    elements = np.maximum(w.ffn_tokens, received) * (system.model.hidden * slowdown) * used

    def op(name: Stage, dtype: MathDtype) -> Op:
        sm_s = mode.sm_s / np.where(leaves_domain, FORWARDING_SM_SHARE[name], 1.0) if w.prefill else 0.0
        return Op(
            name, name, fixed_s + elements * WIRE_BYTES[dtype] * np.maximum(mode.wire_s, sm_s), fixed_s, on_link=True
        )

    return [op("dispatch", system.math_dtype(system.formats.experts)), op("combine", system.combine_dtype)]


def _low_latency(w: Work) -> Exchange:
    """Low-latency mode sends one copy per expert, straight to its GPU."""
    system = w.system
    gpu = w.system.gpu
    ep = w.groups.experts.ranks
    local = np.minimum(ep, gpu.domain_gpus)
    per_gpu = (system.model.top_k + (w.c.shared_expert_gpus > 0)) / ep
    link_s = per_gpu * (local - 1) / _link_rate(system, local, system.kernels.links.low_latency_gb_s)
    nic_s = per_gpu * (ep - local) / (gpu.nic_bytes_per_s * NIC_SHARE)
    latency_us = system.kernels.links.low_latency_us + (ep > local) * (LOW_LATENCY_HOPS * hop_us(system))
    return Exchange(latency_us * 1e-6, np.maximum(link_s, nic_s))


def _normal(w: Work) -> Exchange:
    """Normal mode's SMs send one copy per node over the NIC, then one per GPU over the link."""
    system = w.system
    gpu = w.system.gpu
    links = w.system.kernels.links
    c = w.c
    top_k = np.add(system.model.top_k, c.shared_expert_gpus > 0)
    local = np.minimum(c.ep, gpu.domain_gpus)
    domains = np.ceil(c.ep / gpu.domain_gpus)
    gpus_hit: Values = c.ep * (1 - (1 - 1 / c.ep) ** top_k)
    remote: Values = np.where(
        c.node_limited & np.logical_not(c.balanced),
        routing.node_limited_copies(system.model, domains),
        routing.deduplicated_copies(top_k, domains),
    )
    sms: Values = np.where(c.comm_sms > 0, c.comm_sms, gpu.sms)
    sm_s = gpus_hit / (sms * (links.sm_gb_s * 1e9 * w.groups.supports.each(lambda support: support.library.sm_speed)))
    link_s = gpus_hit * (1 - 1 / local) / _link_rate(system, local, links.normal_gb_s)
    nic_s = remote / (gpu.nic_bytes_per_s * NIC_SHARE)
    latency_us = links.normal_us + (domains > 1) * (NORMAL_HOPS * hop_us(system))
    contention = 1 + system.parameters.overlap_contention * (c.microbatches > 1)
    return Exchange(latency_us * 1e-6, np.maximum(link_s, nic_s) * contention, sm_s * contention)


def all_reduce(w: Work, name: str, stage: Stage, tokens: Values, members: Values, split: Condition) -> list[Op]:
    """An all-reduce of BF16 activations. With `split`, it is a reduce-scatter and an all-gather around the experts."""
    if not np.any(members > 1):
        return []
    system = w.system
    gpu = w.system.gpu
    links = w.system.kernels.links
    parameters = w.system.parameters
    local = np.minimum(members, gpu.domain_gpus)
    both_ways = 4 * system.model.hidden
    across = members > local
    per_local = 1 / local
    flat_s = both_ways / (gpu.nic_bytes_per_s * NIC_SHARE)  # per token, like the other times on a wire
    link_s = (1 - per_local) * (both_ways / _link_rate(system, local, links.reduce_gb_s))
    nic_s = (per_local - 1 / members) * flat_s  # a domain's NICs share it
    latency_s = links.reduce_us * 1e-6 * (members > 1) + across * (REDUCE_HOPS * hop_us(system) * 1e-6)
    repeats = parameters.reduce_latency * (1 + parameters.gather_latency * split)
    fixed_s = (latency_s + parameters.reduce_member * (members - 1)) * repeats
    ramp_s = np.sqrt(tokens * (link_s + nic_s)) * (links.reduce_a * 1e-3 * parameters.reduce_latency)
    wire_s = link_s * np.maximum(parameters.reduce_transfer, BEST_SPEEDUP)
    wire_s = wire_s + nic_s * np.maximum(parameters.reduce_nic, 1.0)
    if stage == "reduce" and np.any(split):  # gathering pads and copies, and does not add up inside a node first
        wire_s = wire_s + (link_s * parameters.gather_transfer + across * (flat_s * parameters.gather_nic)) * split
    return [Op(name, stage, fixed_s + ramp_s + tokens * wire_s, fixed_s, on_link=True)]


def all_gather(w: Work, name: str, part_bytes: Values, members: Values, span: Values) -> Op:
    """Each member receives a part from every other. They lie among `span` neighbouring GPUs."""
    system = w.system
    links = w.system.kernels.links
    parameters = w.system.parameters
    across = span > system.gpu.domain_gpus
    link_rate = _link_rate(system, np.minimum(members, system.gpu.domain_gpus), links.reduce_gb_s)
    rate = np.where(across, system.gpu.nic_bytes_per_s * NIC_SHARE, link_rate)
    latency_us = links.reduce_us + across * (REDUCE_HOPS * hop_us(system))
    fixed_s = latency_us * 1e-6 * parameters.reduce_latency * (members > 1)
    return Op(name, "attention", fixed_s + part_bytes * (members - 1) / rate, fixed_s, on_link=True)


def stage_sends(w: Work) -> list[Op]:
    """The sends between all stages. Each GPU sends its share of the activations and the residual, in BF16."""
    system = w.system
    gpu = w.system.gpu
    c = w.c
    if not np.any(c.pp > 1):
        return []
    link_rate = _link_rate(system, 2, system.kernels.links.reduce_gb_s)
    rate = np.where(c.gpus > gpu.domain_gpus, gpu.nic_bytes_per_s * NIC_SHARE, link_rate)
    fixed_s = (c.pp - 1) * system.parameters.stage_overhead
    sent = 4 * system.model.hidden * w.tokens * c.microbatches / c.attention_tp
    return [Op("stage sends", "sends", fixed_s + (c.pp - 1) * sent / rate, fixed_s, on_link=True)]
