"""Each quantizer's config gives its real formats, and those decide the shards, the kernels and the export."""

import json
import re

import numpy as np
import pytest

from constraints import layout_checks
from constraints.check import failures
from costmodel import catalog
from costmodel.candidates import Candidates
from costmodel.errors import InputError
from costmodel.groups import uses_all_to_all
from costmodel.memory import memory
from costmodel.specs.hf.config import model_from_config
from costmodel.specs.workload import DEFAULT_WORKLOAD
from costmodel.system import System

CONFIG = {
    **{"model_type": "glm4_moe", "num_hidden_layers": 4, "hidden_size": 2048, "vocab_size": 4096},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    **{"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "n_shared_experts": 1},
}


def tensors(kind, bits, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": {"type": kind, "num_bits": bits, **weights}}
    group["input_activations"] = inputs and {"num_bits": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def scheme(weight, inputs=None):
    return {"weight": weight, "input_tensors": inputs and {"dtype": inputs}}


def quark(weight, inputs=None, **rest):
    return {"quant_method": "quark", "global_quant_config": scheme(weight, inputs), "exclude": ["lm_head"]} | rest


def modelopt(algorithm, **rest):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **rest}


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "modules_to_not_convert": ["gate", "lm_head"]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
W4AFP8 = {"quant_method": "w4afp8"}
CHANNEL_FP8 = tensors("float", 8, inputs=8, strategy="channel")
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FP4 = {"dtype": "fp4", "group_size": 32}
W4A16_NVFP4 = modelopt("W4A16_NVFP4", group_size=16)


def read(settings, **keys):
    return model_from_config(CONFIG | keys | {"quantization_config": settings}, "m")


def instance(settings, gpu="h200", engine="sglang", keys=(), **layout):
    system = System(read(settings, **dict(keys)), catalog.gpu(gpu), catalog.engine(engine), "decode", catalog.profile())
    columns = {name: np.array([value]) for name, value in (layout | {"batch_per_gpu": 2}).items()}
    return system, Candidates(**columns).serving(DEFAULT_WORKLOAD)


def faults(settings, tp, **options):
    checks = layout_checks(*instance(settings, gpus=tp, attention_tp=tp, ep=1, **options))
    return " ".join(check.explain(0) for check in failures(checks, 1, 0))


@pytest.mark.parametrize(
    ("settings", "dtype", "block", "bits", "activations"),  # bits with scales and zero points
    [
        (AWQ, "int4", 128, 4 + 20 / 128, "bf16"),
        (GPTQ, "int4", 64, 4 + 20 / 64, "bf16"),
        (GPTQ | {"bits": 8, "group_size": -1}, "int8", 1, 8, "bf16"),
        (GPTQ | {"quant_method": "auto-round", "data_type": "int"}, "int4", 64, 4 + 20 / 64, "bf16"),
        (W4AFP8, "int4", 128, 4 + 16 / 128, "fp8"),
        (BLOCK_FP8 | {"weight_block_size": [64, 64]}, "fp8", 64, 8 + 32 / 64**2, "fp8"),
        ({"quant_method": "fp8"}, "fp8", 1, 8, "fp8"),
        ({"quant_method": "mxfp8"}, "fp8", 32, 8.25, "fp8"),
        (CHANNEL_FP8, "fp8", 1, 8, "fp8"),
        (tensors("float", 8, strategy="channel"), "fp8", 1, 8, "bf16"),
        (tensors("float", 8, inputs=8, block_structure="128x128"), "fp8", 128, 8 + 32 / 128**2, "fp8"),
        (tensors("int", 8, inputs=8, strategy="channel"), "int8", 1, 8, "fp8"),
        (tensors("int", 4, group_size=128, symmetric=False), "int4", 128, 4 + 20 / 128, "bf16"),
        (tensors("float", 4, inputs=4, group_size=16), "nvfp4", 16, 4.5, "fp4"),
        (tensors("float", 4, group_size=16), "nvfp4", 16, 4.5, "bf16"),
        (quark(FP4, "fp4"), "mxfp4", 1, 4.25, "fp8"),
        (quark({"dtype": "fp8_e4m3", "qscheme": "per_channel"}, "fp8_e4m3"), "fp8", 1, 8, "fp8"),
        (quark([{"dtype": "fp8_e4m3"}, {"dtype": "int4"}], "fp8_e4m3"), "int4", 1, 4, "fp8"),
        (modelopt("FP8"), "fp8", 1, 8, "fp8"),
        (modelopt("W4A8_AWQ", group_size=128), "int4", 128, 4 + 16 / 128, "fp8"),
        (W4A16_NVFP4, "nvfp4", 16, 4.5, "bf16"),
    ],
)
def test_the_experts_have_the_checkpoints_format_which_decides_their_shards(settings, dtype, block, bits, activations):
    assert read(settings).precision.formats.experts == (dtype, block, bits / 8, activations)
    for tp in (4, 8, 16):
        assert ("the expert width" in faults(settings, tp)) == (1536 // tp % block > 0)


DYNAMIC = {"+:.*o_proj": {"bits": 8}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}}
SOME = [["self_attn.o_proj"], ["mlp.experts.0.up_proj"]]
WIDE = {f"model.layers.{i}.mlp.shared_experts.up_proj": {"bits": 16, "data_type": "float"} for i in range(4)}


@pytest.mark.parametrize(
    ("settings", "dtypes"),  # experts, shared, attention, attention output, head
    [
        (AWQ, "int4 int4 int4 int4 bf16"),
        (AWQ | {"modules_to_not_convert": ["shared_expert", ".self_attn."]}, "int4 bf16 bf16 bf16 bf16"),
        (GPTQ | {"dynamic": DYNAMIC, "lm_head": True}, "int4 bf16 bf16 int8 int4"),
        (GPTQ | {"modules_in_block_to_quantize": SOME}, "int4 bf16 bf16 int4 bf16"),
        (GPTQ | {"extra_config": WIDE | {".*q_proj": {"bits": 8}}}, "int4 bf16 int8 int4 bf16"),
        (W4AFP8, "int4 fp8 fp8 fp8 bf16"),
        (BLOCK_FP8 | {"expert_dtype": "fp4"}, "mxfp4 fp8 fp8 fp8 bf16"),
        (CHANNEL_FP8 | {"ignore": ["lm_head", "re:.*gate"]}, "fp8 fp8 fp8 fp8 bf16"),
        (quark(FP4, exclude=["lm_head", "re:model.layers.*.self_attn.*"]), "mxfp4 mxfp4 bf16 bf16 bf16"),
        (quark(FP4, layer_quant_config={"*self_attn*": scheme({"dtype": "fp8_e4m3"})}), "mxfp4 mxfp4 fp8 fp8 bf16"),
    ],
)
def test_each_part_has_its_own_format(settings, dtypes):
    assert [weights.dtype for weights in read(settings).precision.formats] == dtypes.split()


def test_experts_beside_a_dense_layer_are_not_under_its_name():
    keys = {"enable_moe_block": True, "intermediate_size": 512}
    precision = read(modelopt("NVFP4", ignore=["*.mlp*"]), **keys).precision
    assert (precision.experts, precision.shared) == ("nvfp4", "bf16")


def test_attentions_shards_keep_groups_whole_too():
    narrow = {"num_attention_heads": 8, "head_dim": 64, "moe_intermediate_size": 1024}
    assert faults(AWQ, 4, keys=narrow) == ""
    assert "attention output width 512" in faults(AWQ, 8, keys=narrow)


def test_weights_take_the_bytes_of_their_groups():
    quantized, plain = (memory(*instance(settings, gpus=1, ep=1)).expert_weights for settings in (AWQ, None))
    assert quantized / plain == pytest.approx((4 + 20 / 128) / 16)


@pytest.mark.parametrize(("settings", "math"), [(modelopt("NVFP4"), "fp4"), (W4A16_NVFP4, "bf16"), (W4AFP8, "fp8")])
def test_the_activations_decide_what_is_multiplied(settings, math):
    system, _ = instance(settings, "b200", gpus=1, ep=1)
    assert system.math_dtype(system.formats.experts) == math


def test_another_expert_dtype_is_another_checkpoint():
    assert read(AWQ).precision.with_experts("fp8") == read(BLOCK_FP8).precision
    assert read(AWQ).precision.with_experts("int4") == read(AWQ).precision


def test_the_publishers_formats_add_nothing_to_a_studys_fingerprint():
    for settings in (BLOCK_FP8, modelopt("NVFP4"), tensors("int", 4, group_size=32)):
        assert not read(settings).precision.model_dump(exclude_defaults=True).keys() & {"schemes", "method"}


@pytest.mark.parametrize(
    ("settings", "runs"), [(BLOCK_FP8, True), (W4AFP8, True), (AWQ, False), (CHANNEL_FP8, False), (quark(FP4), False)]
)
def test_sglang_has_deepep_for_some_methods(settings, runs):
    assert uses_all_to_all(*instance(settings, gpus=8, ep=8)) == runs


def test_vllm_refuses_groups_in_activation_order():
    assert faults(GPTQ, 1, engine="vllm") == ""
    assert "desc_act" in faults(GPTQ | {"desc_act": True}, 1, engine="vllm")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (GPTQ | {"bits": 3}, "3 bits"),
        (AWQ | {"group_size": None}, "group_size is missing"),
        (tensors("int", 4, strategy="group"), "group_size is missing"),
        (BLOCK_FP8 | {"weight_block_size": [128]}, "rows and columns"),
        (quark({"dtype": "fp6_e2m3"}), "dtype is 'fp6'"),
        (modelopt("W2A16"), "quant_algo is 'W2A16'"),
        ({"bits": 4, "group_size": 64}, "quant_method"),
    ],
)
def test_a_format_that_is_not_known_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        read(settings)


