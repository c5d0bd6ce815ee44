"""Loads marked experts through SGLang's weight loader, and asks its router where it sends each expert's tokens."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.eplb.expert_location_dispatch import ExpertLocationDispatchInfo, topk_ids_logical_to_physical

from engine_check.inside import machine
from engine_check.inside.stages import require

EMPTY = -1
SIDE = 8
TOKENS = 64  # for each expert; a router may choose among replicas by token


def load_marked(model: Any, layers: list[Any], name: str, experts: int) -> dict[int, list[int]]:
    """By layer, the expert that each of this GPU's slots receives. Every element of an expert is its number."""
    biases = name.endswith("bias")
    with ExitStack() as changes, machine.CudaAs("cpu"):
        weights = {layer.layer_id: _make_real(layer, biases, changes) for layer in layers}
        shape = (SIDE,) if biases else (SIDE, SIDE * layers[0].moe_tp_size)
        model.load_weights(_checkpoint(layers, name, experts, shape))
    routed = layers[0]._num_local_routed  # a shared expert may follow
    return {number: weight.flatten(1)[:routed, 0].int().tolist() for number, weight in weights.items()}


def _make_real(layer: Any, biases: bool, changes: ExitStack) -> torch.Tensor:
    """For a while, the layer's down projection is a small matrix on the CPU."""
    if biases:
        key = "w2_weight_bias"
    elif hasattr(layer, "w2_weight_packed"):
        key = "w2_weight_packed"
    else:
        key = "w2_weight"
    built = getattr(layer, key)
    shape = built.shape if biases else (len(built), SIDE, SIDE)
    real = torch.nn.Parameter(torch.full(shape, float(EMPTY), device="cpu"), requires_grad=False)
    vars(real).update(vars(built), weight_loader=built.weight_loader)
    changes.enter_context(patch.dict(layer._parameters, {key: real}))
    changes.enter_context(patch.multiple(layer, hidden_size=SIDE, intermediate_size_per_partition=SIDE))
    return real


def _checkpoint(layers: list[Any], name: str, experts: int, shape: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    marked = torch.stack([torch.full(shape, float(expert), device="cpu") for expert in range(experts)])
    for layer in layers:
        if "{expert}" in name:
            yield from ((name.format(layer=layer.layer_id, expert=e), marked[e]) for e in range(experts))
        else:
            yield name.format(layer=layer.layer_id), marked


def check_routing(layer: Any, held: list[int], placement: Any) -> None:
    """Each slot must hold the expert that this rank's router sends there, and that other ranks' routers may."""
    first = layer.moe_ep_rank * len(held)
    number = layer.layer_id
    chosen = torch.arange(placement.num_logical_experts, device="cpu").repeat(TOKENS, 1)
    sent = topk_ids_logical_to_physical(chosen, ExpertLocationDispatchInfo.init_new(number))
    routes = set(zip(sent.flatten().tolist(), chosen.flatten().tolist(), strict=True))
    routes |= set(enumerate(placement.physical_to_logical_map[number].tolist()))
    for slot, expert in sorted(routes):
        if first <= slot < first + len(held):
            has = held[slot - first]
            require(
                has == expert,
                f"in layer {number} the router sends expert {expert}'s tokens to slot {slot}, "
                f"which holds {'nothing' if has == EMPTY else f'expert {has}'}",
            )
