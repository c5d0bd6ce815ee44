"""The router that `export` writes: equal shares whatever an instance's size or queue, and a prompt to its prefix."""

from collections.abc import Iterator, Sequence

import numpy as np

from costmodel.arrays import Ints
from costmodel.specs import Trace
from optimizer.replay import loops
from optimizer.replay.server import Server


def route(instances: Sequence[Server], requests: Trace) -> Iterator[tuple[Server, Ints]]:
    """Each instance that gets requests, with their rising indices. One that is too small passes a request on."""
    servers = list(dict.fromkeys(instances))
    fits = np.array([server.fits(requests) for server in servers])
    kind = np.array([*map(servers.index, instances)])
    owners = loops.owners(home_among(requests, len(instances)), len(instances))
    while len(refused := np.flatnonzero(~fits[kind[owners], np.arange(len(requests))])):
        owners[refused] = (owners[refused] + 1) % len(instances)
    groups = np.split(np.argsort(owners, kind="stable"), np.bincount(owners).cumsum()[:-1])
    return ((server, indices) for server, indices in zip(instances, groups, strict=False) if len(indices))


def home_among(requests: Trace, places: int) -> Ints:
    """The instance or rank that has each request's prefix; -1 if any will do."""
    if requests.home is None:
        return np.full(len(requests), -1)
    return np.nan_to_num(requests.home * places, nan=-1).astype(np.int64)
