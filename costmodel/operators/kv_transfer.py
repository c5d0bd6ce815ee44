"""Moving a request's KV cache from its prefill instance to its decode instance, and from the host to the GPU."""

import numpy as np

from costmodel.arrays import Condition, Values
from costmodel.cache import request_cache_bytes
from costmodel.candidates import Candidates
from costmodel.operators.collectives import NIC_SHARE
from costmodel.system import System


def kv_transfer_s(system: System, cache_bytes: Values) -> Values:
    """Seconds to hand one request's cache to a decode instance, over one GPU's NIC and with nothing hidden."""
    return system.gpu.nic_latency_us * 1e-6 + cache_bytes / (system.gpu.nic_bytes_per_s * NIC_SHARE)


def prompt_transfer_s(system: System, c: Candidates) -> Values:
    """Seconds to send the mean prompt's cache. With nearly all hits or short answers, it bounds both phases."""
    return kv_transfer_s(system, request_cache_bytes(system, c, c.input_len))


def host_load_s(system: System, c: Candidates, from_host: Condition) -> Values:
    """Seconds to load the mean prompt's cached prefix. With a host cache, every hit is taken to come from there."""
    if not np.any(from_host):
        return 0.0
    cached = request_cache_bytes(system, c, c.input_len) * (1 - c.new_len / c.input_len)
    return cached * from_host / (system.gpu.host_gb_s * 1e9)