@pytest.mark.parametrize(
    ("keys", "quantization", "cache"),
    [
        ({"quantization_config": modelopt("NVFP4")}, ["modelopt_fp4"], "bf16"),
        ({"quantization_config": W4A16_NVFP4}, [], "bf16"),
        ({"quantization_config": tensors("float", 4, inputs=4, group_size=16)}, [], "bf16"),
        ({"quantization_config": AWQ, "torch_dtype": "float16"}, [], "auto"),
    ],
)
def test_an_export_names_no_format_but_the_checkpoints(cli, tmp_path, keys, quantization, cache):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | keys))
    layout = ["--pin", "aggregated.gpus=4", "--pin", "aggregated.ep=4", "--pin", "aggregated.attention_tp=1"]
    problem = ["--model", "config.json", "--gpu", "gb200", "--gpus", 4, "--slo", "20tps", "--mode", "aggregated"]
    cli("optimize", *problem, *layout, "--allow-unconfirmed", "--out", "out")
    cli("export", "out", "--model-path", "/models/ours", "--out", "launch")
    scripts = "".join(path.read_text() for path in (tmp_path / "launch/launch").glob("*.sh"))
    assert re.findall(r"--quantization (\w+)", scripts) == quantization
    assert re.findall(r"--kv-cache-dtype (\w+)", scripts) == [cache]


def test_a_missing_key_is_not_called_an_option(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"num_experts_per_tok": None}))
    options = ["--model", "config.json", "--gpu", "h200", "--phase", "decode", "--gpus", 1, "--batch-per-gpu", 2]
    assert "num_experts_per_tok is missing" in cli("estimate", *options, status=2).stderr
