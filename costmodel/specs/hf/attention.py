"""Reads each layer's attention from a Hugging Face config."""

from collections.abc import Sequence
from typing import Any

from costmodel.limits import MAX_LAYERS
from costmodel.specs.attention import Attention, Compressed, Gqa, Indexer, Linear, Mla
from costmodel.specs.hf import aliases
from costmodel.specs.hf.architectures import model_type
from costmodel.specs.hf.keys import ConfigKeys

FULL, LINEAR, SLIDING, CHUNKED = "full_attention", "linear_attention", "sliding_attention", "chunked_attention"
_INDEXED = ("deepseek_sparse_attention", "indexed_attention")
_COMPRESSED = ("compressed_sparse_attention", "heavily_compressed_attention")
# Keys that hold only in layers of one kind, and the sizes that they replace there.
_BY_KIND = {
    FULL: {"global_head_dim": "head_dim", "num_global_key_value_heads": "num_key_value_heads"},
    SLIDING: {
        "swa_num_attention_heads": "num_attention_heads",
        "num_sliding_attention_heads": "num_attention_heads",
        "swa_num_key_value_heads": "num_key_value_heads",
        "swa_head_dim": "head_dim",
        "swa_v_head_dim": "v_head_dim",
    },
}


def attention_by_layer(config: ConfigKeys, layers: int) -> Sequence[Attention]:
    """One spec for each layer, in order."""
    if config.has("compress_ratios", "compress_rates"):
        return _compressed(config, layers)
    if config.flag("use_mla", default="kv_lora_rank" in config):
        return _latent(config, layers)
    return [
        _linear(config) if kind == LINEAR else _gqa(config, kind, _layer_sizes(config, kind, layer, layers))
        for layer, kind in enumerate(_kinds(config, layers))
    ]


def _indexer(config: ConfigKeys) -> Indexer:
    return Indexer(heads=config.count("index_n_heads"), head_dim=config.count("index_head_dim", default=128))


def _ratios(config: ConfigKeys, layers: int) -> list[int]:
    """Each layer's compression ratio. DeepSeek lists them; transformers saves the layers' types, and their ratios."""
    kinds = config.per_layer("layer_types", layers, FULL, SLIDING, *_COMPRESSED)
    rates = config.section("compress_rates")
    if "compress_ratios" not in config:
        ratios = [rates.count(kind) if kind in _COMPRESSED else 0 for kind in kinds]
        config = ConfigKeys({"compress_ratios": ratios}, config.where)
    if listed := config.per_layer("compress_ratios", layers, 0, 4, 128):
        return list(map(int, listed))
    raise config.error("compress_ratios is empty. Give one for each layer.")


def _compressed(config: ConfigKeys, layers: int) -> list[Compressed]:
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
        for ratio in _ratios(config, layers)
    ]


def _latent(config: ConfigKeys, layers: int) -> list[Mla]:
    if SLIDING in config.items("layer_types"):
        raise config.unsupported("layer_types", "gives latent attention a sliding window")
    kinds = config.per_layer("layer_types", layers, FULL, *_INDEXED)
    if "hc_mult" in config:
        raise config.unsupported("hc_mult", "puts hyper-connections around latent attention")
    if config.indices("kv_source_layers", layers) not in (set(), set(range(layers))):
        raise config.unsupported("kv_source_layers", "makes layers share a cache")
    mla = Mla(
        layers=1,
        heads=config.count(*aliases.HEADS),
        q_rank=config.optional_count("q_lora_rank"),
        kv_rank=config.count("kv_lora_rank"),
        nope_dim=config.count("qk_nope_head_dim"),
        rope_dim=config.count("qk_rope_head_dim"),
        v_dim=config.count("v_head_dim"),
        top_k=config.count("index_topk") if set(kinds) & set(_INDEXED) else config.optional_count("index_topk"),
    )
    without_rope = mla.replace(nope_dim=mla.nope_dim + mla.rope_dim, rope_dim=0)
    has_rope = config.per_layer("no_rope_layers", layers, 0, 1) or ["1"] * layers
    specs = [mla if flag == "1" else without_rope for flag in has_rope]
    if not mla.top_k:
        return specs
    indexers = [_indexer(config) if indexed else None for indexed in _has_indexer(config, layers)]
    return [spec.replace(indexer=indexer) for spec, indexer in zip(specs, indexers, strict=True)]


def _has_indexer(config: ConfigKeys, layers: int) -> list[bool]:
    """Whether each layer has an indexer. The other layers reuse the last indexer's picks."""
    if listed := config.per_layer("indexer_types", layers, "full", "shared"):
        return [kind == "full" for kind in listed]
    if pattern := config.get("index_topk_pattern"):
        letters = ConfigKeys({"index_topk_pattern": list(pattern) if type(pattern) is str else pattern}, config.where)
        return [kind[0] == "f" for kind in letters.per_layer("index_topk_pattern", layers, "f", "s", "full", "shared")]
    every = config.count("index_topk_freq", default=1)
    offset = config.count("index_skip_topk_offset", default=2, least=0)
    return [max(i - offset + 1, 0) % every == 0 for i in range(layers)]


