"""`calibrate` believes what a result records, and says when it is a surprise. The results here are synthetic."""

import json
from pathlib import Path

import polars as pl
import pytest

import moeplan
from moeplan.api.measurements import read_measurements

RUN = {"duration": 100, "completed": 100, "total_input_tokens": 800_000, "total_output_tokens": 20_000}
RUN |= {"mean_ttft_ms": 300, "mean_tpot_ms": 40}
SWEEP = RUN | {"backend": "vllm", "model_id": "Qwen/Qwen3-30B-A3B"}
SERVER = {"model_path": "/models/DeepSeek-V3/", "tp_size": 16, "dp_size": 8, "enable_dp_attention": True, "ep_size": 16}
SERVER |= {"kv_cache_dtype": "fp8_e4m3", "speculative_algorithm": "EAGLE", "speculative_num_steps": 2}
SGLANG = RUN | {"backend": "sglang", "accept_length": 2.4, "server_info": SERVER | {"disaggregation_mode": "null"}}
SHARED = {"dataset_name": "generated-shared-prefix", "gsp_prompts_per_group": 12}
SHARED |= {"gsp_system_prompt_len": 7600, "gsp_question_len": 400}
REPORT = {"cache_report": {"total_prompt_tokens": 800_000, "total_cached_tokens": 680_000}}


@pytest.fixture
def rows(tmp_path):
    def read(*runs, plan=None, **options):
        (tmp_path / "bench.json").write_text(json.dumps(runs))
        return read_measurements([tmp_path / "bench.json"], {} if plan else {"gpu": "h200"} | options, plan)

    return read


def test_each_run_of_a_sweep_has_its_own_layout(rows):
    runs = [SWEEP | {"tensor_parallel_size": 2}, SWEEP | {"data-parallel-size": 4, "enable_expert_parallel": True}]
    found = rows(*runs, phase="aggregated")
    assert [(p.model.name, p.gpus, p.tp_size, p.ep) for p in found] == [
        ("qwen3-30b-a3b", 2, 2, 1),
        ("qwen3-30b-a3b", 4, 1, 4),
    ]
    assert [p.tok_s_per_gpu for p in found] == [100, 50]


def test_sglangs_server_info_and_cache_report(rows):
    [p] = rows(SGLANG | SHARED | REPORT)
    assert (p.model.name, p.phase, p.gpus, p.tp_size, p.ep) == ("deepseek-v3", "aggregated", 16, 2, 16)
    assert (p.kv_dtype, p.draft_tokens, p.accept_length, p.cache_hit) == ("fp8", 2, 2.4, 0.85)


def test_replicas_share_the_throughput(rows):
    [p] = rows(SGLANG | {"server_info": SERVER | {"enable_dp_attention": False, "dp_size": 2}}, phase="aggregated")
    assert (p.gpus, p.tp_size, p.tok_s_per_gpu) == (16, 16, 200 / 32)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"gpus": 8}, "gpus 16, but --gpus is 8"),
        ({"kv_dtype": "bf16"}, "kv_dtype fp8, but --kv-dtype is bf16"),
        ({"cache_hit": 0}, "cache_hit 0.85, but --cache-hit is 0"),
        ({"accept_length": 1.8}, "accept_length 2.4"),
        ({"model": "kimi-k2"}, "measured on deepseek-v3, not on kimi-k2"),
    ],
)
def test_a_contradiction_is_refused(rows, options, said):
    assert rows(SGLANG | REPORT, gpus=16, kv_dtype="FP8", cache_hit=0.86, model="deepseek-v3")
    with pytest.raises(moeplan.InputError, match=said):
        rows(SGLANG | REPORT, **options)


@pytest.mark.filterwarnings("ignore::costmodel.errors.InputWarning")
def test_with_a_plan_the_hits_are_the_benchmarks(rows):
    options = {"model": "qwen3-30b-a3b", "gpus": 1, "input_len": 8000, "output_len": 200, "cache_hit": 0.95}
    plan = moeplan.optimize(moeplan.Problem(slo="20tps", search="exhaustive", **options))
    found = rows(RUN | SHARED | REPORT, RUN | SHARED, RUN | {"dataset_name": "random"}, plan=plan)
    assert [p.cache_hit for p in found] == pytest.approx([0.85, 0.95 * 11 / 12, 0])
    with pytest.raises(moeplan.InputError, match="not on qwen3-30b-a3b"):
        rows(SGLANG, plan=plan)


def test_slow_runs_of_one_node_are_the_headline_and_say_little_about_wide_ep(cli):
    node = {"gpu": "h200", "phase": "aggregated", "gpus": 8, "ep": 1, "attention_tp": 8, "input_len": 3200}
    runs = pl.DataFrame(node | {"batch_per_gpu": [0.5, 1, 2]})
    runs.with_columns(3 * moeplan.estimate(runs)["tpot_ms"]).write_csv("slow.csv")
    said = " ".join(cli("calibrate", "slow.csv").stdout.split())
    assert said.startswith("3 of 3 measurements are far outside the 80% interval: up to 3.0 times slower")
    wide = pl.DataFrame({"gpu": ["h200"], "gpus": 32, "batch_per_gpu": 96})
    before, after = (
        moeplan.estimate(wide, calibration=profile).row(0, named=True) for profile in (None, "moeplan-out")
    )
    assert 0.7 * before["tok_s_per_gpu"] < after["tok_s_per_gpu"] < before["tok_s_per_gpu"] < after["high"]
    assert after["high"] / after["low"] > 1.3 * before["high"] / before["low"]

    runs.with_columns(1.1 * moeplan.estimate(runs)["tpot_ms"]).write_csv("usual.csv")
    assert "far outside" not in cli("calibrate", "usual.csv").output


def test_a_row_that_is_given_twice_counts_once(cli):
    Path("row.csv").write_text("gpu,gpus,batch_per_gpu,tpot_ms\nh200,32,64,60")
    once = moeplan.calibrate("row.csv")
    assert moeplan.calibrate("row.csv", calibration=once).own == once.own


def test_a_time_in_seconds_is_refused_and_a_row_that_contradicts_itself_is_named():
    row = pl.DataFrame({"gpus": [32], "batch_per_gpu": 64})
    with pytest.raises(moeplan.InputError, match=r"times faster than predicted\. Check its units"):
        moeplan.calibrate(row.with_columns(tpot_ms=0.05))
    with pytest.warns(moeplan.InputWarning, match="far from tok_s_per_gpu"):
        moeplan.validate(row.with_columns(tpot_ms=50, tok_s_per_gpu=300))
