"""What a config's keys do not say: which designs moeplan cannot model, and what each model_type implies."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from costmodel.specs.hf import aliases
from costmodel.specs.hf.keys import ConfigKeys

OTHER = "other"  # the family of a model that no engine's table describes


class Architecture(NamedTuple):
    family: str | None = OTHER  # None if the config's keys decide the family
    implied: Mapping[str, Any] = {}  # keys that hold unless the config has them


_TIED = {"tie_word_embeddings": True}
_GATED = {"attn_output_gate": True}
# By model_type, less any `_text`. Under another type, every key that may change the shape must have been read.
_EXAMINED = {
    r"deepseek_(v2|v3|v32|v4|ref)|kimi_k25?|glm4_moe|glm_moe_dsa|qwen3_next|qwen3_5_moe": Architecture(None),
    r"qwen3(_vl|_omni)?_moe": Architecture("qwen3"),
    r"gpt_oss": Architecture("gpt-oss"),
    r"llama4": Architecture("llama4"),
    r"minimax_m2": Architecture("minimax"),
    r"mixtral": Architecture("mixtral"),
    r"aria|dbrx|exaone_moe|flex_olmo|flint|granitemoe(_swa|shared)?|hunyuan|hy_v3|kolibri1": Architecture(),
    r"laguna|mimo_v2_flash|olmoe|phimoe|qwen2_moe|step3p[57]": Architecture(),
    r"afmoe|beam": Architecture(implied=_GATED),
    r"cohere2_moe|ernie4_5_moe|gemma4": Architecture(implied=_TIED),
    r"hunyuan_v1_moe": Architecture(implied={"num_shared_expert": 1}),
}
# Designs that would parse, and give wrong answers: by model_type, and by a key that is set.
_FOREIGN_TYPES = {
    r"jetmoe": "has experts in its attention",
    r"doge": "has experts of a single neuron, found by product keys",
    r"ernie4_5_(vl_moe|moe_vl)": "has one set of experts for text and another for images",
    r"minimax(_m1|_text_01)?": "has lightning attention",
    r"longcat_flash": "has two attention blocks in each layer, with the experts beside them",
}
_FOREIGN_KEYS = {
    r"linear_attn_config|linear_num_heads": "describes Kimi's linear attention",
    r"routed_expert_hidden_size|moe_latent_size|moe_hidden_size": "gives the experts a hidden size of their own",
    r"sparse_attention_config|index_topk_blocks": "describes block-sparse attention",
    r"hybrid_override_pattern|layers_block_type|ssm_.*|mamba_(?!ssm_dtype).*": "describes a hybrid with Mamba layers",
    r"conv_l_cache|conv_kernel_size|cca_time0": "describes convolutions over the tokens",
    r"engram_.*|ngram_size|hidden_size_per_layer_input": "describes lookup tables",
    r"zero_expert_num": "adds experts that compute nothing",
    r"use_cla|num_kv_shared_layers": "makes layers share a cache",
    r"share_q_dim": "describes Step-3's factorized attention",
    r"gated_norm_rank": "describes gated norms",
    r"canvas_length": "describes a diffusion model",
    r"is_encoder_decoder": "describes an encoder and a decoder",
}
_SHAPING = re.compile(r"expert|moe|attn|attention|linear|sparse|index|lora|layer|window|conv|intermediate|kv_|hc_|swa")
_HARMLESS = re.compile(
    r".*(_eps|_epsilon|_bias|_dropout|_pdrop|_token_index|_scale|_iters|_interleave|_implementation|_tuning|_theta)"
    r"|.*(_scaling_factor|_multiplier|_softcapping|_loss_weight|_loss_coef|_scalar|_activation|_fn|_strategy|_combine)"
    r"|intermediate_size|ignore_index|max_window_layers|num_hash_layers|mtp_transformer_layers|mtp_\w*layer_types"
    r"|output_attentions|moe_norm_min|moe_renormalize|moe_normalize_expert_weights"
    r"|use_bidirectional_attention|vocab_size_per_layer_input|vision_feature_layer|prefix_dense_sliding_window_pattern"
)


def model_type(keys: ConfigKeys) -> str:
    return str(keys.get("model_type", "")).strip().lower()


def examined(keys: ConfigKeys) -> Architecture | None:
    name = model_type(keys).removesuffix("_text")
    return next((known for pattern, known in _EXAMINED.items() if re.fullmatch(pattern, name)), None)


def refuse_other_designs(keys: ConfigKeys) -> None:
    _refuse_dense(keys)
    for pattern, why in _FOREIGN_TYPES.items():
        if re.fullmatch(pattern, model_type(keys).removesuffix("_text")):
            raise keys.unsupported("model_type", f"{model_type(keys)!r} {why}")
    for pattern, why in _FOREIGN_KEYS.items():
        for key, value in keys.values.items():
            if value and re.fullmatch(pattern, key, re.IGNORECASE):
                raise keys.unsupported(key, why)
    if "relu" in str(keys.get("hidden_act")).lower():
        raise keys.unsupported("hidden_act", "is a ReLU, with which experts may have two matrices instead of three")


def _refuse_dense(keys: ConfigKeys) -> None:
    dense = "so this is a dense model. moeplan plans Mixture-of-Experts models only."
    for switch in ("enable_moe_block", "use_moe", "is_moe"):
        if not keys.flag(switch, default=True):
            raise keys.error(f"{switch} is false, {dense}")
    uncounted = f"none of {', '.join(aliases.EXPERTS)} counts"
    if not any(key in keys for key in aliases.EXPERTS):
        for key, value in keys.values.items():
            if value and re.search("expert|moe", key):
                raise keys.error(f"{key} describes experts, but {uncounted} them. Add their number as num_experts.")
    if all(str(keys.values.get(key, 0)).strip() in ("0", "1") for key in aliases.EXPERTS):
        raise keys.error(f"{uncounted} several experts, {dense}")


def vet_unread_keys(keys: ConfigKeys, family: str) -> str | None:
    """Refuses an architecture that only resembles a known one; returns a caveat if a doubt remains."""
    name = model_type(keys)
    unread = [
        key
        for key, value in keys.values.items()
        if value and key not in keys.asked and _SHAPING.search(key) and not _HARMLESS.fullmatch(key)
    ]
    if examined(keys):
        return f"These keys of its config are not modelled: {', '.join(unread)}." if unread else None
    if unread:
        raise keys.unsupported(unread[0], f"is a key of an unknown architecture (model_type {name!r})")
    if family == OTHER:
        return f"Its model_type {name!r} is not known; it is read by its keys, with three matrices to an expert."
    return f"Its model_type {name!r} is not known; its keys are those of the {family} family."
