"""What a plan says of the changes that only its user can make."""

import polars as pl
import pytest

import moeplan
from moeplan.api.advice import CONTENDING
from moeplan.api.advice import advice as advice_for
from moeplan.api.optimize import swept
from moeplan.documents import tasks

SMALL = {"model": "qwen3-30b-a3b", "gpu": "h200", "slo": "50tps", "input_len": 16_000, "mode": "aggregated"}


@pytest.fixture(autouse=True)
def without_the_front(monkeypatch):
    monkeypatch.setattr("moeplan.api.assemble.front", lambda *_: [])


def advice_of(**options):
    return {advice.options: advice for advice in moeplan.optimize(moeplan.Problem(**SMALL | options)).advice}


def test_following_the_advice_gives_what_it_says(cli):
    plan = moeplan.optimize(moeplan.Problem(**SMALL, gpus=2))
    plan.save("plan")
    assert {"--kv-dtype fp8", "--expert-dtype fp8", "--slo 45tps"} <= {advice.options for advice in plan.advice}
    assert [advice.gain for advice in plan.advice] == sorted((advice.gain for advice in plan.advice), reverse=True)
    assert plan.problem.kv_dtype == "bf16" and "quality" in advice_of(gpus=2)["--kv-dtype fp8"].note
    for advice in plan.advice:
        cli("optimize", "--config", "plan", *advice.options.split(), "--out", "next")
        assert moeplan.load_plan("next").tok_s == pytest.approx(advice.tok_s, rel=0.02), advice.options
        assert advice.tok_s == pytest.approx((1 + advice.gain) * plan.tok_s)


def test_leaving_out_a_far_slower_mode_changes_no_advice(monkeypatch):
    problem = moeplan.Problem(slo="20tps", gpus=128)
    plan = moeplan.optimize(problem)
    assert plan.mode_tok_s["aggregated"] < CONTENDING * plan.tok_s
    monkeypatch.setattr("moeplan.api.advice.CONTENDING", 0)
    assert moeplan.optimize(problem).advice == plan.advice != []


def test_a_node_is_advised_only_where_instances_make_it_unusual():
    pairs = {"pin": ["aggregated.gpus=16"], "slo": "20tps"}
    assert advice_of(nodes=3, **pairs)["--nodes 4"].gain == pytest.approx(1)
    assert advice_of(nodes=3, **pairs)["--nodes 2"].gain == pytest.approx(0)
    assert not [options for options in advice_of(nodes=3, pin=["aggregated.gpus=2"]) if "nodes" in options]


def test_under_a_tail_slo_the_advice_is_for_the_mode_that_replay_chose():
    problem = moeplan.Problem(model="qwen3-30b-a3b", gpu="h200", slo="20tps", gpus=4, input_len=8000, output_len=200)
    search, goal = swept(problem.replace(attain=0.99)).search, tasks.goal(problem)
    for mode in ("aggregated", "disaggregated"):
        found = advice_for(problem.replace(attain=0.99).resolved(), search, goal, mode, 1.0)
        alone = moeplan.optimize(problem.replace(mode=mode)).advice
        expected = {entry.options: entry.gain for entry in alone if not entry.options.startswith("--gpus")}
        assert {entry.options: entry.gain for entry in found} == pytest.approx(expected, abs=0.01)


def test_a_slow_cluster_is_not_told_to_change_its_engine():
    rows = pl.DataFrame(
        {"model": "qwen3-30b-a3b", "gpu": "h200", "phase": "aggregated", "gpus": 1, "batch_per_gpu": [4, 16]}
    )
    slow = moeplan.calibrate(rows.with_columns(1.4 * moeplan.estimate(rows)["tpot_ms"]))
    before, after = (
        advice_of(gpus=1, slo="none", calibration=profile).get("--engine vllm") for profile in (None, slow)
    )
    assert (after.gain if after else 0) < (before.gain if before else 0) + 0.1
