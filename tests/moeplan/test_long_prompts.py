"""Long prompts, pipelines and context parallelism, through the whole product."""

import json
import re

import numpy as np
import pytest

from costmodel.errors import Infeasible, InputError, InputWarning
from moeplan import Problem, optimize
from moeplan.api.replay import replay
from moeplan.report import plan_report

LONG = {"slo": "30tps", "ttft": "10s", "gpus": 128, "gpu": "h200", "input_len": 128_000, "output_len": 1000}
pytestmark = pytest.mark.usefixtures("without_fronts")


def plan(**options):
    return optimize(Problem(**options))


def test_long_prompts_are_split_and_replay_agrees():
    split = plan(**LONG, prefer="dependable")
    plain = plan(**LONG, pin=[f"{phase}.{name}=1" for phase in ("prefill", "decode") for name in ("pp", "cp")])
    assert all(pool.pp * pool.cp > 1 for pool in split.pools if pool.phase == "prefill")
    assert split.tok_s > 1.1 * plain.tok_s
    assert replay(split, requests=5000, search=False).saturated_rate == pytest.approx(split.requests_per_s, rel=0.07)


def test_a_lone_prompt_takes_as_long_in_the_plan_the_timeline_and_replay():
    planned = plan(
        **LONG | {"ttft": "20s"}, pin=["prefill.pp=4", "prefill.gpus=32", "prefill.dp=1"], search="exhaustive"
    )
    stages = planned.explanation.pools[0].pipeline
    assert sum(stages.layers) == 61
    assert stages.start_ms[-1][-1] + stages.length_ms[-1][-1] == pytest.approx(planned.ttft_ms, rel=0.1)
    assert replay(planned, requests=200, rate=1e-3, search=False).ttft_ms.p50 == pytest.approx(
        planned.ttft_ms, rel=0.05
    )
    assert "One prompt through the pipeline" in plan_report(planned)


def test_the_longest_request_must_fit():
    options = {"slo": "20tps", "gpus": 16, "model": "qwen3-235b-a22b-fp8", "search": "exhaustive"}
    with pytest.warns(InputWarning, match="longer context"):
        planned = plan(**options, max_context=1_000_000)
    assert planned.workload.longest == 1_000_000
    assert all(pool.attention_tp * pool.pp > 1 for pool in planned.pools)  # 179 GiB of cache
    with pytest.raises(InputError, match="less than the mean request"):
        plan(**options, max_context=4000)


def test_a_draft_model_is_for_a_model_without_mtp():
    options = {"model": "kimi-k2.5", "gpu": "b200", "gpus": 16, "slo": "80tps", "search": "exhaustive"}
    drafted = plan(**options, draft_model="org/eagle3")
    assert drafted.tok_s > plan(**options).tok_s
    assert any("assumed; set --acceptance" in note for note in drafted.assumptions)
    with pytest.raises(InputError, match="own MTP layer"):
        plan(slo="20tps", gpus=64, draft_model="org/eagle3")


def test_no_ttft_under_the_shortest_that_is_named_has_a_plan():
    options = LONG | {"engine": "vllm", "input_len": 64_000, "mode": "disaggregated", "search": "exhaustive"}
    with pytest.raises(Infeasible, match="shortest reachable TTFT") as refusal:
        plan(**options | {"ttft": "100ms"})
    shortest_ms = float(re.search(r"TTFT is ([\d.]+) ms", str(refusal.value))[1])
    with pytest.raises(Infeasible):
        plan(**options | {"ttft": f"{0.98 * shortest_ms}ms"})


@pytest.mark.filterwarnings("ignore::costmodel.errors.InputWarning")
def test_the_first_token_waits_for_a_slow_receiver():
    options = {"model": "qwen3-235b-a22b-fp8", "gpu": "h200", "gpus": 32, "slo": "20tps", "mode": "disaggregated"}
    options |= {"input_len": 100_000, "output_len": 1000, "cache_hit": 0.98, "conversations": 1}
    one_nic_ms = 100_000 * 94 * 4 * 128 * 2 * 2 / 50e6
    one_nic = ["decode.attention_tp=1"]
    slow = plan(**options, pin=[*one_nic, "prefill.attention_tp=4", "prefill.tokens_per_gpu=512"])
    assert slow.ttft_ms > replay(slow, requests=200, rate=0.01, search=False).ttft_ms.p50 > one_nic_ms
    assert plan(**options, ttft="400ms").ttft_ms <= 400
    with pytest.raises(Infeasible, match=r"Drop --pin decode\.attention_tp"):
        plan(**options, ttft="400ms", pin=one_nic)


def write_trace(path, prompts):
    rows = ({"timestamp": 100 * i, "input_length": int(n), "output_length": 200} for i, n in enumerate(prompts))
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.filterwarnings("ignore::costmodel.errors.InputWarning")
def test_replay_refuses_what_is_longer_than_the_promised_context(tmp_path):
    trace = write_trace(tmp_path / "trace.jsonl", [1000, 1000, 1000, 1000, 20_000] * 100)
    planned = plan(slo="20tps", gpu="h200", gpus=16, trace=trace, max_context=8192)
    assert replay(planned, trace=trace, search=False).completed == 400


@pytest.mark.filterwarnings("ignore::costmodel.errors.InputWarning")
def test_aggregated_ranks_wait_for_the_longest_prompt_as_in_replay(tmp_path):
    trace = write_trace(tmp_path / "trace.jsonl", 10 + np.random.default_rng(0).exponential(4000, 4000))
    planned = plan(slo="5tps", gpu="h200", gpus=8, trace=trace, pin=["aggregated.attention_tp=1", "aggregated.pp=1"])
    assert replay(planned, search=False).saturated_rate == pytest.approx(planned.requests_per_s, rel=0.1)


@pytest.mark.filterwarnings("ignore::costmodel.errors.InputWarning")
def test_ranks_at_different_chunks_of_equal_prompts_wait_for_the_deepest():
    pins = ["prefill.attention_tp=1", "prefill.pp=1", "prefill.cp=1", "prefill.gpus=16"]
    planned = plan(**LONG | {"gpus": 48, "ttft": None, "input_len": 64_000}, pin=pins, search="exhaustive")
    overloaded = replay(planned, rate=3 * planned.requests_per_s, requests=20_000, search=False)
    assert overloaded.tok_s == pytest.approx(planned.tok_s, rel=0.1)
    assert overloaded.saturated_rate == pytest.approx(planned.requests_per_s, rel=0.05)


@pytest.mark.filterwarnings("ignore::costmodel.errors.InputWarning")
def test_two_ranks_are_at_any_distance_in_their_prompts_equally_often():
    pins = ["prefill.attention_tp=4", "prefill.pp=1", "prefill.cp=1", "prefill.gpus=8", "prefill.instances=1"]
    planned = plan(model="qwen3-235b-a22b-fp8", slo="none", gpus=16, input_len=64_000, output_len=200, pin=pins)
    assert replay(planned, requests=100, search=False).saturated_rate == pytest.approx(
        planned.requests_per_s, rel=0.015
    )


def test_a_pipeline_may_have_any_number_of_stages():
    options = LONG | {"gpus": 64, "ttft": "6s", "search": "exhaustive"}
    assert plan(**options).tok_s >= plan(**options, pin=["prefill.pp=3"]).tok_s
