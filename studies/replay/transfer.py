"""KV transfers. Each attention rank moves one cache at a time, on the sending side and on the receiving one."""

import heapq
import math

import numpy as np

from costmodel.arrays import Floats
from costmodel.specs import Trace
from studies.replay.server import Server


def sent(server: Server, requests: Trace, prefilled_s: Floats) -> Floats:
    """When each cache has left a prefill instance: [request]."""
    return _queued(prefilled_s, server.transfer_s(requests), server.ranks)


def received(server: Server, requests: Trace) -> Floats:
    """When each has entered a decode instance. With a NIC free, that is as soon as it has been sent."""
    seconds = server.transfer_s(requests)
    return np.maximum(requests.arrival_s, _queued(requests.arrival_s - seconds, seconds, server.ranks))


def _queued(ready_s: Floats, seconds: Floats, nics: int) -> Floats:
    order, free_s, ends_s = np.argsort(ready_s, kind="stable"), [-math.inf] * nics, []
    for start_s, own_s in zip(ready_s[order].tolist(), seconds[order].tolist(), strict=True):
        ends_s.append(max(start_s, free_s[0]) + own_s)
        heapq.heapreplace(free_s, ends_s[-1])
    return np.array(ends_s)[np.argsort(order)]
