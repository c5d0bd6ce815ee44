"""Plans keep to what each engine runs, and exports say the same as the plans."""

import json
from pathlib import Path

import numpy as np
import pytest

import moeplan
from costmodel import catalog


def plan(phase="decode", gpus=8, pins=None, **options):
    """One instance with attention DP and full EP; a decode instance gets an equal one for prefill."""
    phases = ["prefill", "decode"] if phase == "decode" else [phase]
    layout = {"gpus": gpus, "ep": gpus, "attention_tp": 1}
    pin = {f"{pool}.{name}": value for pool in phases for name, value in layout.items()}
    options = {"gpu": "h200", "slo": "5tps", "gpus": gpus * len(phases)} | options
    return moeplan.optimize(moeplan.Problem(pin=pin | (pins or {}), search="exhaustive", **options))


def loads(model):
    spec = catalog.model(model)
    np.save("loads.npy", np.random.default_rng(0).integers(100, 1000, (spec.moe_layers, spec.experts)))
    return "loads.npy"


def launched(exported, plan):
    return exported(plan).call(f"{plan.pools[-1].phase}.sh", 0, 0)


def test_gpt_oss_gets_no_placement_on_sglang(cli, exported):
    result = plan(model="gpt-oss-120b", gpus=4, loads=loads("gpt-oss-120b"))
    pool = result.pools[-1]
    assert (pool.balancing, pool.redundant_experts, pool.all_to_all) == ("none", 0, False)
    assert pool.packing > 1.03
    assert not {"--init-expert-location", "--enable-eplb"} & set(launched(exported, result).argv)
    place = ("place", "loads.npy", "--gpus", 4, "--format", "sglang", "--time-limit", 0)
    assert "wrong ones" in cli(*place, "--model", "gpt-oss-120b", status=2).stderr
    assert "look like gpt-oss-120b's" in cli(*place).stderr


def test_an_aggregated_pool_with_deepep_is_balanced_only_by_recorded_loads(cli, exported):
    small = {"phase": "aggregated", "model": "qwen3-30b-a3b"}
    synthetic, recorded = plan(**small), plan(**small, loads=loads("qwen3-30b-a3b"))
    assert synthetic.pools[0].packing > 1.1 > recorded.pools[0].packing
    assert any("checkpoint order" in note for note in synthetic.assumptions)
    call = launched(exported, synthetic)
    assert ("--enable-eplb" in call.argv, call["--moe-runner-backend"]) == (False, "deep_gemm")
    assert "--init-expert-location" in launched(exported, recorded).argv


@pytest.mark.parametrize(
    ("options", "libraries"),
    [
        ({"model": "kimi-k2.5"}, ["none", "none"]),
        ({"model": "deepseek-v4-flash"}, ["none", "none"]),
        ({"model": "deepseek-v4-flash", "gpu": "b200"}, ["deepep", "deepep"]),
        ({"gpu": "b200", "expert_dtype": "nvfp4"}, ["nvlink", "nvlink"]),
        ({"gpu": "gb200", "gpus": 12}, ["nvlink", "nvlink"]),
        ({"gpu": "gb200", "pins": {"prefill.microbatches": 1, "decode.microbatches": 2}}, ["nvlink", "deepep"]),
        ({"gpu": "a100", "model": "qwen3-30b-a3b"}, ["none", "none"]),
        ({"gpu": "a100", "model": "qwen3-30b-a3b", "allow_unconfirmed": True}, ["deepep", "deepep"]),
    ],
)
def test_the_library_is_the_first_that_runs_there(exported, options, libraries):
    result = plan(**options)
    assert [pool.a2a_library for pool in result.pools] == libraries
    decode = exported(result, model_path="/m").call("decode.sh", 0, 0)
    assert ("--moe-a2a-backend" in decode.argv) == result.pools[1].all_to_all
    assert any("Unconfirmed" in note for note in result.assumptions) == ("allow_unconfirmed" in options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": "kimi-k2.5", "a2a_library": "deepep"}, "no all-to-all for INT4"),
        ({"model": "kimi-k2.5", "engine": "vllm", "pins": {"decode.redundant_experts": 8}}, "no balancer for INT4"),
        ({"gpu": "b200", "kv_dtype": "fp4"}, "FP4 cache only for"),
        ({"model": "deepseek-v4-flash", "engine_version": "0.5.10"}, "has no DeepSeek-V4"),
        ({"gpus": 16, "engine": "vllm", "pins": {"prefill.comm_sms": 12}}, "10 queue pairs"),
        ({"engine": "vllm", "prefill_gpu": "b200", "prefill_gpus": 8}, "attention backends differ"),
        ({"prefill_gpu": "mi300x", "prefill_gpus": 8}, "nothing confirms"),
        ({"model": "minimax-m2.5", "gpus": 2, "pins": {"prefill.redundant_experts": 2}}, "128 expert slots"),
        ({"gpus": 32, "a2a_library": "none"}, "shared expert width"),
        ({"model": "gpt-oss-120b", "gpu": "a100"}, "MXFP4 experts on Ampere"),
    ],
)
def test_what_the_engine_refuses_is_not_planned(options, reason):
    with pytest.raises(moeplan.Infeasible, match=reason):
        plan(**options)


@pytest.mark.parametrize(("gpus", "copied"), [(8, False), (16, True)])
def test_a_shared_expert_that_does_not_split_is_copied(exported, gpus, copied):
    """V4-Pro's is 24 blocks wide."""
    result = plan("aggregated", gpus, {"aggregated.attention_tp": gpus}, model="deepseek-v4-pro")
    assert ("SGLANG_SHARED_EXPERT_TP1" in launched(exported, result).env) == copied


