"""The bytes of a built model on one GPU, by kind."""

import re
from collections import Counter

import torch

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


def draft_weights(model: torch.nn.Module) -> dict[str, int]:
    """Both engines drop a draft's embedding and head for those of the main model."""
    sizes = weights(model)
    return {"draft experts": sizes["experts"], "draft rest": sizes.total() - sizes["experts"] - sizes["embedding"]}