def _kinds(config: ConfigKeys, layers: int) -> list[str]:
    """Each layer's type, as `layer_types` would name it."""
    config.per_layer("attn_type_list", layers, 1)  # MiniMax's 0 is lightning attention
    interval = config.optional_count("full_attention_interval")
    pattern = _window_pattern(config)
    has_rope = config.per_layer("no_rope_layers", layers, 0, 1)  # despite its name, 1 marks a layer with RoPE
    nope_every = config.count("no_rope_layer_interval", default=4)
    slides = config.per_layer("hybrid_layer_pattern", layers, 0, 1)
    window = config.first_count(*aliases.WINDOW)
    chunk = config.optional_count("attention_chunk_size")
    if listed := config.per_layer("layer_types", layers, FULL, LINEAR, SLIDING, CHUNKED):
        return listed
    if slides:
        return [SLIDING if flag == "1" else FULL for flag in slides]
    if pattern:
        return [pattern[i % len(pattern)] for i in range(layers)]
    if interval:
        return [LINEAR if (i + 1) % interval else FULL for i in range(layers)]
    if chunk:
        if has_rope:
            return [CHUNKED if flag == "1" else FULL for flag in has_rope]
        return [CHUNKED if (i + 1) % nope_every else FULL for i in range(layers)]
    if config.has("linear_num_key_heads", "swiglu_limit", "global_head_dim") or config.flag("use_sliding_window"):
        raise config.error("layer_types is missing, so the layers' kinds of attention are unknown. Add it.")
    binds = window and window < (config.first_count(*aliases.CONTEXT) or 2 * window)
    return [SLIDING if binds and "use_sliding_window" not in config else FULL] * layers


def _window_pattern(config: ConfigKeys) -> list[str]:
    """The kinds that repeat: written as local and global layers, such as LLLG, or as their number."""
    letters = config.get("sliding_window_pattern")
    if isinstance(letters, str) and set(letters) <= set("LG"):
        return [SLIDING if letter == "L" else FULL for letter in letters]
    period = config.count("sliding_window_pattern", "global_attn_every_n_layers", default=0, least=0, most=MAX_LAYERS)
    return [SLIDING] * (period - 1) + [FULL] if period else []


def _layer_sizes(config: ConfigKeys, kind: str, layer: int, layers: int) -> ConfigKeys:
    """The sizes in which one layer differs from the others."""
    sizes: dict[str, Any] = {}
    other = config.section("attention_other_setting").values
    if kind == SLIDING:
        sizes |= {key: other[key] for key in (*aliases.HEADS, *aliases.KV_HEADS, "head_dim") if key in other}
        if model_type(config) == "mimo_v2_flash":  # transformers saves no key for it
            sizes["num_key_value_heads"] = 2 * config.count(*aliases.KV_HEADS)
    config.asked.update(key for keys in _BY_KIND.values() for key in keys)
    table = config.section("per_layer_config")
    if not table.values:  # which transformers makes of these keys
        sizes |= {size: config.count(key) for key, size in _BY_KIND.get(kind, {}).items() if key in config}
    if heads := config.items("num_attention_heads_per_layer"):
        if len(heads) < layers:
            raise config.error(f"num_attention_heads_per_layer has {len(heads)} items for {layers} layers. Give all.")
        sizes["num_attention_heads"] = heads[layer]
    for name in table.values:
        if table.whole("a layer", name, least=0) == layer:
            sizes |= table.section(name).values
    return ConfigKeys(sizes, f"{config.where}, layer {layer}")


def _gqa(config: ConfigKeys, kind: str, overrides: ConfigKeys) -> Gqa:
    def size(*names: str, default: int | None = None) -> int:
        return overrides.count(*names, default=config.count(*names, default=default))

    heads = size(*aliases.HEADS)
    head_dim = size(*aliases.HEAD_DIM, default=config.count(*aliases.HIDDEN) // config.count(*aliases.HEADS) or None)
    v_dim = size("v_head_dim", default=head_dim)
    kv_heads = size(*aliases.KV_HEADS)
    window_keys = {SLIDING: aliases.WINDOW, CHUNKED: ("attention_chunk_size",)}.get(kind)
    window = size(*window_keys) if window_keys else None
    if kv_heads > heads:
        raise config.error(f"num_key_value_heads is {kv_heads}, more than the {heads} heads. Write at most that.")
    unread = sorted(overrides.values.keys() - overrides.asked)
    if unread:
        raise overrides.unsupported(unread[0], "differs between layers")
    gated = "linear_num_key_heads" in config or config.get("gating") == "per-element"
    return Gqa(
        layers=1,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        window=window,
        gated=config.flag("attn_output_gate", default=gated),
        v_dim=v_dim if v_dim != head_dim else None,
        keys_are_values=config.flag("attention_k_eq_v") and kind == FULL,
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
