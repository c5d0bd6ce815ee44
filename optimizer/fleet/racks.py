"""Packing instances into NVLink domains, and naming the nodes that each takes.

The CP-SAT model is a flow: a domain is a path over its nodes, from 0 to its size, and an instance is an arc as long as
it has nodes. So the model does not grow with the number of domains. An instance larger than a domain takes whole ones
first, and its rest is an arc like any other.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from costmodel.specs import Gpu
from optimizer.integers import Integer, IntegerProgram

Arc = tuple[int, int]  # its first node in the domain, and its length; length 0 leaves one node to others


class Location(NamedTuple):
    nodes: list[int]
    first_gpu: int = 0  # within the node, for an instance that shares one


def surely_fit(gpu: Gpu, budget: int, counts: Sequence[tuple[int, int]]) -> bool:
    """Whether best fit, largest first, finds room for instances that are within the budget, given as (GPUs, count)."""
    width, nodes = gpu.domain_gpus // gpu.gpus_per_node, budget // gpu.gpus_per_node
    sized = [(gpus // gpu.gpus_per_node, count) for gpus, count in counts]
    whole = nodes // width - sum(size // width * count for size, count in sized)
    free = Counter({width: whole}) + Counter({nodes % width: 1})  # domains, by the nodes that they have left
    for length, count in sorted(((size % width, count) for size, count in sized if size % width), reverse=True):
        for room in range(length, width + 1):
            while count and free[room]:
                each = min(room // length, count)
                domains = min(free[room], count // each)
                free.update({room: -domains, room - each * length: domains})
                count -= each * domains
        if count:
            return False
    return whole >= 0


def constrain(
    model: IntegerProgram, gpu: Gpu, budget: int, counts: Sequence[tuple[int, Integer]]
) -> dict[Arc, Integer]:
    """Make the instances, given as (GPUs, count), fit the domains that the budget buys. Returns the flow."""
    width, nodes = gpu.domain_gpus // gpu.gpus_per_node, budget // gpu.gpus_per_node
    if width == 1 or not nodes:
        return {}
    domains = -(-nodes // width)
    sized = [(gpus // gpu.gpus_per_node, count) for gpus, count in counts]
    sized.append((domains * width - nodes, 1))  # the nodes that the last domain lacks
    lengths = {size % width for size, _ in sized} - {0}
    flow = {
        (start, length): model.integer(domains)
        for length in sorted({0, *lengths})
        for start in range(width - max(length, 1) + 1)
    }
    for node in range(1, width):
        arriving = [arcs for (start, length), arcs in flow.items() if start + max(length, 1) == node]
        model.add(sum(arriving) == sum(arcs for (start, _), arcs in flow.items() if start == node))
    for length in lengths:
        wanted = sum(count for size, count in sized if size % width == length)
        model.add(sum(arcs for (_, own), arcs in flow.items() if own == length) == wanted)
    whole = sum(size // width * count for size, count in sized)
    model.add(sum(arcs for (start, _), arcs in flow.items() if start == 0) + whole <= domains)
    return flow


def locate(gpu: Gpu, budget: int, sizes: Sequence[int], flow: Mapping[Arc, int]) -> list[list[int]]:
    """The nodes of instances that have whole ones, given their GPUs and the flow; numbered domain by domain."""
    node, width = gpu.gpus_per_node, gpu.domain_gpus // gpu.gpus_per_node
    spans, start = [], 0
    for size in sizes:  # whole domains come first
        spans.append(list(range(start, start := start + size // node // width * width)))
    rests = _rests(flow, width, start, budget // node)
    for span, size in zip(spans, sizes, strict=True):
        if length := size // node % width:
            span += rests[length].pop(0)
    return spans


def _rests(flow: Mapping[Arc, int], width: int, first_node: int, nodes: int) -> dict[int, list[range]]:
    """The runs of nodes in the domains that instances share, by their length."""
    domains = list(_domains(flow, width))
    starts = [first_node + width * i for i in range(len(domains))]
    if domains and (lacking := -nodes % width):  # the short domain is the last of the budget
        domains.sort(key=lambda lengths: lacking in lengths)
        domains[-1].remove(lacking)
        starts[-1] = nodes // width * width
    runs = defaultdict(list)
    for start, lengths in zip(starts, domains, strict=True):
        for length in lengths:
            runs[length].append(range(start, start := start + length))
    return runs


def _domains(flow: Mapping[Arc, int], width: int) -> Iterator[list[int]]:
    """The flow's paths that hold anything, each as the lengths of its instances."""
    left = Counter(flow)
    for _ in range(sum(arcs for (start, _), arcs in flow.items() if start == 0)):
        start, lengths = 0, []
        while start < width:
            length = next(length for (first, length), arcs in left.items() if first == start and arcs)
            left[start, length] -= 1
            lengths += [length] * (length > 0)
            start += max(length, 1)
        if lengths:
            yield lengths
