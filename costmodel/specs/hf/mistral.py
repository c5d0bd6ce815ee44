"""Puts Mistral's params.json in the keys of a Hugging Face config, as vLLM does."""

from collections.abc import Mapping
from typing import Any

from costmodel.specs.hf.keys import ConfigKeys

_NAMES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_kv_heads": "num_key_value_heads",
    "tied_embeddings": "tie_word_embeddings",
    "vision_encoder": "vision_config",
}
_MOE_NAMES = {
    "num_experts": "n_routed_experts",
    "expert_hidden_dim": "moe_intermediate_size",
    "route_every_n": "moe_layer_freq",
    "num_expert_groups": "n_group",
    "num_expert_groups_per_tok": "topk_group",
}
_NOT_MODELLED = {"dsa": "describes Mistral's sparse attention", "kv_sharing": "makes layers share a cache"}


def is_params(config: Mapping[str, Any]) -> bool:
    return "dim" in config and "hidden_dim" in config and "hidden_size" not in config


def as_config(params: ConfigKeys) -> dict[str, Any]:
    """With a shared expert, its model has DeepSeek-V3's design; without one, Mixtral's."""
    for key, why in _NOT_MODELLED.items():
        if params.get(key):
            raise params.unsupported(key, why)
    moe = params.section("moe")
    config = {_NAMES.get(key, key): value for key, value in params.values.items() if key not in ("moe", "quantization")}
    config |= {_MOE_NAMES.get(key, key): value for key, value in moe.values.items()}
    config["model_type"] = "deepseek_v3" if moe.optional_count("num_shared_experts") else "mixtral"
    if "quantization" in params:
        config["quantization_config"] = _quantization(params.section("quantization"))
    return config


def _quantization(keys: ConfigKeys) -> Mapping[str, Any]:
    if "quant_method" in keys:
        return keys.values
    if keys.get("qformat_weight") != "fp8_e4m3":
        raise keys.unsupported("qformat_weight", f"is {keys.get('qformat_weight')!r:.40}")
    if keys.get("qscheme_weight") != "BLOCK":
        return {"quant_method": "fp8"}
    return {"quant_method": "fp8", "weight_block_size": [keys.count("block_size_out"), keys.count("block_size_in")]}
