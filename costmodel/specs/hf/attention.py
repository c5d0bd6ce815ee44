"""Reads each layer's attention from a Hugging Face config."""

from collections.abc import Sequence

from costmodel.specs.attention import Attention, Compressed, Gqa, Indexer, Linear, Mla
from costmodel.specs.hf.keys import ConfigKeys


def attention_by_layer(config: ConfigKeys, layers: int) -> Sequence[Attention]:
    """One spec for each layer, in order."""
    if "compress_ratios" in config:
        return _compressed(config, layers)
    if "kv_lora_rank" in config:
        return _latent(config, layers)
    return [_linear(config) if kind == "linear_attention" else _gqa(config, kind) for kind in _kinds(config, layers)]


def _indexer(config: ConfigKeys) -> Indexer:
    return Indexer(heads=config.count("index_n_heads"), head_dim=config.count("index_head_dim", default=128))


def _compressed(config: ConfigKeys, layers: int) -> list[Compressed]:
    ratios = config.per_layer("compress_ratios", layers, 0, 4, 128)
    if not ratios:
        raise config.error("compress_ratios is empty. Give one for each layer.")
    config.per_layer("layer_types", layers, "full_attention", "sliding_attention")
    return [
        Compressed(
            layers=1,
            heads=config.count("num_attention_heads"),
            head_dim=config.count("head_dim"),
            rope_dim=config.count("qk_rope_head_dim", default=64, least=0),
            q_rank=config.count("q_lora_rank"),
            o_rank=config.count("o_lora_rank"),
            o_groups=config.count("o_groups"),
            window=config.count("sliding_window"),
            ratio=ratio,
            top_k=config.count("index_topk") if ratio == 4 else None,
            indexer=_indexer(config) if ratio == 4 else None,
            streams=config.count("hc_mult"),
        )
        for ratio in map(int, ratios)
    ]


def _latent(config: ConfigKeys, layers: int) -> list[Mla]:
    config.per_layer("layer_types", layers, "full_attention")
    mla = Mla(
        layers=1,
        heads=config.count("num_attention_heads"),
        q_rank=config.optional_count("q_lora_rank"),
        kv_rank=config.count("kv_lora_rank"),
        nope_dim=config.count("qk_nope_head_dim"),
        rope_dim=config.count("qk_rope_head_dim"),
        v_dim=config.count("v_head_dim"),
        top_k=config.optional_count("index_topk"),
    )
    if not mla.top_k:
        return [mla] * layers
    indexed = mla.replace(indexer=_indexer(config))
    kinds = config.per_layer("indexer_types", layers, "full", "shared") or ["full"] * layers
    return [indexed if kind == "full" else mla for kind in kinds]


def _kinds(config: ConfigKeys, layers: int) -> list[str]:
    """Each layer's type, as `layer_types` would name it."""
    full, linear, sliding, chunked = "full_attention", "linear_attention", "sliding_attention", "chunked_attention"
    config.per_layer("attn_type_list", layers, 1)  # MiniMax's 0 is lightning attention
    interval = config.optional_count("full_attention_interval")
    has_rope = config.per_layer("no_rope_layers", layers, 0, 1)  # despite its name, 1 marks a layer with RoPE
    if listed := config.per_layer("layer_types", layers, full, linear, sliding, chunked):
        return listed
    if interval:
        return [linear if (i + 1) % interval else full for i in range(layers)]
    if "attention_chunk_size" in config:
        return [chunked if (has_rope[i] == "1" if has_rope else (i + 1) % 4) else full for i in range(layers)]
    if "linear_num_key_heads" in config or config.flag("use_sliding_window") or "swiglu_limit" in config:
        raise config.error("layer_types is missing, so the layers' kinds of attention are unknown. Add it.")
    slides = config.optional_count("sliding_window") and "use_sliding_window" not in config
    return [sliding if slides else full] * layers


def _gqa(config: ConfigKeys, kind: str) -> Gqa:
    heads = config.count("num_attention_heads")
    window_key = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}.get(kind)
    return Gqa(
        layers=1,
        heads=heads,
        kv_heads=config.count("num_key_value_heads", most=heads),
        head_dim=config.count("head_dim", default=config.count("hidden_size") // heads or None),
        window=config.count(window_key) if window_key else None,
        gated=config.flag("attn_output_gate") if "attn_output_gate" in config else "linear_num_key_heads" in config,
    )


def _linear(config: ConfigKeys) -> Linear:
    return Linear(
        layers=1,
        key_heads=config.count("linear_num_key_heads"),
        key_dim=config.count("linear_key_head_dim"),
        value_heads=config.count("linear_num_value_heads"),
        value_dim=config.count("linear_value_head_dim"),
        conv_width=config.count("linear_conv_kernel_dim"),
        state_element_bytes=2 if str(config.get("mamba_ssm_dtype")).endswith("16") else 4,
    )
