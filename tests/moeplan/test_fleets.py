"""Whole fleets in `estimate`, `validate` and `calibrate`. The measurements here are synthetic."""

import json
from itertools import pairwise
from pathlib import Path

import polars as pl
import pytest

import moeplan
from costmodel import catalog
from costmodel.calibration.profile import Profile

FLEET = {"gpu": "h200", "input_len": 2000, "output_len": 500, "prefill_instances": 1, "prefill_gpus": 16}
FLEET |= {"decode_instances": 2, "decode_gpus": 16}


@pytest.fixture
def estimated(cli):
    def estimate(concurrency, *options, **columns):
        pl.DataFrame(FLEET | columns | {"concurrency": concurrency}).write_csv("fleets.csv")
        return json.loads(cli("estimate", "--fleets", "fleets.csv", "--json", *options).stdout)["rows"]

    return estimate


def test_a_closed_loop_keeps_littles_law_and_its_instances_figures(estimated):
    Path("steady.json").write_text(Profile(coefficients={"ramp": 1e-9, "startup": 1e-9}).model_dump_json())
    rows = estimated([64, 256, 768], "--calibration", "steady.json")
    for clients, row in zip([64, 256, 768], rows, strict=True):
        assert row["output_tok_s"] / 500 * (row["ttft_ms"] + 500 * row["tpot_ms"]) / 1e3 == pytest.approx(clients)
        batch = row["output_tok_s"] * row["tpot_ms"] / 1e3 / 32
        one = pl.DataFrame({"gpu": ["h200"], "gpus": 16, "batch_per_gpu": batch, "input_len": 2000, "output_len": 500})
        assert row["tpot_ms"] == pytest.approx(moeplan.estimate(one, calibration="steady.json")["tpot_ms"][0], rel=0.02)
    assert all(row["low"] < row["output_tok_s"] < row["high"] for row in estimated([64, 768]))
    assert all(a[key] < b[key] for a, b in pairwise(rows) for key in ("output_tok_s", "tpot_ms", "ttft_ms"))


def test_past_prefills_capacity_more_clients_only_wait(estimated):
    full, twice = estimated([4096, 8192], output_len=50)
    prefill = {"gpu": ["h200"], "phase": "prefill", "gpus": 16, "input_len": 2000, "tokens_per_gpu": 16384}
    capacity = 16 * moeplan.estimate(pl.DataFrame(prefill))["tok_s_per_gpu"][0] / 2000 * 50
    assert [full["output_tok_s"], twice["output_tok_s"]] == pytest.approx([capacity, capacity], rel=1e-3)
    assert twice["ttft_ms"] == pytest.approx(2 * full["ttft_ms"], rel=0.1)


def test_a_bad_row_gets_an_error_and_measured_columns_are_ignored(estimated):
    good, open_loop, pipelined, no_gpus = estimated(
        [64, None, 64, 64], prefill_pp=[1, 1, 3, 1], decode_gpus=[16, 16, 16, None], tpot_ms="broken"
    )
    assert good == estimated([64])[0]
    assert "concurrency is missing" in open_loop["error"]
    assert "multiple of pp" in pipelined["error"]
    assert "the decode pool: gpus is missing" in no_gpus["error"]


def test_validate_and_calibrate_take_fleets(cli, estimated):
    Path("truth.json").write_text(
        catalog.profile().replace(coefficients=catalog.profile().coefficients | {"all": 1.3}).model_dump_json()
    )
    clients = [32, 128, 256, 512, 1024]
    truth = pl.DataFrame(estimated(clients, "--calibration", "truth.json")).select("output_tok_s", "tpot_ms", "ttft_ms")
    rows = pl.DataFrame(FLEET | {"concurrency": clients}).hstack(truth)
    rows[[0, 2, 4]].write_csv("seen.csv")
    rows[[1, 3]].write_csv("unseen.csv")
    cli("calibrate", "seen.csv")
    before, after = (
        {
            g["group"]: g["median_error"]
            for g in json.loads(cli("validate", "unseen.csv", "--json", *flags).stdout)["groups"]
        }
        for flags in ([], ["--calibration", "moeplan-out"])
    )
    assert max(after["fleet throughput"], after["fleet TPOT"]) < 0.03 < 0.15 < before["fleet TPOT"]


