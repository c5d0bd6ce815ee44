"""The router: sends requests to instances in proportion to their capacity."""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np

from costmodel.arrays import Ints
from costmodel.specs import Trace
from studies.replay.server import Server


def route(instances: Sequence[Server], requests: Trace) -> Iterator[tuple[Server, Ints]]:
    """Each instance that gets requests, with their rising indices. Every request must fit some instance.

    A request goes to the instance that has been sent the least for its capacity. Prefill counts new prompt tokens;
    the other phases count requests, since a router cannot know how long an answer will be.
    """
    work = np.ones(len(requests)) if instances[0].role.decodes else requests.input_len - requests.cached_len
    fits = {server: server.fits(requests).tolist() for server in set(instances)}
    sent = [(0.0, number) for number in range(len(instances))]  # a heap
    owners = []
    for request, amount in enumerate(work.tolist()):
        too_small = []
        while not fits[instances[sent[0][1]]][request]:
            too_small.append(heapq.heappop(sent))
        load, number = sent[0]
        heapq.heapreplace(sent, (load + amount / instances[number].requests_per_s, number))
        owners.append(number)
        for entry in too_small:
            heapq.heappush(sent, entry)
    groups = np.split(np.argsort(owners, kind="stable"), np.bincount(np.array(owners, int)).cumsum()[:-1])
    return ((server, own) for server, own in zip(instances, groups, strict=False) if len(own))
