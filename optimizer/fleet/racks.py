"""Packing the instances of one or two pools into NVLink domains, here called racks.

An instance larger than a rack takes whole ones first, and its rest is packed like a smaller instance. Instances smaller
than a node take what is left. With two sizes, what fits in several racks is the convex hull of what fits in one, scaled
by their number, so no solver is needed.
"""

from functools import cache, lru_cache

from optimizer.budget import Supply

Pools = tuple[tuple[int, int], ...]  # the GPUs of one instance and the number of instances, for each pool of a supply


@lru_cache(2**16)
def fit(supply: Supply, pools: Pools) -> bool:
    if sum(gpus * count for gpus, count in pools) > supply.gpus:
        return False
    width = supply.domain_gpus // supply.node_gpus
    if width == 1:
        return True
    racks, last_rack, rests = _rests(supply, pools)
    return racks >= 0 and _rests_fit(width, racks, last_rack, rests)


def locate(supply: Supply, pools: Pools) -> list[list[list[int]]]:
    """The nodes of each instance, numbered rack by rack: [pool][instance]. One smaller than a node gets none yet."""
    width = supply.domain_gpus // supply.node_gpus
    nodes: list[list[list[int]]] = []
    start = 0
    for gpus, count in pools:
        whole = gpus // supply.node_gpus // width * width
        nodes.append([list(range(start + whole * i, start + whole * (i + 1))) for i in range(count)])
        start += whole * count

    racks, last_rack, rests = _rests(supply, pools)
    while any(count for _, count in rests):
        room = width if racks else last_rack
        if racks:
            racks -= 1
        else:
            last_rack = 0
        left = next(rest for rest in _after_filling(room, rests) if _rests_fit(width, racks, last_rack, rest))
        node = start
        for instances, (length, before), (_, after) in zip(nodes, rests, left, strict=False):
            for waiting in range(before, after, -1):
                instances[-waiting] += range(node, node + length)
                node += length
        start += width
        rests = left
    return nodes


def _rests(supply: Supply, pools: Pools) -> tuple[int, int, Pools]:
    """The racks that no instance takes whole, the nodes of a last part of a rack, and what must go into them.

    That is always two pairs of a length in nodes and a count.
    """
    width = supply.domain_gpus // supply.node_gpus
    racks, last_rack = divmod(supply.gpus // supply.node_gpus, width)
    rests = []
    for gpus, count in pools:
        whole, length = divmod(gpus // supply.node_gpus, width)
        racks -= whole * count
        rests.append((length, count) if length else (1, 0))
    return racks, last_rack, (*rests, (1, 0))[:2]


def _after_filling(room: int, rests: Pools) -> list[Pools]:
    """What is left after each way to fill one rack, with the most of the first pool first."""
    (a, count_a), (b, count_b) = rests
    ways = range(min(count_a, room // a), -1, -1)
    return [((a, count_a - taken), (b, max(count_b - (room - taken * a) // b, 0))) for taken in ways]


def _rests_fit(width: int, racks: int, last_rack: int, rests: Pools) -> bool:
    return any(
        all(weight_a * count_a + weight_b * count_b <= most * racks for weight_a, weight_b, most in _hull(width, a, b))
        for (a, count_a), (b, count_b) in _after_filling(last_rack, rests)
    )


@cache
def _hull(width: int, a: int, b: int) -> list[tuple[int, int, int]]:
    """The edges around what one rack holds of two lengths. Each is a weight for either count, and their highest sum."""
    most_b = [(width - count_a * a) // b for count_a in range(width // a + 1)]
    edges = [(1, 0, len(most_b) - 1), (0, 1, most_b[0])]
    corner = 0
    while corner < len(most_b) - 1:
        _, after = max(((most_b[i] - most_b[corner]) / (i - corner), i) for i in range(corner + 1, len(most_b)))
        weight_a, weight_b = most_b[corner] - most_b[after], after - corner
        edges.append((weight_a, weight_b, weight_a * corner + weight_b * most_b[corner]))
        corner = after
    return edges
