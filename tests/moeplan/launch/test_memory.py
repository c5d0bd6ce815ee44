"""A plan counts what its engine allocates, and the export divides the memory so. The sizes are the engines' own."""

import json
from functools import cache
from pathlib import Path

import pytest

import moeplan
from costmodel import catalog
from costmodel.errors import Infeasible

GIB = 2**30
SAMPLES = Path(__file__).parents[2] / "samples"
pytestmark = pytest.mark.usefixtures("without_fronts")


@cache
def plan(**options):
    return moeplan.optimize(moeplan.Problem(**{"slo": "20tps", "gpu": "h200", "search": "exhaustive"} | options))


@pytest.fixture
def first(exported):
    """The command of a pool's first node."""
    return lambda result, phase=None: exported(result, model_path="/m").call(
        f"{phase or result.pools[0].phase}.sh", 0, 0
    )


def parts(result, pool=0):
    """In bytes."""
    return {name: gib * GIB for name, gib in result.explanation.pools[pool].breakdown.memory_gib.items()}


def test_the_context_limit_is_the_models_where_a_rank_holds_it(first):
    result = plan(model="qwen3-30b-a3b", gpus=1, engine="vllm")
    assert result.max_context == first(result)["--max-model-len"] == 40_960


def test_and_else_most_of_what_a_rank_holds(first):
    result = plan(
        model="qwen3-coder-480b-a35b", gpus=8, gpu="b200", engine="vllm", slo="none", pin=("aggregated.dp=8",)
    )
    held = parts(result)["kv_cache"] / (62 * 8 * 128 * 2 * 2)
    assert 0.85 * held < result.max_context == first(result)["--max-model-len"] < held < 262_144


@pytest.mark.parametrize(("asked", "lifted"), [(100_001, False), (163_840, True)])
def test_a_request_of_exactly_max_context_fits_beside_its_drafts(first, asked, lifted):
    """SGLang takes a prompt of its limit less 6 tokens and the drafts' slots, and the answer has at least one."""
    result = plan(gpus=8, max_context=asked, pin=("aggregated.draft_tokens=2",))
    call = first(result)
    assert result.max_context == asked == call["--context-length"] - 6 - 3 + 1
    assert ("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN" in call.env) == lifted


def test_the_default_limit_stays_within_the_models(first):
    call = first(plan(gpus=8, gpu="b300", pin=("aggregated.draft_tokens=2",)))
    assert call["--context-length"] == 163_840
    assert "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN" not in call.env


def test_the_search_keeps_room_for_a_long_request_and_says_how_to_do_without():
    tight = {"model": "qwen3-30b-a3b", "gpu": "h100", "gpus": 1, "memory_margin": 0.2, "mode": "aggregated"}
    with pytest.raises(Infeasible, match="Give --max-context 16384, in place of the room for a request of 32,768"):
        plan(**tight)
    assert plan(**tight, max_context=16_384).max_context == 16_384
    long = plan(
        model="qwen3-coder-480b-a35b", gpus=8, slo="5tps", input_len=50_000, pin=("aggregated.batch_per_gpu=1",)
    )
    assert long.max_context >= 4 * (50_000 + long.workload.output_len)


def test_sglangs_table_of_tokens_grows_with_the_limit():
    options = {"model": "deepseek-v4-flash", "gpus": 4, "pin": ("aggregated.dp=4", "aggregated.batch_per_gpu=100")}
    short, long = (parts(plan(**options, slo="1tps", max_context=most))["buffers"] for most in (2**15, 2**20))
    assert long - short == pytest.approx(100 * 4 * (2**20 - 2**15), rel=1e-3)


def test_a_stored_plan_gets_a_context_that_ordinary_requests_fit(exported):
    stored = moeplan.load_plan(SAMPLES / "plan-v1-mixed")
    assert stored.max_context is None
    assert exported(stored).call("decode.sh", 0, 0)["--context-length"] > 4 * stored.workload.longest


