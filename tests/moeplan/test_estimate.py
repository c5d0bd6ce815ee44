"""`estimate`, `validate`, `calibrate` and `list`. The measurements here are synthetic."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import moeplan

ROWS = pl.DataFrame(
    {"gpu": "h200", "kv_dtype": "bf16", "gpus": 32, "context": 3000, "batch_per_gpu": [4, 8, 16, 32, 64, 128]}
)


def slower(factor, rows=ROWS):
    return rows.with_columns(tpot_ms=moeplan.estimate(rows)["tpot_ms"] * factor)


def test_one_instance_shows_operators_and_memory(cli):
    instance = ("estimate", "--phase", "decode", "--gpus", 72, "--ep", 72, "--batch-per-gpu", 256, "--context", 2000)
    result = json.loads(cli(*instance, "--json").stdout)
    assert result["tok_s_per_gpu"] == pytest.approx(256e3 / result["tpot_ms"])
    assert result["low"] < result["tok_s_per_gpu"] < result["high"]
    assert sum(result["memory_parts_gib"].values()) == pytest.approx(result["memory_gib"])
    assert 0.8 * result["step_ms"] < sum(op["step_ms"] for op in result["operators"]) < result["step_ms"]
    assert result["instance"]["redundant_experts"] == 32
    assert "core attention" in cli(*instance).stdout
    assert "--batch-per-gpu is missing" in cli("estimate", "--gpus", 8, status=2).stderr


def test_every_row_gets_a_score_or_an_error(cli):
    Path("rows.csv").write_text(
        "id,phase,gpus,batch_per_gpu,model,tpot_ms,colour\n"
        "a,decode,32,8,,broken,red\nb,prefill,32,,,,\nc,decode,8,8,,,\nd,decode,32,8,gpt-9,,\ne,decode,0,8,,,\n"
    )
    result = cli("estimate", "--points", "rows.csv", "--json")
    a, b, c, d, e = json.loads(result.stdout)["rows"]
    assert (a["id"], a["fits"], b["tpot_ms"], c["fits"]) == ("a", True, None, False)
    assert c["tok_s_per_gpu"] > 0
    assert "memory" in c["reason"]
    assert "unknown model" in d["error"]
    assert set(e) == {"id", "error"}
    assert "2 of 5 rows" in result.stderr


def test_a_row_scores_the_same_alone_as_in_a_table():
    rows = pl.DataFrame({"gpus": [8, 32, 12, 32], "attention_tp": [1, 1, 3, 1], "batch_per_gpu": [8, 8, 8, 4000]})
    scores = moeplan.estimate(rows).drop("id")
    assert scores["reason"].n_unique() == 4
    assert scores.equals(pl.concat(moeplan.estimate(row).drop("id") for row in rows.iter_slices(1)))


def test_a_draft_model_lets_only_a_model_without_mtp_speculate(cli):
    Path("rows.csv").write_text("model,Draft model\nqwen3-30b-a3b,\nqwen3-30b-a3b,Me/Eagle\ndeepseek-v3,Me/Eagle\n")
    instance = ("--gpu", "h200", "--gpus", 1, "--batch-per-gpu", 8, "--draft-tokens", 2, "--json")
    without, drafted, with_mtp = json.loads(cli("estimate", "--points", "rows.csv", *instance).stdout)["rows"]
    assert (without["fits"], drafted["fits"]) == (False, True)
    assert "its own MTP" in with_mtp["error"]


def test_a_file_of_errors_alone_exits_2(cli):
    Path("rows.csv").write_text("gpus,batch_per_gpu\n-1,8\n")
    assert "gpus" in cli("estimate", "--points", "rows.csv", status=2).stderr


def test_measured_columns_do_not_move_an_estimate():
    assert moeplan.estimate(slower(3.0)).equals(moeplan.estimate(ROWS))


def test_validate_reports_a_known_error(cli):
    slower(1.25).write_csv("rows.csv")
    [group] = json.loads(cli("validate", "rows.csv", "--json").stdout)["groups"]
    assert (group["rows"], group["median_error"], group["bias"]) == (6, pytest.approx(0.2), pytest.approx(0.25))
    assert Path("moeplan-out/validation.html").exists()


@pytest.mark.parametrize("factor", [0.85, 1.3, 2.0])
def test_three_rows_pull_the_model_towards_the_others_and_leave_other_gpus_alone(cli, factor):
    measured = slower(factor)
    measured[[0, 2, 4]].write_csv("rows.csv")
    cli("calibrate", "rows.csv")
    after = moeplan.estimate(ROWS, calibration="moeplan-out/calibration.json")["tpot_ms"]
    assert np.abs((after / measured["tpot_ms"]).to_numpy()[[1, 3, 5]] - 1).max() < 0.06
    other = ROWS.with_columns(gpu=pl.lit("b200"))
    assert moeplan.estimate(other, calibration="moeplan-out/calibration.json").equals(moeplan.estimate(other))


def test_decode_rows_leave_prefill_alone_and_narrow_their_own_interval(cli):
    slower(1.5).write_csv("rows.csv")
    cli("calibrate", "rows.csv")
    rows = pl.DataFrame({"gpu": "h200", "gpus": 32, "phase": ["prefill", "decode"], "batch_per_gpu": 48})
    before = moeplan.estimate(rows)
    after = moeplan.estimate(rows, calibration="moeplan-out/calibration.json")
    assert before.row(0) == after.row(0)
    assert (after["high"] / after["low"])[1] < 0.9 * (before["high"] / before["low"])[1]


def test_origins_and_pairs_are_reported(cli):
    rows = slower(1.0).with_columns(source=pl.Series(["a/b x.md", "a/b y.md", *["c/d"] * 4]), pair=pl.lit("p"))
    rows[5, "tpot_ms"] = 1.0  # the largest batch is said to be the quickest
    rows.write_csv("rows.csv")
    result = cli("validate", "rows.csv", "--json")
    document = json.loads(result.stdout)
    assert [(origin["group"], origin["rows"]) for origin in document["origins"]] == [("a/b", 2), ("c/d", 4)]
    assert document["pairs"]["compared"] - document["pairs"]["ranked_rightly"] == 3


def test_calibrate_takes_benchmark_results_with_their_layout(cli):
    run = {"duration": 100, "completed": 100, "total_input_tokens": 100_000, "total_output_tokens": 50_000}
    run |= {"total_token_throughput": 1500, "mean_tpot_ms": 64, "mean_ttft_ms": 300}
    Path("bench.json").write_text(json.dumps(run))
    assert "--gpus" in cli("calibrate", "bench.json", status=2).stderr
    layout = ("--model", "deepseek-v3", "--gpu", "h200", "--phase", "aggregated", "--gpus", 8, "--attention-tp", 8)
    cli("calibrate", "bench.json", *layout)
    load = ("--engine", "vllm", "--batch-per-gpu", 4, "--input-len", 1000, "--output-len", 500, "--json")
    result = cli("estimate", *layout, *load, "--calibration", "moeplan-out/calibration.json")
    assert json.loads(result.stdout)["tpot_ms"] == pytest.approx(64, rel=0.05)


def test_cross_validation_never_sees_the_rows_that_it_predicts(cli):
    rows = pl.concat([ROWS.with_columns(gpu=pl.lit(gpu)) for gpu in ("h200", "b200")])

    def predicted(factor):
        scale = np.where(rows["gpu"] == "h200", factor, 1.0)
        slower(scale, rows).write_csv("rows.csv")
        return [
            r["predicted"]
            for r in json.loads(cli("validate", "rows.csv", "--leave-out", "gpu", "--json").stdout)["rows"]
        ]

    plain = predicted(1.0)
    changed = predicted(1.2)
    assert plain[:6] == changed[:6]
    assert plain[6:] != changed[6:]


def test_a_profile_from_scratch_fits_its_rows(cli):
    settings = [("deepseek-v3", "h200", "sglang", 32), ("kimi-k2", "b200", "vllm", 16)]
    rows = pl.concat(
        ROWS.with_columns(model=pl.lit(m), gpu=pl.lit(g), engine=pl.lit(e), gpus=pl.lit(n)) for m, g, e, n in settings
    )
    Path("truth.json").write_text('{"format_version": 2, "coefficients": {"grouped_memory": 1.15, "rank_sync": 4}}')
    Path("unfitted.json").write_text('{"format_version": 2, "coefficients": {}}')
    rows.with_columns(moeplan.estimate(rows, calibration="truth.json")["tpot_ms"]).write_csv("rows.csv")
    profile = json.loads(cli("calibrate", "rows.csv", "--from-scratch", "--json").stdout)
    assert len(profile["coefficients"]) <= 100
    assert profile["error_sizes"]["model"] > 0
    fitted, unfitted = (
        json.loads(cli("validate", "rows.csv", "--calibration", name, "--json").stdout)["groups"][0]["mean_error"]
        for name in ("moeplan-out", "unfitted.json")
    )
    assert fitted < 0.03 < 0.1 < unfitted


def test_a_version_1_profile_opens_and_applies():
    sample = Path(__file__).parent.parent / "samples" / "calibration-v1.json"
    seen, unseen = (ROWS.with_columns(gpu=pl.lit(gpu)) for gpu in ("h200", "a100"))
    assert moeplan.estimate(seen, calibration=sample)["extrapolation"].is_null().all()
    assert moeplan.estimate(unseen, calibration=sample)["extrapolation"].is_not_null().all()


@pytest.mark.parametrize(("what", "name"), [("models", "kimi-k2.5"), ("gpus", "mi355x"), ("engines", "deepinfer")])
def test_list(cli, what, name):
    assert name in cli("list", what).stdout
    assert name in [row["name"] for row in json.loads(cli("list", what, "--json").stdout)[what]]
