"""What runs: pools of equal instances, behind a router."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from costmodel.arrays import Ints
from costmodel.calibration.evidence import centred
from costmodel.candidates import Candidates
from costmodel.roles import Role
from costmodel.specs import Workload
from costmodel.system import System

Sharing = Mapping[int, int]  # how many of a pool's instances one lost node stops -> the nodes of which that is true


@dataclass(frozen=True)
class Pool:
    system: System
    instance: Candidates  # a single one: its layout, its batch limit and its placement's imbalance
    count: float
    sharing: Sharing | None = None  # None if no two of its instances share a node

    @property
    def role(self) -> Role:
        return self.system.role

    def serving(self, workload: Workload) -> Candidates:
        """One instance as the cost model takes it."""
        return as_run(self.system, Candidates.stacked([self.instance.serving(workload)]))

    def without(self, nodes: int) -> Self:
        """The pool after the loss of the nodes that stop the most of its instances."""
        return replace(self, count=self.count - stopped(self.sharing or {1: int(self.count)}, nodes), sharing=None)


@dataclass(frozen=True)
class Deployment:
    """No router takes weights, so it gives all the instances of a phase the same number of requests.

    It sends a prompt to the attention rank that has its prefix.
    """

    pools: tuple[Pool, ...]  # those that prefill come first

    @property
    def phases(self) -> dict[Role, list[Pool]]:
        roles = dict.fromkeys(pool.role for pool in self.pools)
        return {role: [pool for pool in self.pools if pool.role is role] for role in roles}

    def without(self, nodes: int) -> Self:
        """The deployment after each pool has lost the nodes that hurt it most."""
        return replace(self, pools=tuple(pool.without(nodes) for pool in self.pools)) if nodes else self

    def routed_rate(self, instance_rates: Sequence[float]) -> float:
        """The requests per second at which the first instance is full, given what one of each pool can take."""
        pools = zip(self.pools, instance_rates, strict=True)
        return min(rate * sum(peer.count for peer in self.phases[pool.role]) for pool, rate in pools)


def stopped(sharing: Sharing, nodes: int) -> int:
    """The most instances that so many lost nodes stop."""
    total = 0
    for instances in sorted(sharing, reverse=True):
        lost = min(nodes, sharing[instances])
        total += lost * instances
        nodes -= lost
    return total


def as_run(system: System, c: Candidates) -> Candidates:
    """Fills in what follows from the system's calibration: its centre, and the drafts' yield where that is NaN."""
    accept_length = np.where(np.isnan(c.accept_length), system.accept_length(c.draft_tokens), c.accept_length)
    return centred(system, c).replace(accept_length=accept_length)


class Group(NamedTuple):
    """Instances of one system, which the cost model scores in one pass."""

    system: System
    instances: Candidates
    rows: Ints  # their places among all the instances


def grouped(instances: Sequence[tuple[System, Candidates]]) -> list[Group]:
    rows_by_system = defaultdict(list)
    for row, (system, _) in enumerate(instances):
        rows_by_system[id(system)].append(row)
    return [
        Group(instances[rows[0]][0], Candidates.stacked([instances[row][1] for row in rows]), np.array(rows))
        for rows in rows_by_system.values()
    ]
