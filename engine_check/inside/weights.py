"""The bytes of a built model on one GPU, by kind."""

import re
from collections import Counter
from collections.abc import Callable

import torch

from engine_check.inside.stages import require

# The first pattern that a parameter's name matches gives its kind.
KINDS = {
    "vision": r"visual|vision|mm_projector",
    "shared": r"shared_expert",
    "router": r"\.(gate|router)\.|e_score_correction_bias|tid2eid",
    "experts": r"\.experts\.",
    "attention": r"attn",
    "embedding": r"embed|lm_head|shared_head\.head",
    "dense": r"\.mlp\.",
    "rest": "",
}


def weights(model: torch.nn.Module) -> Counter[str]:
    sizes = Counter[str]()
    for name, parameter in model.named_parameters():
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))
        sizes[kind] += parameter.numel() * parameter.element_size()
    return sizes


def held_bytes(layer: torch.nn.Module) -> int:
    """The bytes of a layer's parameters and of other tensors that it or its method keeps. A storage counts once."""
    kept = [*layer.parameters(), *vars(layer).values(), *vars(layer.quant_method).values()]
    storages = (tensor.untyped_storage() for tensor in kept if isinstance(tensor, torch.Tensor))
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def check_fit(sizes: dict[str, int]) -> None:
    """Some formats take more room while they load than after they are repacked."""
    needed = sum(sizes.values()) / 2**30
    free = torch.cuda.mem_get_info()[0] / 2**30
    require(needed <= free, f"the weights take {needed:.1f} GiB as they are loaded, and {free:.1f} are free")


def draft_weights(model: torch.nn.Module) -> dict[str, int]:
    """Both engines drop a draft's embedding and head for those of the main model."""
    sizes = weights(model)
    return {"draft experts": sizes["experts"], "draft rest": sizes.total() - sizes["experts"] - sizes["embedding"]}


def draft_model_weights(model: torch.nn.Module) -> dict[str, int]:
    """An EAGLE-3 draft takes the main model's embedding, and keeps its own head."""
    return {"draft rest": weights(model).total() - input_embedding_bytes(model)}


def input_embedding_bytes(model: torch.nn.Module) -> int:
    return sum(parameter.nbytes for name, parameter in model.named_parameters() if "embed" in name)


def stage_layers(bounds: Callable[[int, int, int], tuple[int, int]], layers: int, stages: int) -> list[int]:
    """The layers of each pipeline stage, by the engine's own `get_pp_indices`."""
    return [len(range(*bounds(layers, stage, stages))) for stage in range(stages)]
