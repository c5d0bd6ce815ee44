"""Reads the experts and the dense layers from a Hugging Face config."""

from costmodel.limits import MAX_EXPERTS
from costmodel.specs.hf import aliases
from costmodel.specs.hf.architectures import OTHER
from costmodel.specs.hf.keys import ConfigKeys

_ONE_WIDTH = ("gpt-oss", "mixtral", "llama4", "minimax", OTHER)  # families whose experts may have no key for theirs


def dense_layer_ids(keys: ConfigKeys, layers: int) -> list[int]:
    """A list of the layers overrides the rules that it was made from."""
    ids = range(layers)
    flagged = isinstance(keys.get("moe_layer_freq"), list)
    first = keys.count(*aliases.FIRST_MOE_LAYER, default=0, least=0)
    last = keys.limit("moe_layer_end_index", default=0) or layers
    from_first = 1 if flagged else keys.count("moe_layer_freq", default=1)
    to_last = keys.count(*aliases.MOE_INTERVAL, default=1)
    dense = keys.indices("mlp_only_layers", layers)
    sparse = keys.indices("moe_layers", layers) | keys.indices("moe_layers_enum", 2 * layers)  # then the MTP layers
    flags = keys.per_layer("moe_layer_freq", layers, 0, 1) if flagged else []
    kinds = keys.per_layer("mlp_layer_types", layers, "dense", "sparse", "moe", "hash_moe") or flags
    if kinds:
        return [i for i in ids if kinds[i] in ("dense", "0")]
    if sparse:
        return [i for i in ids if i not in sparse]
    return [i for i in ids if not first <= i <= last or i % from_first or (i + 1) % to_last or i in dense]


def feed_forward(keys: ConfigKeys, family: str, has_dense_layers: bool) -> dict[str, int]:
    """The fields of Model that size the experts and the dense layers."""
    has_dense_key = keys.has(*aliases.DENSE_WIDTH)
    uses_expert_key = keys.has(*aliases.EXPERT_WIDTH) or family not in _ONE_WIDTH
    width = keys.count(*aliases.EXPERT_WIDTH if uses_expert_key else aliases.WIDTH)
    dense_keys = aliases.DENSE_WIDTH if has_dense_key or family == "llama4" else aliases.WIDTH
    dense_width = keys.count(*dense_keys, default=None if has_dense_layers else 0, least=has_dense_layers)
    groups = keys.count(*aliases.GROUPS, default=1, least=0) or 1
    return {
        "dense_width": dense_width if has_dense_layers else 0,
        "experts": keys.count(*aliases.EXPERTS, most=MAX_EXPERTS),
        "top_k": keys.count(*aliases.TOP_K),
        "expert_width": width,
        "shared_width": width if family == "llama4" else _shared_width(keys, width),  # no key of Llama 4 says so
        "groups": groups,
        "groups_per_token": keys.count("topk_group", most=groups) if groups > 1 else 1,
    }


def _shared_width(keys: ConfigKeys, expert_width: int) -> int:
    """The width of all shared experts together."""
    if keys.flag("enable_moe_block"):  # Gemma 4 runs a dense layer beside the experts
        return keys.count(*aliases.WIDTH)
    has_width = keys.has(*aliases.SHARED_WIDTH)
    number = keys.count(*aliases.SHARED_EXPERTS, default=int(has_width), least=0)
    width = keys.count(*aliases.SHARED_WIDTH, default=0, least=0)
    if not width and keys.has(*aliases.SHARED_EXPERTS):
        width = expert_width
    if not keys.flag("use_mixed_mlp_moe", default=True):
        return 0
    if number > 1 and width not in (expert_width, number * expert_width):
        raise keys.error(f"{width} may be the width of each of {number} shared experts, or of all. Give them as one.")
    return number * expert_width if number > 1 else number * width
