"""Loads marked experts through SGLang's weight loader, and asks its router where it sends each expert's tokens."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.eplb.expert_location_dispatch import ExpertLocationDispatchInfo, topk_ids_logical_to_physical

from engine_check.inside.stages import require

EMPTY, SIDE = -1, 8
TOKENS = 64  # for each expert; a router may choose among replicas by token


def load_marked(model: Any, layers: list[Any], name: str, experts: int) -> dict[int, list[int]]:
    """By layer, the expert that each of this GPU's slots receives. Every element of an expert is its number."""
    biases = name.endswith("bias")
    parameters = [_down_projection(layer, biases) for layer in layers]
    originals = [dict(layer._parameters) for layer in layers]
    for layer, key in zip(layers, parameters, strict=True):
        built = getattr(layer, key)
        shape = built.shape if biases else (len(built), SIDE, SIDE)
        small = torch.nn.Parameter(torch.full(shape, float(EMPTY), device="cpu"), requires_grad=False)
        vars(small).update(vars(built))
        setattr(layer, key, small)
    model.load_weights(_checkpoint(layers, name, experts, (SIDE,) if biases else (SIDE, SIDE * layers[0].moe_tp_size)))
    held = {}
    for layer, key, original in zip(layers, parameters, originals, strict=True):
        held[layer.layer_id] = getattr(layer, key).flatten(1)[: layer._num_local_routed, 0].int().tolist()
        layer._parameters.update(original)
    return held


def _down_projection(layer: Any, biases: bool) -> str:
    return "w2_weight_bias" if biases else next(key for key in ("w2_weight_packed", "w2_weight") if hasattr(layer, key))


def _checkpoint(layers: list[Any], name: str, experts: int, shape: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    marked = torch.stack([torch.full(shape, float(expert), device="cpu") for expert in range(experts)])
    for layer in layers:
        if "{expert}" in name:
            yield from ((name.format(layer=layer.layer_id, expert=e), marked[e]) for e in range(experts))
        else:
            yield name.format(layer=layer.layer_id), marked


def check_routing(layer: Any, held: list[int], placement: Any) -> None:
    """Each slot must hold the expert that this rank's router sends there, and that other ranks' routers may."""
    first, number = layer.moe_ep_rank * len(held), layer.layer_id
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
