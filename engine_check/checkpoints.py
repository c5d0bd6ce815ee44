"""Checkpoints without weights: a folder with the config.json that a preset and checkpoints.toml describe."""

import hashlib
import json
import tomllib
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from costmodel.specs import Model
from costmodel.specs.attention import Compressed, Gqa, Linear, Mla

Keys = dict[str, Any]
FACTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
PUBLISHED_NVFP4 = {"deepseek-v3": "nvidia/DeepSeek-V3.1-NVFP4"}


class NoCheckpoint(Exception):
    """The check cannot describe this model to an engine."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    down_proj: str
    drafts: dict[str, Path]  # the folder that stands for a draft model, by its name


def checkpoint(model: Model, experts: str, root: Path, published: Path | None = None) -> Checkpoint:
    """A checkpoint of the model, with its experts in the format `experts`.

    `published` has a folder ORG--NAME for each real checkpoint.
    """
    if model.name not in FACTS:
        raise NoCheckpoint(f"engine_check/checkpoints.toml does not describe {model.name}")
    facts = _facts(model.name)
    files = _published(model, experts, published) if published else {}
    if not files:
        files = _written(model, experts, facts)
    folder = _folder(root, model.hf_ids[0].rpartition("/")[2], files)
    drafts = {model.draft_model: _folder(root, "eagle3", {"config.json": _eagle3(model)})} if model.draft_model else {}
    return Checkpoint(folder, facts["down_proj"], drafts)


def _folder(root: Path, name: str, files: dict[str, Keys]) -> Path:
    folder = root / hashlib.sha256(json.dumps(files).encode()).hexdigest()[:12] / name
    folder.mkdir(parents=True, exist_ok=True)
    for file, keys in files.items():
        if not (folder / file).exists():
            (folder / file).write_text(json.dumps(keys, indent=1))
    return folder


def _eagle3(model: Model) -> Keys:
    """One dense layer of a usual shape, as no preset describes a draft model."""
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
        "hidden_size": model.hidden,
        "intermediate_size": 2 * model.hidden,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": model.vocab,
        "draft_vocab_size": model.vocab,
        "max_position_embeddings": 2048,  # as they are often trained, far below the context
    }


def _facts(name: str) -> Keys:
    facts = FACTS[name]
    base = _facts(facts["like"]) if "like" in facts else {}
    return base | facts | {"config": base.get("config", {}) | facts.get("config", {})}


def _published(model: Model, experts: str, root: Path) -> dict[str, Keys]:
    """A real checkpoint's config files, without `auto_map`, which names code that is not there."""
    other = PUBLISHED_NVFP4.get(model.name) if experts == "nvfp4" else None
    name = model.hf_ids[0] if experts == model.precision.experts else other

    def without_code(keys: Keys) -> Keys:
        return {key: value for key, value in keys.items() if key != "auto_map"}

    paths = sorted((root / name.replace("/", "--")).glob("*config.json")) if name else []
    return {path.name: json.loads(path.read_text(), object_hook=without_code) for path in paths}


def _written(model: Model, experts: str, facts: Keys) -> dict[str, Keys]:
    text = (
        _shape(model.replace(mtp_layers=0, draft_model=None) if model.draft_model else model)
        | _attention(model)
        | facts["config"]
    )
    if quantization := _quantization(model, experts, facts):
        text["quantization_config"] = quantization
    if experts == "mxfp4" and model.precision.attention == "fp8":
        text["expert_dtype"] = "fp4"
    config = facts["outer"] | {"text_config": text, "dtype": "bfloat16"} if "outer" in facts else text
    return {"config.json": config} | ({"hf_quant_config.json": _nvfp4(model)} if experts == "nvfp4" else {})


