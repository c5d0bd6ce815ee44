"""A fleet: one option for each phase, how many instances of it run, and on which nodes."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from costmodel.deployment import Deployment, Pool
from costmodel.roles import MODES, Mode
from optimizer.budget import Budget, Supply
from optimizer.fleet import racks, sharing
from optimizer.fleet.racks import Pools
from optimizer.option import Option, instances_of


class Location(NamedTuple):
    nodes: list[int]
    first_gpu: int = 0  # within the node, for an instance that shares one


class Fleet(NamedTuple):
    """What the search proposes. Its rates are the search's beliefs; a plan's figures come from its deployment."""

    options: tuple[Option, ...]  # the one that prefills comes first
    counts: tuple[int, ...]
    budget: Budget

    @property
    def mode(self) -> Mode:
        return next(mode for mode, roles in MODES.items() if self.options[0].space.system.role in roles)

    @property
    def gpus(self) -> int:
        return sum(option.gpus * count for option, count in zip(self.options, self.counts, strict=True))

    @property
    def deployment(self) -> Deployment:
        shared = [
            pool_sharing for supply, pools in self._by_supply() for pool_sharing in sharing.sharings(supply, pools)
        ]
        pools = zip(self.options, self.counts, shared, strict=True)
        return Deployment(
            tuple(
                Pool(option.space.system, instances_of([option]).single(0), count, pool_sharing)
                for option, count, pool_sharing in pools
            )
        )

    def with_count(self, pool: int, count: int) -> "Fleet":
        return Fleet(self.options, (*self.counts[:pool], count, *self.counts[pool + 1 :]), self.budget)

    def fits(self) -> bool:
        return all(racks.fit(supply, pools) for supply, pools in self._by_supply())

    def survivors(self, lost_nodes: int) -> tuple[int, ...]:
        """For each pool, the instances that are left after the loss of the nodes that hurt it most."""
        if not lost_nodes:
            return self.counts
        return sum((sharing.survivors(supply, pools, lost_nodes) for supply, pools in self._by_supply()), ())

    def pool_rates(self, lost_nodes: int = 0) -> list[float]:
        """The requests per second that each pool takes within the promise; none if it cannot hold its prefixes."""
        left = zip(self.options, self.survivors(lost_nodes), strict=True)
        return [option.rate * count if count >= option.fewest else 0.0 for option, count in left]

    def rate(self, lost_nodes: int = 0) -> float:
        return min(self.pool_rates(lost_nodes))

    def capacity(self, lost_nodes: int = 0) -> float:
        return min(o.capacity * count for o, count in zip(self.options, self.survivors(lost_nodes), strict=True))

    def node_loss(self) -> float:
        """The share of its capacity that the worst lost node takes."""
        return 1 - self.capacity(1) / self.capacity()

    def locations(self) -> list[list[Location]]:
        """Where each instance runs: [pool][instance]. A supply's nodes follow those in use of the supply before it."""
        located = {supply: _locate(supply, pools) for supply, pools in self._by_supply()}
        first = 0
        for supply in self.budget.supplies:
            located[supply] = [
                [Location([first + node for node in at.nodes], at.first_gpu) for at in pool] for pool in located[supply]
            ]
            first = 1 + max(node for pool in located[supply] for at in pool for node in at.nodes)
        return [pool for pools in located.values() for pool in pools]

    def _by_supply(self) -> Iterator[tuple[Supply, Pools]]:
        """Each supply with its pools, in the order of the options."""
        pools = tuple((option.gpus, count) for option, count in zip(self.options, self.counts, strict=True))
        if len(self.budget.supplies) == 1:
            yield self.budget.supplies[0], pools
        else:
            yield from ((self.budget.of(o.phase), (pool,)) for o, pool in zip(self.options, pools, strict=True))


def _locate(supply: Supply, pools: Pools) -> list[list[Location]]:
    """Shared nodes take the numbers left over. The emptiest comes last, where the budget may have part of a node."""
    located = [[Location(nodes) for nodes in pool if nodes] for pool in racks.locate(supply, pools)]
    used = {node for pool in located for at in pool for node in at.nodes}
    free = (node for node in itertools.count() if node not in used)
    sizes = [gpus for gpus, _ in pools]

    def gpus_in(contents: sharing.Contents) -> int:
        return sum(gpus * instances for gpus, instances in zip(sizes, contents, strict=True))

    shared = sorted(sharing.spread(supply, pools).elements(), key=gpus_in, reverse=True)
    for contents, node in zip(shared, free, strict=False):
        first_gpu = 0
        for pool in sorted(range(len(pools)), key=lambda pool: -sizes[pool]):
            for _ in range(contents[pool]):
                located[pool].append(Location([node], first_gpu))
                first_gpu += sizes[pool]
    return [sorted(pool) for pool in located]