def test_sglang_keeps_five_states_for_each_request(first):
    result = plan(model="qwen3.5-35b-a3b", gpus=1, input_len=1000, output_len=1000, pin=("aggregated.draft_tokens=0",))
    call = first(result)
    state = 30 * (32 * 128 * 128 * 4 + 8192 * 3 * 2)
    requests, slots = call["--max-running-requests"], call["--max-mamba-cache-size"]
    assert requests == result.pools[0].batch_per_gpu == slots // 5
    assert call["--mamba-radix-cache-strategy"] == "extra_buffer"
    weights = parts(result)["expert_weights"] + parts(result)["other_weights"]
    for_tokens = float(call["--mem-fraction-static"]) * (catalog.gpu("h200").memory_gib - 1) * GIB - weights
    assert 1 <= (for_tokens - slots * state) / (requests * 1500 * 10 * 2 * 256 * 2 * 2) < 1.2


def test_vllm_keeps_a_state_for_each_draft():
    options = {"model": "qwen3.5-122b-a10b", "gpu": "h100", "gpus": 4, "engine": "vllm", "slo": "40tps"}
    result = plan(**options, input_len=500, output_len=2000, pin=("aggregated.draft_tokens=2", "aggregated.dp=1"))
    states = 4 * result.pools[0].batch_per_gpu * 3 * 23.0 * GIB / (214 * 3)  # 214 requests take 23.0 GiB
    assert 1.2 < parts(result)["kv_cache"] / states < 1.5


def test_vllm_pages_the_compressor_states_of_two_steps(first):
    options = {"model": "deepseek-v4-flash", "gpu": "h20", "gpus": 8, "engine": "vllm", "mode": "disaggregated"}
    result = plan(**options, slo="30tps", input_len=30_000, output_len=1000, max_context=131_072)
    in_flight = 2 * first(result)["--max-num-batched-tokens"]
    assert parts(result)["kv_cache"] > 407_160 * in_flight + 3_915 * 131_072


def test_sglangs_window_pool_holds_each_requests_window_and_two_chunks(first):
    result = plan(model="gpt-oss-120b", gpus=1, slo="none", input_len=300, output_len=300)
    call = first(result)
    pair = 18 * 8 * 64 * 2 * 2
    ratio = float(call["--swa-full-tokens-ratio"])
    window_tokens = parts(result)["kv_cache"] / pair * ratio / (1 + ratio)
    needed = 383 * call["--max-running-requests"] + 2 * call["--chunked-prefill-size"]
    assert 1 <= window_tokens / needed < 1.02


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"model": "glm-5-bf16", "engine": "vllm"}, "no kernel for sparse MLA on Ampere"),
        ({"model": "deepseek-v4-flash", "engine": "vllm"}, "no kernel for sparse MLA on Ampere"),
        ({"model": "deepseek-v3.2"}, "no kernel for sparse attention on Ampere"),
        ({"model": "qwen3-235b-a22b-fp8"}, "no kernel for FP8 experts on Ampere. Give --engine vllm, or a BF16"),
        ({"engine": "vllm", "kv_dtype": "fp8"}, "no FP8 cache for MLA on Ampere"),
    ],
)
def test_what_ampere_has_no_kernel_for_is_refused(options, why):
    with pytest.raises(Infeasible, match=why):
        plan(gpu="a100", gpus=32, slo="15tps", **options)


@pytest.mark.parametrize("model", ["deepseek-v4.1-flash", "qwen3-235b-a22b-fp8"])
def test_and_what_vllm_has_one_for_is_planned(model):
    assert plan(gpu="a100", gpus=8, slo="5tps", engine="vllm", model=model, mode="aggregated").tok_s > 0


def test_vllm_routes_only_some_numbers_of_v4s_experts():
    def pruned(experts):
        return catalog.model("deepseek-v4-flash").replace(experts=experts)

    with pytest.raises(Infeasible, match="192, 320, 384, 448 or 576 experts"):
        plan(model=pruned(144), gpus=2, engine="vllm", mode="aggregated")
    assert plan(model=pruned(192), gpus=2, engine="vllm", mode="aggregated").tok_s > 0


