"""Finds the language model's keys in a config, whatever they are nested under."""

import re
from collections.abc import Mapping
from typing import Any

from costmodel.specs.hf import aliases
from costmodel.specs.hf.keys import ConfigKeys

_OTHER_MODELS = re.compile(r"vision|visual|audio|talker|mtp|draft|eagle|quant|per_layer")
_ALWAYS = ("text_config", "attn_config", "ffn_config")
_DEEPEST = 4


def language_model(config: ConfigKeys, depth: int = _DEEPEST) -> ConfigKeys:
    """Lays each section that describes it over the keys around that section."""
    names = [key for key, value in config.values.items() if key in _ALWAYS or _counts_experts(key, value, depth)]
    sections = {name: language_model(config.section(name), depth - 1).values for name in names if depth}
    models = [name for name, section in sections.items() if not section.keys().isdisjoint(aliases.LAYERS)]
    if len(models) > 1:
        raise config.error(f"{' and '.join(models)} each describe a model. Give the config of one.")
    values = {key: value for key, value in config.values.items() if key not in sections}
    for section in sections.values():
        values |= {key: value for key, value in section.items() if value != ""}
    if "tie_word_embeddings" in config:  # the head belongs to the outermost model
        values["tie_word_embeddings"] = config.values["tie_word_embeddings"]
    return ConfigKeys(values, config.where)


def _counts_experts(key: str, value: Any, depth: int) -> bool:
    if not depth or not isinstance(value, Mapping) or _OTHER_MODELS.search(key):
        return False
    return any(name in aliases.EXPERTS or _counts_experts(name, inner, depth - 1) for name, inner in value.items())
