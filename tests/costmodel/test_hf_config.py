"""Configs written from published shapes give the known parameter counts and cache sizes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from costmodel import catalog
from costmodel.errors import InputError
from costmodel.specs.hf import aliases
from costmodel.specs.hf.config import model_from_config


def shape(model_type, layers, hidden, heads, vocab, top_k, **rest):
    common = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads, "vocab_size": vocab}
    return {"model_type": model_type, "num_experts_per_tok": top_k, **common, **rest}


def gqa(kv_heads, head_dim):
    return {"num_key_value_heads": kv_heads, "head_dim": head_dim}


def mla(q_rank=1536, nope=128, v=128):
    ranks = {"q_lora_rank": q_rank, "kv_lora_rank": 512}
    return ranks | {"qk_nope_head_dim": nope, "qk_rope_head_dim": 64, "v_head_dim": v}


def routed(experts, width, dense_layers=0, dense_width=None, shared=1):
    dense = {"first_k_dense_replace": dense_layers, "intermediate_size": dense_width}
    return dense | {"n_routed_experts": experts, "moe_intermediate_size": width, "n_shared_experts": shared}


def indexer(heads, top_k=2048):
    return {"index_n_heads": heads, "index_head_dim": 128, "index_topk": top_k}


def local(experts, width):
    return {"num_local_experts": experts, "intermediate_size": width}


def compressed(q_rank, groups, ratios):
    ranks = {"q_lora_rank": q_rank, "o_lora_rank": 1024, "o_groups": groups}
    return ranks | {"head_dim": 512, "sliding_window": 128, "hc_mult": 4, "compress_ratios": [*ratios, 0]}


def linear(value_heads):
    dims = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
    return dims | {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads, "full_attention_interval": 4}


def qwen(experts, width, shared=None):
    return {"num_experts": experts, "moe_intermediate_size": width, "shared_expert_intermediate_size": shared}


V2 = shape("deepseek_v2", 60, 5120, 128, 102400, 6, **mla(), **routed(160, 1536, 1, 12288, shared=2))
V3 = shape("deepseek_v3", 61, 7168, 128, 129280, 8, **mla(), **routed(256, 2048, 3, 18432), n_group=8, topk_group=4)
V4_FLASH = shape("deepseek_v4", 43, 4096, 64, 129280, 6, **routed(256, 2048), **indexer(64, 512))
V4_FLASH |= compressed(1024, 8, [0, 0] + [4, 128] * 20 + [4])
V4_PRO = shape("deepseek_v4", 61, 7168, 128, 129280, 6, **routed(384, 3072), **indexer(64, 1024))
V4_PRO |= compressed(1536, 16, [128] + [128, 4] * 30)
KIMI = shape("kimi_k2", 61, 7168, 64, 163840, 8, **mla(), **routed(384, 2048, 1, 18432))
GLM4 = shape("glm4_moe", 92, 5120, 96, 151552, 8, **gqa(8, 128), **routed(160, 1536, 3, 12288))
GLM5 = shape("glm_moe_dsa", 78, 6144, 64, 154880, 8, **mla(2048, 192, 256), **routed(256, 2048, 3, 12288))
GLM5 |= indexer(32)
GLM52 = GLM5 | {"indexer_types": ["full"] * 21 + ["shared"] * 57}
QWEN_30B = shape("qwen3_moe", 48, 2048, 32, 151936, 8, **gqa(4, 128), **qwen(128, 768))
QWEN_235B = shape("qwen3_moe", 94, 4096, 64, 151936, 8, **gqa(4, 128), **qwen(128, 1536))
QWEN_NEXT = shape("qwen3_next", 48, 2048, 16, 151936, 10, **gqa(2, 256), **qwen(512, 512, 512), **linear(32))
QWEN_397B = shape("qwen3_5_moe_text", 60, 4096, 32, 248320, 10, **gqa(2, 256), **qwen(512, 1024, 1024), **linear(64))
GPT_OSS = shape("gpt_oss", 36, 2880, 64, 201088, 4, **gqa(8, 64), **local(128, 2880), sliding_window=128)
GPT_OSS |= {"layer_types": ["sliding_attention", "full_attention"] * 18}
MIXTRAL = shape("mixtral", 32, 4096, 32, 32000, 2, **gqa(8, None), **local(8, 14336))
SCOUT = shape("llama4_text", 48, 5120, 40, 202048, 1, **gqa(8, 128), **local(16, 8192), attention_chunk_size=8192)
MAVERICK = SCOUT | {"num_local_experts": 128, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 16384}
MINIMAX = shape("minimax_m2", 62, 3072, 48, 200064, 8, **gqa(8, 128), **local(256, 1536), num_mtp_modules=3)
QWEN_CODER = shape("qwen3_moe", 62, 6144, 96, 151936, 8, **gqa(8, 128), **qwen(160, 2560, 0))
QWEN_35B = shape("qwen3_5_moe_text", 40, 2048, 16, 248320, 8, **gqa(2, 256), **qwen(256, 512, 512), **linear(32))
QWEN_122B = shape("qwen3_5_moe_text", 48, 3072, 32, 248320, 8, **gqa(2, 256), **qwen(256, 1024, 1024), **linear(64))
GPT_OSS_20B = GPT_OSS | {"num_hidden_layers": 24, "num_local_experts": 32}
QWEN_15 = shape("qwen2_moe", 24, 2048, 16, 151936, 4, **gqa(16, None), **qwen(60, 1408, 5632))
QWEN_15 |= {"sliding_window": 32768, "use_sliding_window": False}
HUNYUAN = shape("hunyuan", 32, 4096, 32, 128167, None, **gqa(8, None), **qwen(64, [3072] * 32), moe_topk=[8] * 32)
HUNYUAN |= {"num_shared_expert": [1] * 32, "use_mixed_mlp_moe": True, "tie_word_embeddings": True}
ERNIE = shape("ernie4_5_moe", 54, 8192, 64, 103424, None, **gqa(8, None), moe_num_experts=64, moe_k=8)
ERNIE |= {"moe_intermediate_size": 3584, "intermediate_size": 28672, "tie_word_embeddings": False}
ERNIE |= {"moe_layer_start_index": 3, "moe_layer_end_index": 53, "moe_layer_interval": 1}
DBRX = {"model_type": "dbrx", "d_model": 6144, "n_heads": 48, "n_layers": 40, "vocab_size": 100352}
DBRX["attn_config"] = {"kv_n_heads": 8, "model_type": ""}
DBRX["ffn_config"] = {"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4}
GEMMA = shape("gemma4_text", 30, 2816, 16, 262144, None, **gqa(8, 256), **qwen(128, 704), top_k_experts=8)
GEMMA |= {"enable_moe_block": True, "intermediate_size": 2112, "attention_k_eq_v": True, "sliding_window": 1024}
GEMMA |= {"global_head_dim": 512, "num_global_key_value_heads": 2}
GEMMA["layer_types"] = (["sliding_attention"] * 5 + ["full_attention"]) * 5
MIMO = shape("mimo_v2_flash", 48, 4096, 64, 152576, 8, **gqa(4, 192), **routed(256, 2048, None, 16384, None))
MIMO |= {"v_head_dim": 128, "swa_num_key_value_heads": 8, "sliding_window": 128, "attention_chunk_size": 128}
MIMO |= {"hybrid_layer_pattern": [0] * 9 + [1] * 39, "moe_layer_freq": [0] + [1] * 47}

# Config and family; billions of parameters, total and active; KV bytes per token in BF16 and FP8; fixed bytes.
KNOWN = {
    "deepseek-v2": (V2, "deepseek", 235.74, 21.38, 69120, 34560, 0),
    "deepseek-v3": (V3, "deepseek", 671.03, 37.55, 70272, 35136, 0),
    "deepseek-v3.2": (V3 | indexer(64), "deepseek", 671.88, 38.40, 78324, 48068, 0),
    "deepseek-v4-flash": (V4_FLASH, "deepseek-v4", 284.33, 13.80, 6880, 3850.25, 5636096),
    "deepseek-v4-pro": (V4_PRO, "deepseek-v4", 1572.99, 49.78, 9848, 5511.44, 7995392),
    "kimi-k2": (KIMI, "deepseek", 1026.41, 32.86, 70272, 35136, 0),
    "kimi-k2.5": ({"text_config": KIMI, "top_k": 50}, "deepseek", 1026.41, 32.86, 70272, 35136, 0),
    "glm-4.6": (GLM4, "glm4", 352.80, 33.63, 376832, 188416, 0),
    "glm-5": (GLM5, "deepseek", 743.91, 41.78, 100152, 61464, 0),
    "glm-5.2": (GLM52, "deepseek-shared-index", 743.38, 41.25, 92628, 53940, 0),
    "qwen3-30b-a3b": (QWEN_30B, "qwen3", 30.53, 3.35, 98304, 49152, 0),
    "qwen3-235b-a22b": (QWEN_235B, "qwen3", 235.09, 22.19, 192512, 96256, 0),
    "qwen3-next-80b-a3b": (QWEN_NEXT, "qwen3-hybrid", 79.67, 3.87, 24576, 12288, 77266944),
    "qwen3.5-397b-a17b": (QWEN_397B, "qwen3-hybrid", 396.35, 17.35, 30720, 15360, 192061440),
    "qwen3-coder-480b-a35b": (QWEN_CODER, "qwen3", 480.15, 35.47, 253952, 126976, 0),
    "qwen3.5-35b-a3b": (QWEN_35B, "qwen3-hybrid", 34.66, 3.45, 20480, 10240, 64389120),
    "qwen3.5-122b-a10b": (QWEN_122B, "qwen3-hybrid", 122.11, 9.77, 24576, 12288, 153649152),
    "gpt-oss-20b": (GPT_OSS_20B, "gpt-oss", 20.91, 4.19, 24576, 12288, 3145728),
    "gpt-oss-120b": (GPT_OSS, "gpt-oss", 116.79, 5.71, 36864, 18432, 4718592),
    "mixtral-8x7b": (MIXTRAL, "mixtral", 46.70, 12.88, 131072, 65536, 0),
    "llama-4-scout": (SCOUT, "llama4", 107.77, 17.17, 49152, 24576, 1207959552),
    "llama-4-maverick": (MAVERICK, "llama4", 400.71, 17.18, 49152, 24576, 1207959552),
    "minimax-m2.5": (MINIMAX, "minimax", 228.69, 11.03, 253952, 126976, 0),
    "hunyuan-a13b": (HUNYUAN, "other", 80.39, 12.75, 131072, 65536, 0),
    "ernie-4.5-300b": (ERNIE, "other", 299.48, 47.93, 221184, 110592, 0),
    "qwen1.5-moe": (QWEN_15, "other", 14.32, 2.69, 196608, 98304, 0),
    "dbrx": (DBRX, "other", 131.60, 36.47, 163840, 81920, 0),
    "gemma-4-26b-a4b": (GEMMA, "other", 25.23, 3.82, 20480, 10240, 209715200),
    "mimo-v2-flash": (MIMO, "other", 308.78, 15.45, 23040, 11520, 25559040),
}


def figures(model):
    per_token = model.kv_bytes_per_token("bf16")
    context = 2**20
    fixed = model.kv_bytes(context, "bf16") - per_token * context
    values = model.total_params / 1e9, model.active_params / 1e9, per_token, model.kv_bytes_per_token("fp8"), fixed
    return [model.family, *(round(value, 2) for value in values)]


@pytest.mark.parametrize("name", KNOWN)
def test_configs_give_the_known_figures(name):
    config, *expected = KNOWN[name]
    model = model_from_config(config, name)
    assert figures(model) == expected
    assert model.caveat is None


@pytest.mark.parametrize("name", sorted(KNOWN.keys() & catalog.names("models")))
def test_presets_give_the_known_figures(name):
    assert figures(catalog.model(name)) == list(KNOWN[name][1:])


def test_the_second_hand_preset_says_so_and_matches_what_is_reported():
    model = catalog.model("deepseek-v4.1-flash")
    assert "second-hand" in model.caveat
    assert (round(model.total_params / 1e9), model.kv_bytes_per_token("bf16")) == (552, pytest.approx(890))


@pytest.mark.parametrize(
    ("config", "dense"),
    [
        (V3 | {"num_hidden_layers": 7, "moe_layer_freq": 2}, (0, 1, 2, 3, 5)),
        (V3 | {"num_hidden_layers": 3, "mlp_layer_types": ["sparse", "dense", "sparse"]}, (1,)),
        (QWEN_30B | {"intermediate_size": 64, "mlp_only_layers": [0, 47]}, (0, 47)),
        (QWEN_30B | {"intermediate_size": 64, "num_hidden_layers": 4, "decoder_sparse_step": 2}, (0, 2)),
        (MAVERICK | {"num_hidden_layers": 4, "moe_layers": [0, 3]}, (1, 2)),
        (ERNIE | {"num_hidden_layers": 7, "moe_layer_interval": 2, "moe_layer_end_index": 4}, (0, 1, 2, 4, 5, 6)),
        (ERNIE | {"moe_layer_end_index": -1}, (0, 1, 2)),
        (GLM4 | {"num_hidden_layers": 4, "moe_layers_enum": "1,2"}, (0, 3)),
    ],
)
def test_dense_layers(config, dense):
    assert model_from_config(config, "m").dense_layer_ids == dense


@pytest.mark.parametrize("config", [V3, QWEN_NEXT, GEMMA, DBRX])
@pytest.mark.parametrize("path", [["llm_config"], ["thinker_config", "text_config"], ["anything"]])
def test_nesting_changes_nothing(config, path):
    nested = config
    for key in reversed(path):
        nested = {"model_type": "wrapper", key: nested, "talker_config": MIXTRAL}
    assert model_from_config(nested, "m") == model_from_config(config, "m")


@pytest.mark.parametrize("sizes", [aliases.EXPERTS, aliases.TOP_K, aliases.LAYERS, aliases.HEADS, aliases.KV_HEADS])
def test_every_name_of_a_size_gives_the_same_model(sizes):
    for name in sizes:
        renamed = {name if key in sizes else key: value for key, value in GLM4.items()}
        assert figures(model_from_config(renamed, "m"))[1:] == figures(model_from_config(GLM4, "m"))[1:]


V4_TYPES = {0: "sliding_attention", 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}
V4_SAVED = {"compress_ratios": None, "compress_rates": {V4_TYPES[4]: 4, V4_TYPES[128]: 128}}
V4_SAVED |= {"layer_types": [V4_TYPES[ratio] for ratio in V4_FLASH["compress_ratios"]], "mlp_layer_types": ["moe"] * 43}
GEMMA_SAVED = {"global_head_dim": None, "num_global_key_value_heads": None}
GEMMA_SAVED["per_layer_config"] = {f"{i:02}": gqa(2, 512) for i in range(5, 30, 6)}


@pytest.mark.parametrize(
    ("config", "saved"),
    [
        (GLM52, {"layer_types": ["deepseek_sparse_attention"] * 78, "num_experts": 256}),
        (GLM52, {"layer_types": ["indexed_attention"] * 78}),
        (GLM52, {"indexer_types": None, "index_topk_freq": 4, "index_skip_topk_offset": 3}),
        (GLM52, {"indexer_types": None, "index_topk_pattern": "F" * 21 + "S" * 57}),
        (V4_FLASH, V4_SAVED),
        (GEMMA, GEMMA_SAVED),
        (MINIMAX, {"num_mtp_modules": None}),
        (MIMO, {"swa_num_key_value_heads": None}),
        (HUNYUAN, {"model_type": "hunyuan_v1_moe", "num_shared_expert": None}),
        (MIXTRAL | {"max_position_embeddings": 4096}, {"sliding_window": 4096}),
    ],
)
def test_another_way_to_save_a_config_gives_the_same_model(config, saved):
    assert model_from_config(config | saved, "m") == model_from_config(config, "m")


def test_latent_layers_without_rope_cache_no_rope():
    model = model_from_config(V3 | {"no_rope_layers": [1] * 60 + [0]}, "m")
    assert model.kv_bytes_per_token("bf16") == 2 * (60 * 576 + 512)


def test_an_unknown_architecture_is_read_by_its_shape():
    model = model_from_config(MIXTRAL | {"model_type": "ours"}, "m")
    assert figures(model) == ["other", *KNOWN["mixtral-8x7b"][2:]]
    assert "'ours' is not known" in model.caveat


def test_mtp_layers():
    configs = V3 | {"num_nextn_predict_layers": 1}, QWEN_NEXT, MINIMAX, KIMI
    assert [model_from_config(config, "m").mtp_layers for config in configs] == [1, 1, 0, 0]


def test_keys_choose_the_family_and_an_unknown_name_earns_a_caveat():
    model = model_from_config(V3 | {"model_type": "our_finetune"}, "m")
    assert model.replace(caveat=None) == model_from_config(V3, "m")
    assert "our_finetune" in model.caveat


def test_a_known_architecture_names_the_keys_that_were_not_modelled():
    assert "index_topk_freq" in model_from_config(GLM52 | {"index_topk_freq": 4}, "m").caveat


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (shape("qwen3", 64, 5120, 64, 151936, None, **gqa(8, 128)), "num_experts.*dense model"),
        (KIMI | {"linear_attn_config": {"head_dim": 128}}, "linear_attn_config"),
        (KIMI | {"routed_expert_hidden_size": 3584}, "routed_expert_hidden_size"),
        (MINIMAX | {"sparse_attention_config": {"sparse_block_size": 128}}, "sparse_attention_config"),
        (MINIMAX | {"moe_layer_freq": [0, 1]}, "moe_layer_freq"),
        (GLM4 | {"hybrid_override_pattern": "MEM*"}, "hybrid_override_pattern"),
        (GPT_OSS | {"layer_types": ["mamba"] * 36}, "layer_types.*mamba"),
        (GLM5 | {"layer_types": ["linear_attention"] * 78}, "layer_types"),
        (GPT_OSS | {"layer_types": ["full_attention"]}, "layer_types has 1 items for 36"),
        (V4_FLASH | {"compress_ratios": [2] * 44}, "compress_ratios"),
        (MIXTRAL | {"model_type": "arctic", "parallel_attn_mlp_res": True}, "parallel_attn_mlp_res"),
        (MIXTRAL | {"model_type": "jetmoe"}, "experts in its attention"),
        (V3 | {"n_routed_experts": None, "how_many_experts": 64}, "describes experts"),
        (HUNYUAN | {"moe_topk": [8] * 31 + [4]}, "moe_topk differs between layers"),
        (HUNYUAN | {"use_cla": True}, "use_cla makes layers share a cache"),
        (GEMMA | {"enable_moe_block": False}, "dense model"),
        (GEMMA | {"per_layer_config": {"05": {"moe_intermediate_size": 64}}}, "layer 5: moe_intermediate_size differs"),
        (QWEN_15 | {"num_shared_experts": 2}, "each of 2 shared experts, or of all"),
        ({"first": V3, "second": KIMI}, "first and second each describe a model"),
        (V3 | {"num_experts": 128}, "n_routed_experts is 256 but num_experts is 128"),
        (V3 | {"num_hidden_layers": 10**9}, "num_hidden_layers.*2,048"),
        (V3 | {"hidden_size": None}, "hidden_size is missing"),
        (V3 | {"quantization_config": {"quant_method": "gguf"}}, "quant_method is 'gguf'"),
    ],
)
def test_a_refusal_names_the_key(config, key):
    with pytest.raises(InputError, match=key):
        model_from_config(config, "m")


@given(st.data(), st.sampled_from([V3, V4_FLASH, GLM52, QWEN_NEXT, GPT_OSS, MAVERICK]))
def test_a_malformed_value_is_refused_by_its_key(data, config):
    key = data.draw(st.sampled_from([key for key, value in config.items() if isinstance(value, int | list)]))
    value = data.draw(st.sampled_from([-1, 2.5, "many", True, {"a": 1}, [[]], float("nan"), 10**30]))
    with pytest.raises(InputError, match=key):
        model_from_config(config | {key: value}, "m")


def quantized(config, method, **settings):
    return config | {"quantization_config": {"quant_method": method, **settings}}


def packed(kind, bits, group_size, ignore):
    group = {"targets": ["Linear"], "weights": {"type": kind, "num_bits": bits, "group_size": group_size}}
    return quantized(KIMI, "compressed-tensors", config_groups={"group_0": group}, ignore=ignore)


ONLY_EXPERTS = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]
QUERIES = [f"model.layers.{i}.self_attn.q_b_proj" for i in range(61)]
MIXED = {f"model.layers.{i}.mlp.experts": {"quant_algo": "NVFP4"} for i in range(61)}
MIXED |= {name: {"quant_algo": "FP8"} for name in QUERIES}


@pytest.mark.parametrize(
    ("config", "formats"),  # experts, shared, attention, attention output, head
    [
        (V3, "bf16 bf16 bf16 bf16 bf16"),
        (quantized(V3, "fp8", modules_to_not_convert=["gate", "model.layers.6"]), "fp8 fp8 fp8 fp8 bf16"),
        (quantized(QWEN_NEXT, "fp8", modules_to_not_convert=["linear_attn"]), "fp8 fp8 bf16 bf16 bf16"),
        (quantized(V4_FLASH, "fp8"), "fp8 fp8 fp8 fp8 bf16"),
        (quantized(V4_FLASH, "fp8") | {"expert_dtype": "fp4"}, "mxfp4 fp8 fp8 fp8 bf16"),
        (quantized(GPT_OSS, "mxfp4"), "mxfp4 bf16 bf16 bf16 bf16"),
        ({"text_config": packed("int", 4, 32, ONLY_EXPERTS)}, "int4 bf16 bf16 bf16 bf16"),
        (packed("float", 4, 16, ["lm_head"]), "nvfp4 nvfp4 nvfp4 nvfp4 bf16"),
        (packed("float", 4, 32, ONLY_EXPERTS), "mxfp4 bf16 bf16 bf16 bf16"),
        (quantized(GLM5, "modelopt", quant_algo="NVFP4", ignore=["*.self_attn"]), "nvfp4 nvfp4 bf16 bf16 nvfp4"),
        (quantized(V3, "modelopt", quant_algo="MIXED_PRECISION", quantized_layers=MIXED), "nvfp4 bf16 fp8 bf16 bf16"),
    ],
)
def test_each_part_has_its_own_precision(config, formats):
    assert [weights.dtype for weights in model_from_config(config, "m").precision.formats] == formats.split()


def test_the_file_beside_a_plain_config_quantizes_it():
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head", *QUERIES]}
    model = model_from_config(V3, "m", {"quantization": settings})
    assert [weights.dtype for weights in model.precision.formats] == ["nvfp4", "nvfp4", "bf16", "nvfp4", "bf16"]
    assert model.kv_dtype == "fp8"