@pytest.mark.parametrize("pins", [["prefill.gpus=2", "decode.gpus=2"], ["aggregated.gpus=2"]])
def test_the_exported_benchmark_calibrates_its_plan_and_replay_follows(cli, pins):
    plan = moeplan.optimize(moeplan.Problem(slo="30tps", gpus=8, model="qwen3-30b-a3b", gpu="h200", pin=pins))
    plan.save("plan")
    w = plan.workload
    rate = plan.requests_per_s / 1.5
    tpot_ms = 1.5 * plan.tpot_ms
    run = {"duration": 1000 / rate, "completed": 1000, "total_throughput": 1, "mean_tpot_ms": tpot_ms}
    run |= {"total_input_tokens": round(1000 * w.input_len), "total_output_tokens": round(1000 * w.output_len)}
    run |= {"mean_ttft_ms": 1.5 * plan.ttft_ms}
    Path("benchmark.jsonl").write_text(json.dumps(run))
    assert "drop --gpus" in cli("calibrate", "--plan", "plan", "benchmark.jsonl", "--gpus", 8, status=2).stderr
    cli("calibrate", "--plan", "plan", "benchmark.jsonl")
    replay = ("replay", "plan", "--requests", 200, "--no-search", "--json", "--out", "replayed")
    usual, pulled = (json.loads(cli(*replay, *flags).stdout) for flags in ([], ["--calibration", "moeplan-out"]))
    assert pulled["saturated_rate"] == pytest.approx(usual["saturated_rate"] / 1.5, rel=0.15)


@pytest.mark.parametrize("pace", [1, 0.75])
def test_a_paced_run_moves_both_pools_by_its_own_pace(cli, pace):
    """Its clients do not start together, and its duration includes a drain."""
    pins = ["prefill.gpus=16", "decode.gpus=48"]
    plan = moeplan.optimize(moeplan.Problem(slo="20tps", gpus=136, pin=pins))
    plan.save("plan")
    w = plan.workload
    ttft_ms = 1.4 * plan.ttft_ms / pace
    tpot_ms = plan.tpot_ms / pace
    latency_s = (ttft_ms + tpot_ms * w.output_len) / 1e3
    completed = round(5 * plan.requests_per_s * pace * latency_s)
    run = {"duration": 6 * latency_s, "completed": completed, "request_rate": plan.requests_per_s}
    run |= {"total_input_tokens": completed * 4383, "total_output_tokens": completed * 1210, "total_throughput": 1}
    Path("benchmark.jsonl").write_text(json.dumps(run | {"mean_ttft_ms": ttft_ms, "mean_tpot_ms": tpot_ms}))
    cli("calibrate", "--plan", "plan", "benchmark.jsonl")
    fields = {"phase", "gpus", "redundant_experts", "microbatches", "draft_tokens", "batch_per_gpu", "tokens_per_gpu"}
    rows = pl.DataFrame([pool.model_dump(include=fields) | {"input_len": 4383} for pool in plan.pools])
    usual, pulled = (moeplan.estimate(rows, calibration=profile)["tok_s_per_gpu"] for profile in (None, "moeplan-out"))
    assert (pulled / usual).to_list() == pytest.approx([pace, pace], rel=0.1)


def test_clients_that_only_wait_take_no_room_from_the_cache(estimated):
    full, far_past = estimated([8192, 65_536], input_len=200, output_len=8000)
    assert far_past["output_tok_s"] == pytest.approx(full["output_tok_s"], rel=0.15)
