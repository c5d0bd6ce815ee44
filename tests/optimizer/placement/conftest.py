"""Oracles that share no code with the product: the dispatch rule sender by sender, and a search of every placement."""

from itertools import combinations, product
from types import SimpleNamespace

import numpy as np
import pytest


def gpu_loads(load, held, topology):
    """`held` lists each GPU's experts: [window, expert] -> [window, gpu]."""
    gpus = topology.gpus
    per_node = topology.gpus // topology.nodes
    share = np.zeros((load.shape[1], gpus))
    for expert in range(load.shape[1]):
        holders = [gpu for gpu in range(gpus) for other in held[gpu] if other == expert]
        for sender in range(gpus):
            near = [gpu for gpu in holders if gpu // per_node == sender // per_node]
            targets = holders
            if topology.dispatch == "nearest" and sender in holders:
                targets = [sender]
            elif topology.dispatch == "nearest" and 0 < len(near) < len(holders):
                targets = near[:1]
            for gpu in targets:
                share[expert, gpu] += 1 / len(targets) / gpus
    return load @ share


def imbalance(load, held, topology):
    loads = gpu_loads(load[load.any(axis=1)], held, topology)
    return (loads.max(axis=1) / loads.mean(axis=1)).mean()


def is_valid(held, experts, topology):
    if {e for gpu in held for e in gpu} != set(range(experts)) or any(len(set(gpu)) < len(gpu) for gpu in held):
        return False
    if topology.groups is None:
        return True
    nodes = np.reshape(held, (topology.nodes, -1)) // (experts // topology.groups)
    return all(len(set(node)) == topology.groups // topology.nodes for node in nodes)


def optimum(load, topology, running=None, max_moves=0):
    experts = load.shape[1]
    contents = combinations(range(experts), (experts + topology.redundant) // topology.gpus)
    return min(
        imbalance(load, held, topology)
        for held in product(contents, repeat=topology.gpus)
        if (running is None or sum(len(set(a) - set(b)) for a, b in zip(held, running, strict=True)) <= max_moves)
        and is_valid(held, experts, topology)
    )


def assert_valid(slots, experts, topology):
    assert slots.shape[1] == experts + topology.redundant
    for row in slots:
        assert is_valid(row.reshape(topology.gpus, -1).tolist(), experts, topology)


@pytest.fixture(scope="session")
def oracle():
    return SimpleNamespace(gpu_loads=gpu_loads, imbalance=imbalance, optimum=optimum, assert_valid=assert_valid)