def test_v4_gets_the_cache_that_the_engine_has(exported):
    usual = plan("aggregated", model="deepseek-v4-flash")
    assert (usual.problem.kv_dtype, launched(exported, usual)["--kv-cache-dtype"]) == ("fp8", "fp8_e4m3")
    with pytest.warns(moeplan.InputWarning, match="no bf16 cache"):
        assert plan("aggregated", model="deepseek-v4-flash", kv_dtype="bf16").tok_s == usual.tok_s


def test_the_export_follows_the_planned_version(exported):
    result = plan(model="qwen3-30b-a3b", engine_version="0.5.21")
    assert result.problem.engine_version == "0.5.20"
    assert "--enable-dp-attention" in launched(exported, result).argv


def test_the_margin_stays_free():
    usual, tight = (plan("aggregated", 1, model="qwen3-30b-a3b", memory_margin=m).pools[0] for m in (None, 0.01))
    memory_gib = catalog.gpu("h200").memory_gib
    assert (usual.memory_limit_gib, tight.memory_limit_gib) == pytest.approx((memory_gib - 7.1, 0.99 * memory_gib))
    assert usual.memory_gib <= usual.memory_limit_gib < tight.memory_gib


def test_a_wide_instance_gets_a_front_end_and_only_its_trial_an_early_first_rebalance(exported):
    result = plan(gpus=32, slo="20tps", pins={"prefill.tokens_per_gpu": 16384})
    fleet = exported(result)
    prefill, decode = (fleet.call(f"{phase}.sh", 0, 0) for phase in ("prefill", "decode"))
    step_s = 16384 / result.pools[0].tok_s_per_gpu
    in_trial = fleet.call("trial/prefill.sh", 0, 0)
    assert in_trial["--eplb-rebalance-num-iterations"] * step_s == pytest.approx(90, rel=0.05)
    assert "--eplb-rebalance-num-iterations" not in prefill.argv + decode.argv
    assert decode["--max-running-requests"] / decode["--detokenizer-worker-num"] <= 512
    assert 1 < decode["--stream-interval"] <= 20
    assert prefill["--page-size"] == decode["--page-size"]
    assert any("front end" in note for note in fleet.notes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"instances": 5}, "has 5 instances, but nodes for 1"),
        ({"nodes": []}, "nodes for 0"),
        ({"nodes": [[]]}, "do not fill its nodes"),
        ({"nodes": [[0, 1, 2, 3]]}, "given to 2 instances"),
        ({"first_gpu": [4]}, "does not fit a node"),
        ({"attention_tp": 2}, "its attention ranks have 64"),
        ({"microbatches": 3}, "overlaps at most two microbatches"),
        ({"batch_per_gpu": None}, "has no batch_per_gpu"),
        ({"redundant_experts": 5}, "do not divide over EP32"),
        ({"phase": "aggregated"}, "has pools for aggregated and prefill"),
    ],
)
def test_an_edited_plan_is_checked(cli, planned, changes, message):
    document = json.loads(planned("plain").to_json())
    document["pools"][1] |= changes
    Path("plan.json").write_text(json.dumps(document))
    assert message in cli("export", "plan.json", status=2).stderr
    assert not Path("moeplan-out").exists()


def test_a_plan_from_older_rules_is_exported_as_it_can_run(planned, exported):
    stored = planned("wide", "vllm")
    fleet = exported(stored.model_copy(update={"pools": [stored.pools[0].replace(comm_sms=12), stored.pools[1]]}))
    assert fleet.call("prefill.sh", 0, 0).env["VLLM_DBO_COMM_SMS"] == "20"
    assert any("comm_sms 20" in note and "plan again" in note for note in fleet.notes)


@pytest.mark.parametrize("phase", [0, 1])
def test_a_stored_batch_that_does_not_fit_is_cut(planned, exported, phase):
    stored = planned("plain")
    pools = list(stored.pools)
    field = stored.pools[phase].role.batch_field
    pools[phase] = pools[phase].replace(**{field: 200_000})
    fleet = exported(stored.model_copy(update={"pools": pools}))
    assert float(fleet.call(f"{pools[phase].phase}.sh", 0, 0)["--mem-fraction-static"]) < 0.96
    assert any(f"so it gets {field}" in note for note in fleet.notes)


def test_an_edit_that_still_runs_is_told_from_the_plan(planned, exported):
    stored = planned("plain")
    assert not any("do not hold" in note for note in exported(stored).notes)
    halved = stored.pools[1].replace(batch_per_gpu=stored.pools[1].batch_per_gpu // 2)
    notes = exported(stored.model_copy(update={"pools": [stored.pools[0], halved]})).notes
    assert any(note.startswith("decode: The pool is now predicted") for note in notes)


def test_a_stored_plan_that_counted_on_a_balancer_says_that_it_has_none(exported):
    stored = plan("aggregated", model="qwen3-30b-a3b")
    notes = exported(stored.model_copy(update={"pools": [stored.pools[0].replace(balancing=None)]})).notes
    assert any("planned with balanced experts" in note for note in notes)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"a2a_library": "mori"}, "mori only on amd"),
        ({"a2a_library": "m2n"}, "take --attention-ffn"),
        ({"a2a_library": "deepep-v2", "engine_version": "0.5.10"}, "V2 only from 0.5.20"),
    ],
)
def test_a_library_that_cannot_run_is_refused(options, reason):
    with pytest.raises(moeplan.Infeasible, match=reason):
        moeplan.optimize(moeplan.Problem(slo="20tps", gpus=4, model="qwen3-30b-a3b", **options))


def test_a_library_that_no_pool_needs_is_not_dropped_silently():
    with pytest.warns(moeplan.InputWarning, match="no pool of the plan uses deepep"):
        moeplan.optimize(moeplan.Problem(slo="20tps", gpus=1, model="qwen3-30b-a3b", a2a_library="deepep"))
