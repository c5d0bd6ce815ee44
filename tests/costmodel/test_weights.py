"""Weights on one GPU against what the engines build, as `python -m engine_check matrix --details` prints it."""

import pytest

from constraints import layout_checks, reasons
from costmodel import catalog
from costmodel.candidates import Candidates
from costmodel.memory import memory
from costmodel.specs import GIB
from costmodel.specs.hf.keys import ConfigKeys
from costmodel.specs.hf.vision import vision_params
from costmodel.system import System


def system(model, engine, gpu="h200"):
    spec = catalog.model(model), catalog.gpu(gpu), catalog.engine(engine)
    return System(*spec, "aggregated", catalog.profile(), kv_dtype="fp8")


def weights_gib(system, **layout):
    used = memory(system, Candidates(**layout))
    return used.expert_weights / GIB, used.other_weights / GIB


@pytest.mark.parametrize(
    ("model", "engine", "layout", "built_gib"),
    [
        pytest.param("deepseek-v4-pro", "sglang", (8, 1, 8), 6.231, id="compressors and hyper-connections"),
        pytest.param("deepseek-v4-pro", "sglang", (8, 8, 2), 14.467, id="a whole embedding"),
        pytest.param("deepseek-v4-pro", "sglang", (16, 16, 2), 17.751, id="a shared expert that does not split"),
        pytest.param("deepseek-v3.2", "vllm", (16, 16, 2), 11.979, id="whole dense layers"),
        pytest.param("minimax-m2.5", "sglang", (2, 1, 1), 4.444, id="a split head and an FP32 router"),
        pytest.param("minimax-m2.5", "vllm", (2, 2, 1), 5.016, id="an FP32 router"),
        pytest.param("kimi-k2.5", "sglang", (8, 8, 1), 17.759, id="a vision tower"),
        pytest.param("kimi-k2.5", "vllm", (8, 8, 2), 14.887, id="whole shared experts and split dense layers"),
    ],
)
def test_weights_beside_the_experts_are_as_built(model, engine, layout, built_gib):
    gpus, ep, attention_tp = layout
    _, other = weights_gib(system(model, engine), gpus=gpus, ep=ep, attention_tp=attention_tp)
    assert other == pytest.approx(built_gib, rel=0.008)


@pytest.mark.parametrize(("engine", "gpu", "built_gib"), [("vllm", "h200", 56.95), ("sglang", "h200", 61.93)])
def test_gpt_oss_is_padded_as_its_kernel_needs(engine, gpu, built_gib):
    experts, _ = weights_gib(system("gpt-oss-120b", engine, gpu), gpus=1, ep=1)
    assert experts == pytest.approx(built_gib, rel=0.005)


def test_marlins_padding_gives_what_an_early_vllm_logged():
    """65.97 GiB on an H100, in vLLM issue 23278. 0.35 takes Triton's kernels there, and Marlin's on an A100."""
    assert sum(weights_gib(system("gpt-oss-120b", "vllm", "a100"), gpus=1, ep=1)) == pytest.approx(65.97, rel=0.005)


def test_experts_must_fit_before_their_scales_shrink():
    """V4-Flash's experts take 137 GiB when they run, and 161 as SGLang loads them on Blackwell."""

    def faults(engine):
        usual = system("deepseek-v4-flash", engine, "b200")
        return reasons(layout_checks(usual.replace(gpu=usual.gpu.replace(memory_gib=165)), Candidates(1, 1)), 1, 0)

    assert "while the experts load" in faults("sglang")
    assert not faults("vllm")


@pytest.mark.parametrize(
    ("tower", "text_hidden", "built_gib"),
    [
        ({"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}, 4096, 0.849),
        ({"vt_num_hidden_layers": 27, "vt_hidden_size": 1152, "vt_intermediate_size": 4304}, 7168, 0.878),
        ({}, 4096, 0),
    ],
)
def test_a_vision_tower_is_sized_from_its_config(tower, text_hidden, built_gib):
    assert 2 * vision_params(ConfigKeys(tower, "config.json"), text_hidden) / GIB == pytest.approx(built_gib, rel=0.02)
