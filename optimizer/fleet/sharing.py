"""Which instances share a node. They fail together, so this decides what a lost node costs.

Nodes with the same contents are counted, not listed, so nothing here grows with the fleet.
"""

from collections import Counter
from functools import lru_cache, partial
from itertools import permutations

from costmodel.deployment import Sharing, stopped
from optimizer.budget import Supply
from optimizer.fleet.racks import Pools

Contents = tuple[int, ...]  # [pool]: its instances on one node


def spread(supply: Supply, pools: Pools) -> Counter[Contents]:
    """How many shared nodes have each contents.

    Larger instances go first, so that all find room. Of equal ones, those go first that make the losses smaller.
    """

    def losses(nodes: Counter[Contents]) -> float:
        return sum(max(contents[pool] for contents in nodes) / pools[pool][1] for pool in small)

    small = [pool for pool, (gpus, count) in enumerate(pools) if count and gpus < supply.node_gpus]
    orders = {tuple(sorted(order, key=lambda pool: -pools[pool][0])) for order in permutations(small)}
    return min((_spread_in(order, supply, pools) for order in sorted(orders)), key=losses)


def _spread_in(order: tuple[int, ...], supply: Supply, pools: Pools) -> Counter[Contents]:
    """Spreads the pools in this order. Each instance goes to the node where its pool has fewest."""

    def crowding(pool: int, kind: tuple[int, Contents]) -> tuple[int, bool, int]:
        room, contents = kind
        return contents[pool], not any(contents), -room

    node = supply.node_gpus
    free, spare = divmod(supply.gpus - sum(gpus * count for gpus, count in pools if gpus >= node), node)
    empty = (0,) * len(pools)
    nodes = Counter({(node, empty): free, (spare, empty): 1})  # by their free GPUs and their contents
    for index in order:
        gpus, left = pools[index]
        while left:
            roomy = [(room, contents) for room, contents in +nodes if room >= gpus]
            room, contents = min(roomy, key=partial(crowding, index), default=(node, empty))
            taken = min(left, max(nodes[room, contents], 1))
            fuller = (*contents[:index], contents[index] + 1, *contents[index + 1 :])
            nodes.update({(room, contents): -taken, (room - gpus, fuller): taken})
            left -= taken
    in_use = Counter[Contents]()
    for (_, contents), number in (+nodes).items():
        if any(contents):
            in_use[contents] += number
    return in_use


def sharings(supply: Supply, pools: Pools) -> list[Sharing]:
    """For each pool, how many nodes hold each number of its instances."""
    by_pool = [Counter({1: count if gpus >= supply.node_gpus else 0}) for gpus, count in pools]
    if any(gpus < supply.node_gpus for gpus, _ in pools):
        for contents, nodes in spread(supply, pools).items():
            for sharing, instances in zip(by_pool, contents, strict=True):
                sharing[instances] += nodes
    return list(by_pool)


@lru_cache(2**16)
def survivors(supply: Supply, pools: Pools, lost_nodes: int) -> tuple[int, ...]:
    """For each pool, the instances that are left after the loss of the nodes that hurt it most."""
    shared = sharings(supply, pools)
    return tuple(count - stopped(sharing, lost_nodes) for (_, count), sharing in zip(pools, shared, strict=True))