LONG_PROMPTS = {"input_len": 8000, "output_len": 1000, "mode": "disaggregated"}
GPT_OSS = {"model": "gpt-oss-120b", "gpus": 16, "slo": "150tps", "engine_version": "0.5.20", **LONG_PROMPTS}
QWEN = {"model": "qwen3-235b-a22b-fp8", "gpus": 32, "slo": "50tps", **LONG_PROMPTS}
UNEQUAL = ("prefill.attention_tp=1", "decode.attention_tp=4")


@pytest.mark.parametrize("options", [GPT_OSS, QWEN])
def test_sglang_gets_equal_attention_tps_where_gpus_divide_the_heads(first, options):
    result = plan(**options)
    assert result.pools[0].attention_tp == result.pools[1].attention_tp > 1
    assert "SGLANG_DISAGG_STAGING_BUFFER" not in first(result).env


def test_unequal_ones_that_are_pinned_get_staging_buffers(first):
    decode = ("decode.gpus=4", "decode.ep=4", "decode.batch_per_gpu=2")
    staged, equal = (plan(**QWEN, pin=(*decode, *tps)) for tps in (UNEQUAL, UNEQUAL[1:]))
    assert all(first(staged, phase).env["SGLANG_DISAGG_STAGING_BUFFER"] == "1" for phase in ("prefill", "decode"))
    assert parts(staged, 1)["buffers"] - parts(equal, 1)["buffers"] == pytest.approx(4 * GIB, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        (GPT_OSS | {"pin": UNEQUAL}, "only between equal attention TPs up to 0.5.20"),
        (QWEN | {"engine": "vllm", "pin": ("prefill.attention_tp=8", "decode.attention_tp=4")}, "copied KV heads"),
        (QWEN | {"engine": "vllm", "model": "qwen3.5-35b-a3b", "pin": UNEQUAL}, "linear attention's states"),
    ],
)
def test_a_pair_that_cannot_work_is_refused(options, why):
    with pytest.raises(Infeasible, match=why):
        plan(**options)


def test_mla_pairs_any_attention_tps(first):
    assert "SGLANG_DISAGG_STAGING_BUFFER" not in first(plan(gpus=32, pin=UNEQUAL)).env


@pytest.mark.filterwarnings("ignore::moeplan.InputWarning")
def test_hits_are_planned_only_where_the_router_reaches_the_cache():
    agents = {"gpus": 24, "input_len": 8000, "output_len": 500, "cache_hit": 0.8, "mode": "disaggregated"}
    agents |= {"pin": ("prefill.gpus=8", "decode.gpus=8")}
    assert plan(**agents, engine="trtllm", conversations=1).pools[0].dp == 8
    assert plan(**agents, engine="trtllm").pools[0].dp == 1
    assert plan(**agents, engine="trtllm", conversations=3000).pools[0].dp == 1
    with pytest.raises(Infeasible, match=r"sends no prompt to the prefill instance that has its prefix.*for Dynamo"):
        plan(**agents, engine_version="0.5.20", conversations=3000)


def test_a_fleet_that_was_replayed_for_its_first_tokens_takes_turns(exported):
    small = {"model": "qwen3-30b-a3b", "engine": "vllm", "input_len": 2000, "pin": ("aggregated.gpus=1",), "ttft": "1s"}
    for question, policy in (({"gpus": 2}, "power_of_two"), ({"demand": 10}, "round_robin")):
        assert exported(plan(**small, **question)).call("router.sh")["--policy"] == policy


def test_every_target_exports_a_model_without_a_checkpoint():
    result = plan(model="qwen3-30b-a3b", gpus=2, expert_dtype="fp8")
    for target in ("shell", "slurm", "lws", "dynamo", "llm-d"):
        assert json.loads(moeplan.export(result, target=target).to_json())["model_path"] is None
