import json
import warnings

import polars as pl
import pytest

import moeplan

POINT = {"model": "qwen3-30b-a3b", "gpu": "b200", "gpus": 2, "batch_per_gpu": 64}
FLEET = {"model": "qwen3-30b-a3b", "gpu": "b200", "concurrency": 256}
FLEET |= {"prefill_instances": 1, "prefill_gpus": 2, "decode_instances": 1, "decode_gpus": 2}


@pytest.mark.parametrize(("model", "cache"), [("qwen3-30b-a3b", "bf16"), ("deepseek-v4-flash", "fp8")])
def test_estimate_has_the_cache_that_optimize_plans_with(cli, without_fronts, model, cache):
    plan = moeplan.optimize(moeplan.Problem(slo="20tps", model=model, gpu="b200", gpus=2, mode="aggregated"))
    result = cli("estimate", "--model", model, "--gpu", "b200", "--gpus", 2, "--batch-per-gpu", 8, "--json")
    with warnings.catch_warnings(action="error"):
        row = moeplan.estimate(pl.DataFrame(POINT | {"model": model}))
    assert plan.problem.kv_dtype == json.loads(result.stdout)["kv_dtype"] == row["kv_dtype"].item() == cache
    assert not result.stderr


@pytest.mark.parametrize(("option", "row"), [("--points", POINT), ("--fleets", FLEET)])
def test_a_missing_column_is_a_plans_cache_and_a_blank_cell_a_benchmarks(cli, option, row):
    def scored(**cache):
        pl.DataFrame(row | cache).write_csv("rows.csv")
        return cli("estimate", option, "rows.csv", "--json")

    missing = scored()
    blank = scored(kv_dtype=None)
    assert missing.stdout == scored(kv_dtype="bf16").stdout != blank.stdout == scored(kv_dtype="fp8").stdout
    assert not missing.stderr
    assert "fp8 on b200" in blank.stderr


def test_measurements_have_the_same_cache_as_their_estimates():
    measured = pl.DataFrame(POINT | {"tpot_ms": 10.0})
    with warnings.catch_warnings(action="error"):
        missing = moeplan.validate(measured)
    with pytest.warns(moeplan.InputWarning, match="fp8 on b200"):
        blank = moeplan.validate(measured.with_columns(kv_dtype=None))
    assert missing.to_json() == moeplan.validate(measured, kv_dtype="bf16").to_json()
    assert blank.to_json() == moeplan.validate(measured, kv_dtype="fp8").to_json() != missing.to_json()
