"""Decode with attention and experts on separate GPUs."""

import itertools

import numpy as np
import polars as pl
import pytest

import moeplan
from costmodel import catalog
from costmodel.arrays import one
from costmodel.deployment import as_run
from costmodel.operators.m_to_n import copies_per_expert_gpu
from costmodel.serving import estimate
from moeplan import Problem, optimize
from moeplan.report import plan_report
from studies.points import Point, batches

RACK = {"model": "qwen3-235b-a22b-fp8", "gpu": "gb200", "kv_dtype": "bf16"}
pytestmark = pytest.mark.usefixtures("without_fronts")


def step(attention, experts, requests, model="qwen3-235b-a22b-fp8", gpu="gb200", **options):
    """With `requests` on each attention GPU."""
    model = catalog.model(model) if isinstance(model, str) else model
    gpus = attention + experts
    fields = {"model": model, "gpu": catalog.gpu(gpu), "engine": catalog.engine("sglang"), "phase": "decode"}
    fields |= {"gpus": gpus, "expert_gpus": experts, "batch_per_gpu": requests * attention / gpus, "context": 4352}
    [batch] = batches([Point(**fields | {"kv_dtype": "bf16"} | options)], catalog.profile())
    return estimate(batch.system, as_run(batch.system, batch.instances)).step


def test_the_step_is_flat_in_the_attention_gpus_until_the_experts_bind():
    few, more, many = (step(attention, 4, 200) for attention in (4, 12, 60))
    assert one(few.time_s) == pytest.approx(0.037, rel=0.12)  # as FastAFD measured at both
    assert one(more.time_s) == pytest.approx(one(few.time_s), rel=0.03)
    assert one(many.time_s) > 1.5 * one(few.time_s)
    assert [one(result.sides_s["experts"]) > one(result.sides_s["attention"]) for result in (few, many)] == [
        False,
        True,
    ]


def test_two_microbatches_are_fastest_in_a_rack_and_need_the_fused_kernel():
    times = [one(step(28, 4, 76, "minimax-m2.5", context=8448, microbatches=m).time_s) for m in (1, 2, 3, 4)]
    assert np.argmin(times) == 1
    assert one(step(28, 4, 76, "minimax-m2.5", context=8448, a2a_library="deepep").time_s) > 1.6 * times[1]


def test_step_3_moves_256_tokens_to_each_expert_gpu():
    shape = catalog.model("deepseek-v3").replace(experts=48, top_k=3, expert_width=5120, groups=1, groups_per_token=1)
    copies = copies_per_expert_gpu(step(16, 16, 6144 / 16, shape, "h800", microbatches=3).work)
    assert one(copies) * 3 * 7168 * 8 / (0.05 / 61 / 3) == pytest.approx(161.3e9, rel=0.002)


def test_the_link_caps_the_experts_at_a_third_of_an_h800():
    ops = {op.name: op for op in step(4, 4, 2000, "deepseek-v3", "h800", balanced=True).ops}
    wire_s = sum(one(ops[name].time_s - ops[name].fixed_s) for name in ("dispatch", "combine"))
    assert one(ops["routed experts"].flops) / wire_s / 1979e12 == pytest.approx(0.33, abs=0.005)


def test_each_side_has_its_own_gpu_and_memory():
    rows = pl.DataFrame({"expert_gpu": ["h200", "h20", "h800"], "expert_gpus": [8, 8, 8]}).with_columns(
        gpus=32, gpu=pl.lit("h200"), batch_per_gpu=96, microbatches=3, context=1000
    )
    scored = moeplan.estimate(rows)
    assert scored["tok_s_per_gpu"][1] < 0.9 * scored["tok_s_per_gpu"][0]
    assert scored["fits"].to_list() == [True, True, False]  # an eighth of the experts is 76 GiB
    assert "on each expert GPU" in scored["reason"][2]
    assert scored["memory_gib"][0] < 40


@pytest.fixture(scope="module")
def plans():
    question = RACK | {"slo": "25tps", "nodes": 18, "input_len": 8192, "output_len": 8000, "search": "exhaustive"}
    return optimize(Problem(**question)), optimize(Problem(**question, attention_ffn=True))


def test_the_plan_says_by_how_much_it_wins_and_why(plans):
    ordinary, plan = plans
    split = plan.attention_ffn
    why = plan.attention_ffn.factors
    assert ordinary.attention_ffn is None
    assert split.tok_s == plan.tok_s > split.ordinary_tok_s == pytest.approx(ordinary.shortlist[0].tok_s, rel=0.01)
    assert why.batch > 1 > why.attention_share
    assert why.batch * why.speed * why.attention_share == pytest.approx(1 + split.gain, abs=0.1)
    decode = plan.pools[-1]
    assert plan.placement(decode).gpus == decode.expert_gpus == decode.ep


def test_it_loses_over_nics_and_the_ordinary_plan_stays():
    plan = optimize(Problem(slo="20tps", gpus=226, attention_ffn=True, search="exhaustive"))
    assert plan.attention_ffn.gain < 0
    assert not any(pool.expert_gpus for pool in plan.pools)


def test_replay_and_the_timeline_follow_the_plan(plans):
    plan = plans[1]
    assert moeplan.replay(plan, requests=100, rate=1e-2, search=False).saturated_rate == pytest.approx(
        plan.requests_per_s, rel=0.05
    )
    [timeline] = plan.explanation.pools[-1].timelines
    for lane in ("compute", "expert GPUs"):
        spans = sorted((s.start_us, s.start_us + s.length_us) for s in timeline.spans if s.lane == lane)
        assert all(end <= start + 0.1 for (_, end), (start, _) in itertools.pairwise(spans))
        assert 0.5 < sum(end - start for start, end in spans) / timeline.layer_us <= 1.001


def test_export_names_what_runs_it_and_writes_nothing(plans, cli, tmp_path):
    plans[1].save(tmp_path)
    assert "FastAFD" in cli("export", str(tmp_path), "--out", str(tmp_path), status=2).stderr
    assert not (tmp_path / "launch").exists()


def test_a_model_without_a_draft_layer_cannot_draft_on_expert_gpus():
    row = {"model": "qwen3-235b-a22b-fp8", "gpu": "gb200", "gpus": 32, "expert_gpus": 4, "batch_per_gpu": 32}
    rows = pl.DataFrame([row | {"context": 8192, "draft_tokens": drafts} for drafts in (0, 3)])
    assert moeplan.estimate(rows)["fits"].to_list() == [True, False]


def test_expert_gpus_are_compared_with_the_best_ordinary_plan_at_any_hit_rate():
    options = {"slo": "25tps", "gpu": "gb200", "gpus": 72, "model": "qwen3-235b-a22b-fp8", "search": "exhaustive"}
    options |= {"input_len": 32_000, "output_len": 4000, "conversations": 2500, "cache_hit": 0.97}
    plan = optimize(Problem(**options, attention_ffn=True))
    assert plan.attention_ffn.ordinary_tok_s == pytest.approx(optimize(Problem(**options)).tok_s, rel=0.01)
    assert "Twice the memory capacity" not in [other.name for other in plan.explanation.upgrades]


def test_the_gain_of_expert_gpus_is_also_given_without_cpu_overhead():
    options = {"model": "gpt-oss-120b", "gpu": "gb300", "gpus": 24, "slo": "140tps", "search": "exhaustive"}
    plan = optimize(Problem(**options, input_len=1000, output_len=1000, attention_ffn=True))
    assert plan.attention_ffn.ordinary_ahead_tok_s > 2 * plan.attention_ffn.ordinary_tok_s
    assert "CPU overhead" in plan_report(plan)