def _shape(model: Model) -> Keys:
    keys = {
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "norm_topk_prob": True,
        "hidden_size": model.hidden,
        "vocab_size": model.vocab,
        "tie_word_embeddings": model.tied_embeddings,
        "max_position_embeddings": model.max_context,
        "num_hidden_layers": model.layers,
        "num_experts_per_tok": model.top_k,
    }
    if model.family.startswith(("deepseek", "glm4")):
        keys |= {"n_routed_experts": model.experts, "n_shared_experts": model.shared_width // model.expert_width}
        keys |= {"moe_intermediate_size": model.expert_width, "num_nextn_predict_layers": model.mtp_layers}
        if model.dense_layer_ids:
            keys |= {"first_k_dense_replace": len(model.dense_layer_ids), "intermediate_size": model.dense_width}
            keys |= {"n_group": model.groups, "topk_group": model.groups_per_token}
    elif model.family.startswith("qwen3"):
        keys |= {"num_experts": model.experts, "moe_intermediate_size": model.expert_width}
        if model.shared_width:
            keys |= {"shared_expert_intermediate_size": model.shared_width, "mtp_num_hidden_layers": model.mtp_layers}
    else:
        keys |= {"num_local_experts": model.experts, "intermediate_size": model.expert_width}
    return keys


def _attention(model: Model) -> Keys:
    keys: Keys = {}
    for a in model.attention:
        match a:
            case Gqa():
                keys |= {"num_attention_heads": a.heads, "num_key_value_heads": a.kv_heads, "head_dim": a.head_dim}
                if a.window:  # as in gpt-oss, every other layer has it
                    keys |= {
                        "sliding_window": a.window,
                        "layer_types": ["sliding_attention", "full_attention"] * a.layers,
                    }
                if a.gated:
                    keys["attn_output_gate"] = True
            case Mla():
                keys |= {"num_attention_heads": a.heads, "num_key_value_heads": a.heads, "v_head_dim": a.v_dim}
                keys |= {"q_lora_rank": a.q_rank, "kv_lora_rank": a.kv_rank}
                keys |= {"qk_nope_head_dim": a.nope_dim, "qk_rope_head_dim": a.rope_dim}
            case Compressed():
                keys |= {"num_attention_heads": a.heads, "num_key_value_heads": 1, "head_dim": a.head_dim}
                keys |= {"q_lora_rank": a.q_rank, "o_lora_rank": a.o_rank, "o_groups": a.o_groups}
                keys |= {"qk_rope_head_dim": a.rope_dim, "sliding_window": a.window, "hc_mult": a.streams}
                keys["compress_ratios"] = _compress_ratios(model)
            case Linear():
                keys |= {"linear_num_key_heads": a.key_heads, "linear_key_head_dim": a.key_dim}
                keys |= {"linear_num_value_heads": a.value_heads, "linear_value_head_dim": a.value_dim}
                keys |= {"linear_conv_kernel_dim": a.conv_width}
                keys |= {"full_attention_interval": model.layers // (model.layers - a.layers)}
        if isinstance(a, Mla | Compressed) and a.indexer:
            keys |= {"index_n_heads": a.indexer.heads, "index_head_dim": a.indexer.head_dim, "index_topk": a.top_k}
    return keys


def _compress_ratios(model: Model) -> list[int]:
    """Each layer's compression ratio. The kinds take turns, and a draft layer has only its window."""
    kinds = [[int(a.ratio)] * a.layers for a in model.attention if isinstance(a, Compressed)]
    return [ratio for turn in zip_longest(*kinds) for ratio in turn if ratio is not None] + [0] * model.mtp_layers


def _quantization(model: Model, experts: str, facts: Keys) -> Keys | None:
    if experts in ("bf16", "nvfp4"):
        return None
    if experts == "int4":
        weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"experts": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.[a-z_]+_proj.*"],
        }
    if experts == "mxfp4" and model.precision.attention == "bf16":
        return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return blocks | facts.get("fp8", {})


def _nvfp4(model: Model) -> Keys:
    """The quantization config of NVIDIA's DeepSeek-V3.1: attention's inputs, the head and the draft layer stay BF16."""
    inputs = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
    if not isinstance(model.attention[0], Mla):
        inputs = ("q_proj", "k_proj", "v_proj", "qkv_proj")
    kept = [f"model.layers.{layer}.self_attn.{name}" for layer in range(model.layers) for name in inputs]
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    return {
        "producer": {"name": "modelopt"},
        "quantization": settings | {"exclude_modules": ["lm_head", *kept, f"model.layers.{model.layers}*"]},
    }
