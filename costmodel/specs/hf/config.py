"""Turns a Hugging Face config.json into a Model. It is read by its shape; what cannot be modelled is refused."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from costmodel.limits import MAX_LAYERS
from costmodel.specs.attention import Attention, Compressed, Gqa, Linear, Mla
from costmodel.specs.hf import aliases, mistral
from costmodel.specs.hf.architectures import OTHER, Architecture, examined, refuse_other_designs, vet_unread_keys
from costmodel.specs.hf.attention import attention_by_layer
from costmodel.specs.hf.experts import dense_layer_ids, feed_forward
from costmodel.specs.hf.keys import ConfigKeys
from costmodel.specs.hf.nesting import language_model
from costmodel.specs.hf.quantization import read_quantization
from costmodel.specs.hf.vision import vision_params
from costmodel.specs.model import Model


def model_from_config(
    config: Mapping[str, Any], name: str, hf_quant_config: Mapping[str, Any] | None = None, where: str = "config.json"
) -> Model:
    """`hf_quant_config` is the file of that name beside the config, if there is one. `where` starts each error."""
    if mistral.is_params(config):
        config = mistral.as_config(ConfigKeys(config, where))
    given = language_model(ConfigKeys(config, where))
    architecture = examined(given) or Architecture(family=None)
    keys = ConfigKeys({**architecture.implied, **given.values}, where)
    refuse_other_designs(keys)
    layers = keys.count(*aliases.LAYERS, most=MAX_LAYERS)
    hidden = keys.count(*aliases.HIDDEN)
    attention = attention_by_layer(keys, layers)
    family = architecture.family or _family(keys, attention)
    dense_ids = dense_layer_ids(keys, layers)
    widths = feed_forward(keys, family, bool(dense_ids))
    precision, kv_dtype = read_quantization(keys, hf_quant_config, attention, dense_ids, widths["shared_width"] > 0)
    fields = {
        "name": name,
        "family": family,
        "multimodal": "vision_config" in keys,
        "vision_params": vision_params(keys.section("vision_config"), hidden),
        "hidden": hidden,
        "vocab": keys.count("vocab_size"),
        "tied_embeddings": keys.flag("tie_word_embeddings"),
        "max_context": keys.first_count(*aliases.CONTEXT),
        "attention": [spec.replace(layers=count) for spec, count in Counter(attention).items()],
        "dense_layer_ids": dense_ids,
        **widths,
        "mtp_layers": _mtp_layers(keys, family),
        "precision": precision,
        "kv_dtype": kv_dtype,
    }
    return Model.parse(fields | {"caveat": vet_unread_keys(keys, family)}, where)


def _family(keys: ConfigKeys, attention: Sequence[Attention]) -> str:
    if isinstance(attention[0], Compressed):
        return "deepseek-v4"
    if isinstance(attention[0], Mla):
        shares = any(isinstance(layer, Mla) and layer.top_k and not layer.indexer for layer in attention)
        return "deepseek-shared-index" if shares else "deepseek"
    if any(isinstance(layer, Linear) for layer in attention):
        return "qwen3-hybrid"
    if keys.has("n_routed_experts", "num_routed_experts"):
        return "glm4"
    if not keys.has("num_experts", "num_local_experts"):
        return OTHER
    if keys.has("moe_intermediate_size"):
        return "qwen3"
    if keys.has("intermediate_size_mlp", "interleave_moe_layer_step", "attention_chunk_size"):
        return "llama4"
    if keys.has("use_routing_bias", "num_mtp_modules"):
        return "minimax"
    if keys.has("layer_types") and any(isinstance(layer, Gqa) and layer.window for layer in attention):
        return "gpt-oss"
    return OTHER


def _mtp_layers(keys: ConfigKeys, family: str) -> int:
    """Qwen3-Next has one but no key. MiniMax's `num_mtp_modules` is not counted, as those weights may not ship."""
    return keys.count(*aliases.MTP_LAYERS, default=int(family == "qwen3-hybrid"), least=0, most=MAX_LAYERS)
