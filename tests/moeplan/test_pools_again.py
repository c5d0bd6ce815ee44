"""Every pool of a plan comes out of `estimate` at the plan's figures."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import moeplan
from costmodel.layout import FIELDS

FIGURES = ("tok_s_per_gpu", "tpot_ms", "ttft_ms", "imbalance")
SMALL = {"slo": "10tps", "model": "qwen3-30b-a3b", "gpu": "h200", "gpus": 16}
LONG = {"slo": "10tps", "gpu": "h200", "gpus": 32, "input_len": 100_000, "output_len": 1000, "cache_hit": 0.5}
CACHED = SMALL | {"pin": "aggregated.gpus=1", "input_len": 30_000, "output_len": 10, "cache_hit": 0.999}
PROBLEMS = {
    "cache hits": SMALL | {"mode": "aggregated", "input_len": 20_000, "output_len": 100, "cache_hit": 0.95},
    "host cache": CACHED,
    "no host cache": CACHED | {"host_cache_gib": 0},
    "wide": {"slo": "20tps", "gpus": 112, "acceptance": 0.6, "pin": ["prefill.ep=32", "decode.ep=80"]},
    "blackwell": SMALL | {"gpu": "b200", "engine": "trtllm", "mode": "disaggregated"},
    "draft model": SMALL | {"draft_model": "me/eagle", "pin": ["aggregated.draft_tokens=2"]},
    "split prefill": LONG | {"model": "deepseek-v3.2", "pin": ["prefill.pp=2", "prefill.cp=8"]},
    "split aggregated": LONG | {"engine": "vllm", "pin": ["aggregated.pp=2", "aggregated.cp=4"]},
}
pytestmark = pytest.mark.usefixtures("without_fronts")


def assert_met(plan, scores, knows_context=True):
    """Without the plan, `estimate` knows of no context limit, and counts no memory for one."""
    for pool, score in zip(plan.pools, scores, strict=True):
        assert [score[name] or 0 for name in FIGURES] == pytest.approx([getattr(pool, name) or 0 for name in FIGURES])
        assert score["fits"]
        assert -1e-6 <= pool.memory_gib - score["memory_gib"] <= (1e-6 if knows_context else 0.1)


@pytest.mark.parametrize("name", PROBLEMS)
def test_from_the_plan_and_from_its_fields_as_options_or_columns(cli, name):
    plan = moeplan.optimize(moeplan.Problem(**PROBLEMS[name]))
    shared = plan.problem.model_dump(include={"model", "draft_model", "gpu", "engine", "kv_dtype", "host_cache_gib"})
    shared |= plan.workload.model_dump(include={"input_len", "output_len", "cache_hit"})
    rows = [shared | pool.model_dump(include={"phase", "accept_length", "packing", *FIELDS}) for pool in plan.pools]
    flags = [[f"--{key.replace('_', '-')}={value}" for key, value in row.items() if value is not None] for row in rows]
    assert_met(plan, moeplan.estimate(plan).to_dicts())
    assert_met(plan, moeplan.estimate(pl.DataFrame(rows)).to_dicts(), knows_context=False)
    assert_met(
        plan, [json.loads(cli("estimate", *pool_flags, "--json").stdout) for pool_flags in flags], knows_context=False
    )


def test_with_hits_that_follow_from_capacity():
    plan = moeplan.optimize(moeplan.Problem(**CACHED | {"cache_hit": 0.9, "conversations": 3000}))
    assert plan.workload.cache_hit < 0.9
    assert_met(plan, moeplan.estimate(plan).to_dicts())


def test_with_a_trace_and_recorded_loads_and_at_another_batch(cli):
    rng = np.random.default_rng(0)
    lengths = {name: rng.integers(10, 9000, 200) for name in ("Request tokens", "Response tokens")}
    pl.DataFrame({"Timestamp": np.arange(200), **lengths}).write_csv("trace.csv")
    np.save("loads.npy", rng.lognormal(sigma=2, size=(48, 128)))
    plan = moeplan.optimize(moeplan.Problem(**SMALL, trace="trace.csv", loads="loads.npy", pin="decode.ep=8"))
    plan.save("plan")
    assert_met(plan, json.loads(cli("estimate", "--plan", "plan", "--json").stdout)["rows"])
    assert "Pool prefill" in cli("estimate", "--plan", "plan").stdout

    decode = next(pool for pool in plan.pools if pool.phase == "decode")
    half = ("--phase", "decode", "--batch-per-gpu", decode.batch_per_gpu / 2)
    [row] = json.loads(cli("estimate", "--plan", "plan", *half, "--json").stdout)["rows"]
    assert decode.tpot_ms / 2 < row["tpot_ms"] < decode.tpot_ms
    assert "drop --ep" in cli("estimate", "--plan", "plan", "--ep", 4, status=2).stderr
    assert "no aggregated pool" in cli("estimate", "--plan", "plan", "--phase", "aggregated", status=2).stderr


@pytest.mark.parametrize("edit", [{"tokens_per_gpu": None}, {"attention_tp": 4096}, {"packing": 0}])
def test_a_pool_that_was_edited_past_sense_is_refused(edit):
    plan = moeplan.load_plan(Path(__file__).parents[1] / "samples" / "plan-v1")
    with pytest.raises(moeplan.InputError, match=next(iter(edit))):
        moeplan.estimate(plan.replace(pools=[pool.replace(**edit) for pool in plan.pools]))


def test_two_cached_prefixes_are_refused(cli):
    prefill = ("estimate", "--phase", "prefill", "--gpus", 32, "--input-len", 4000, "--context", 1000)
    assert cli(*prefill, "--cache-hit", 0.25).stdout == cli(*prefill).stdout
    assert "Drop one" in cli(*prefill, "--cache-hit", 0.5, status=2).stderr
