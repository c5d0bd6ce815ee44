"""Builds each MoE architecture in transformers on the meta device, and prints its config and sizes as JSON lines.

It runs in an environment that has PyTorch and transformers, and imports nothing of moeplan.
"""

import json
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

Keys = dict[str, Any]
CLASSES = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
CLASSES |= auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
# Where the default config has no experts, or cannot be built.
COMPLETIONS: dict[str, Keys] = {
    "dbrx": {"attn_config": {"kv_n_heads": 8, "rope_theta": 5e5, "clip_qkv": 8.0}, "num_key_value_heads": 8},
    "deepseek_ocr2": {"num_experts_per_tok": 6, "mlp_layer_types": ["dense"] + ["sparse"] * 31},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "diffusion_gemma": {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "doge": {"is_moe": True},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "gemma4": {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe": {"head_dim": 128},
    "hunyuan_v1_moe": {"num_experts": 64, "moe_topk": 8, "head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "qwen3_omni_moe": {"head_dim": 128},
    "step3p7": {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"] * 15}
    | {"sliding_window": 512, "per_layer_config": {1: {"num_attention_heads": 96}}},
}
COMPLETIONS |= {"gemma4_text": COMPLETIONS["gemma4"], "qwen3_omni_moe_thinker": COMPLETIONS["qwen3_omni_moe"]}


def text_keys(keys: Keys) -> Keys:
    inner = keys.get("thinker_config") or keys.get("text_config")
    return text_keys(inner) if inner else keys


def defaults() -> Iterator[tuple[str, Keys]]:
    for name in sorted(CLASSES):
        try:
            keys = json.loads(transformers.CONFIG_MAPPING[name]().to_json_string())
        except Exception:  # wrappers around another model, which have no shape of their own
            continue
        if "enable_audio_output" in keys:
            keys["enable_audio_output"] = False
        if re.search(r'"\w*(expert|moe)\w*":', json.dumps(text_keys(keys))):
            text_keys(keys).update(COMPLETIONS.get(name, {}))
            yield name, keys


def changes(text: Keys) -> Iterator[Keys]:
    """Each flag flipped, and each whole number changed, one at a time."""
    for key, value in text.items():
        if type(value) in (bool, int) and not re.search("token_i|num_hidden_layers|use_cache|output_", key):
            yield {key: not value if isinstance(value, bool) else 2 * value or 2}


def with_floats(keys: Keys) -> Any:
    """transformers saves infinity as an object."""
    return float(keys["__float__"]) if "__float__" in keys else keys


def build(name: str, keys: Keys) -> tuple[Any, Any]:
    """The config, and the text model without its head."""
    config = transformers.CONFIG_MAPPING[name].from_dict(json.loads(json.dumps(keys), object_hook=with_floats))
    with torch.device("meta"):
        model = getattr(transformers, CLASSES[name])._from_config(config, dtype=torch.bfloat16)
    return config, getattr(model, "thinker", model)


def params(model: Any) -> int:
    """The number of parameters in the text model's matrices: no norms or biases."""
    head = next(module.weight for name, module in model.named_modules() if name.endswith("lm_head"))
    matrices = [p for name, p in decoder(model).named_parameters() if p.ndim > 1 and not name.endswith("bias")]
    return sum(p.numel() for p in {*matrices, head})


def decoder(model: Any) -> Any:
    module = model.get_decoder()
    return getattr(module, "language_model", module)


def cached(model: Any, tokens: int) -> int:
    """Elements in the cache after a prompt."""
    for module in decoder(model).modules():
        if hasattr(module, "experts"):
            module.experts.forward = lambda hidden, *_, **__: hidden  # routing needs values, which meta tensors lack
    with torch.device("meta"), torch.no_grad():
        cache = decoder(model)(torch.zeros(1, tokens, dtype=torch.long), use_cache=True).past_key_values
    return sum(map(elements, map(vars, cache.layers)))


def elements(held: Any) -> int:
    if isinstance(held, dict):
        return sum(map(elements, held.values()))
    return held.numel() if isinstance(held, torch.Tensor) and held.ndim > 1 else 0


def measure(name: str, keys: Keys, with_cache: bool) -> Keys:
    found: Keys = {"architecture": name, "config": keys}
    try:
        config, model = build(name, keys)
        found |= {"config": json.loads(config.to_json_string()), "params": params(model)}
        if with_cache:
            text = text_keys(found["config"])
            window = max(text.get(key) or 0 for key in ("sliding_window", "attention_chunk_size"))
            tokens = 128 * (window // 128 + 1)
            found["cached"] = {length: cached(model, length) for length in (tokens, 2 * tokens)}
    except Exception as error:
        found["fault"] = f"{type(error).__name__}: {error}"[:200]
    return found


def main(vary: bool, names: list[str]) -> None:
    for name, keys in defaults():
        if names and name not in names:
            continue
        print(json.dumps(measure(name, keys, with_cache=True)), flush=True)
        if not vary:
            continue
        for change in changes(text_keys(keys)):
            changed = json.loads(json.dumps(keys))
            text_keys(changed).update(change)
            print(json.dumps(measure(name, changed, with_cache=False) | {"change": change}), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    main("--vary" in sys.argv, [word for word in sys.argv[1:] if word != "--vary"])
