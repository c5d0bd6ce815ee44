"""Turns a Hugging Face config.json into a Model. Its keys choose the family; what cannot be modelled is refused."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from costmodel.limits import MAX_EXPERTS, MAX_LAYERS
from costmodel.specs.attention import Attention, Gqa, Linear, Mla
from costmodel.specs.hf.attention import attention_by_layer
from costmodel.specs.hf.keys import ConfigKeys
from costmodel.specs.hf.quantization import read_quantization
from costmodel.specs.hf.vision import vision_params
from costmodel.specs.model import Model

_EXPERTS = ("n_routed_experts", "num_routed_experts", "num_experts", "num_local_experts")
_TOP_K = ("num_experts_per_tok", "experts_per_token", "num_experts_per_token")

# Keys of designs that would parse, and give wrong answers.
_FOREIGN = {
    r"linear_attn_config": "describes Kimi's linear attention",
    r"routed_expert_hidden_size|moe_latent_size": "makes the experts work at another width than the model's",
    r"sparse_attention_config": "describes block-sparse attention",
    r"dense_intermediate_size": "describes another layout of dense layers",
    r"hybrid_.*pattern|layers_block_type|ssm_.*|mamba_(?!ssm_dtype).*": "describes a hybrid of other kinds of layer",
    r"engram_.*": "describes lookup tables",
    r"zero_expert_num": "adds experts that compute nothing",
}
# Model types whose keys are all understood. Under another type, a key that may change the shape must have been read.
_EXAMINED = re.compile(
    r"deepseek_(v2|v3|v32|v4|ref)|kimi_k25?|glm4_moe|glm_moe_dsa|gpt_oss|mixtral|minimax_m2"
    r"|(qwen3_moe|qwen3_vl_moe|qwen3_next|qwen3_5_moe|llama4)(_text)?"
)
_SHAPING = re.compile(r"expert|moe|attn|attention|linear|sparse|index|lora|layer|window|conv|intermediate|kv_|hc_|swa")
_HARMLESS = re.compile(
    r".*(_eps|_epsilon|_bias|_dropout|_token_index|_scale|_iters|_interleave|_implementation|_tuning)"
    r"|intermediate_size|ignore_index|max_window_layers|num_hash_layers|mtp_transformer_layers|moe_layer_freq"
)


def model_from_config(
    config: Mapping[str, Any], name: str, hf_quant_config: Mapping[str, Any] | None = None, where: str = "config.json"
) -> Model:
    """`hf_quant_config` is the file of that name beside the config, if there is one. `where` starts each error."""
    top = ConfigKeys(config, where)
    keys = ConfigKeys(top.values | top.section("text_config").values, where)
    _refuse_other_designs(keys)
    layers = keys.count("num_hidden_layers", most=MAX_LAYERS)
    attention = attention_by_layer(keys, layers)
    family = _family(keys, attention)
    dense_ids = _dense_layer_ids(keys, family, layers)
    precision, kv_dtype = read_quantization(keys, hf_quant_config, attention, dense_ids)
    dense_key = "intermediate_size_mlp" if family == "llama4" else "intermediate_size"
    dense_width = keys.count(dense_key, default=None if dense_ids else 0, least=bool(dense_ids))
    fields = {
        "name": name,
        "family": family,
        "multimodal": "vision_config" in top.values,
        "vision_params": vision_params(top.section("vision_config"), keys.count("hidden_size")),
        "hidden": keys.count("hidden_size"),
        "vocab": keys.count("vocab_size"),
        "tied_embeddings": keys.flag("tie_word_embeddings"),
        "max_context": keys.optional_count("max_position_embeddings"),
        "attention": [spec.replace(layers=count) for spec, count in Counter(attention).items()],
        "dense_layer_ids": dense_ids,
        "dense_width": dense_width if dense_ids else 0,
        **_experts(keys, family),
        "mtp_layers": _mtp_layers(keys, family),
        "precision": precision,
        "kv_dtype": kv_dtype,
    }
    return Model.parse(fields | {"caveat": _vet_unread_keys(keys, family)}, where)


def _refuse_other_designs(keys: ConfigKeys) -> None:
    for pattern, why in _FOREIGN.items():
        for key, value in keys.values.items():
            if value and re.fullmatch(pattern, key):
                raise keys.unsupported(key, why)
    if isinstance(keys.values.get("moe_layer_freq"), list):
        raise keys.unsupported("moe_layer_freq", "is a list, which describes another layout of dense layers")
    if not any(key in keys for key in _EXPERTS):
        for key, value in keys.values.items():
            if value and re.search("expert|moe", key) and key not in _TOP_K:
                raise keys.unsupported(key, f"describes experts, but none of {', '.join(_EXPERTS)} counts them")
    if keys.count(*_EXPERTS, default=0, least=0, most=MAX_EXPERTS) < 2:
        raise keys.error(
            f"none of {', '.join(_EXPERTS)} counts several experts, so this is a dense model. "
            "moeplan plans Mixture-of-Experts models only."
        )


def _family(keys: ConfigKeys, attention: Sequence[Attention]) -> str:
    def has(*names: str) -> bool:
        return any(name in keys for name in names)

    if has("compress_ratios"):
        return "deepseek-v4"
    if has("kv_lora_rank"):
        shares = any(isinstance(layer, Mla) and layer.top_k and not layer.indexer for layer in attention)
        return "deepseek-shared-index" if shares else "deepseek"
    if any(isinstance(layer, Linear) for layer in attention):
        return "qwen3-hybrid"
    if has("n_routed_experts", "num_routed_experts"):
        return "glm4"
    if has("moe_intermediate_size"):
        return "qwen3"
    if has("intermediate_size_mlp", "interleave_moe_layer_step", "attention_chunk_size"):
        return "llama4"
    if has("use_routing_bias", "num_mtp_modules"):
        return "minimax"
    if has("layer_types") and any(isinstance(layer, Gqa) and layer.window for layer in attention):
        return "gpt-oss"
    return "mixtral"


def _dense_layer_ids(keys: ConfigKeys, family: str, layers: int) -> list[int]:
    ids = range(layers)
    if family in ("deepseek", "deepseek-shared-index", "glm4"):
        first, step = keys.count("first_k_dense_replace", default=0, least=0), keys.count("moe_layer_freq", default=1)
        kinds = keys.per_layer("mlp_layer_types", layers, "dense", "sparse")
        return [i for i in ids if (kinds[i] == "dense" if kinds else i < first or i % step)]
    if family in ("qwen3", "qwen3-hybrid"):
        step, dense = keys.count("decoder_sparse_step", default=1), keys.indices("mlp_only_layers", layers)
        return [i for i in ids if (i + 1) % step or i in dense]
    if family == "llama4":
        step, sparse = keys.count("interleave_moe_layer_step", default=1), keys.indices("moe_layers", layers)
        return [i for i in ids if (i not in sparse if sparse else (i + 1) % step)]
    return []


def _experts(keys: ConfigKeys, family: str) -> dict[str, int]:
    own_key = family not in ("gpt-oss", "mixtral", "llama4", "minimax")
    width = keys.count("moe_intermediate_size" if own_key else "intermediate_size")
    if family == "llama4":
        shared = width  # no key says so
    elif family in ("qwen3-hybrid", "minimax"):
        shared = keys.count("shared_expert_intermediate_size", "shared_intermediate_size", default=0, least=0)
    else:
        shared = width * keys.count("n_shared_experts", "num_shared_experts", default=0, least=0)
    groups = keys.count("n_group", default=1)
    return {
        "experts": keys.count(*_EXPERTS),
        "top_k": keys.count(*_TOP_K),
        "expert_width": width,
        "shared_width": shared,
        "groups": groups,
        "groups_per_token": keys.count("topk_group", most=groups) if groups > 1 else 1,
    }


def _mtp_layers(keys: ConfigKeys, family: str) -> int:
    """Qwen3-Next has one but no key. MiniMax's `num_mtp_modules` is not counted, as those weights may not ship."""
    default = int(family == "qwen3-hybrid")
    return keys.count("num_nextn_predict_layers", "mtp_num_hidden_layers", default=default, least=0, most=MAX_LAYERS)


def _vet_unread_keys(keys: ConfigKeys, family: str) -> str | None:
    """Refuse an architecture that only resembles `family`; return a caveat if a doubt remains."""
    model_type = str(keys.get("model_type", "")).strip().lower()
    unread = [
        key
        for key, value in keys.values.items()
        if value and key not in keys.asked and _SHAPING.search(key) and not _HARMLESS.fullmatch(key)
    ]
    if _EXAMINED.fullmatch(model_type):
        return f"These keys of its config are not modelled: {', '.join(unread)}." if unread else None
    if unread:
        raise keys.unsupported(unread[0], f"is a key of an unknown architecture (model_type {model_type!r})")
    if family == "mixtral":  # no key sets Mixtral apart, so only the name can
        raise keys.unsupported("model_type", f"is {model_type!r}, an unknown architecture")
    return f"Its model_type {model_type!r} is not known; its keys are those of the {family} family."
