"""Prompts that repeat: the prefix cache, through the whole product."""

import json

import numpy as np
import pytest

from costmodel.errors import InputError, InputWarning
from moeplan import Problem, export, optimize
from moeplan.api.replay import replay
from moeplan.launch.deployment import ExportedDeployment
from moeplan.report import plan_report

AGENTS = {"model": "kimi-k2.5", "gpu": "gb200", "nodes": 12, "slo": "20tps", "search": "exhaustive"}
AGENTS |= {"input_len": 60_000, "output_len": 500, "cache_hit": 0.9}
pytestmark = pytest.mark.usefixtures("without_fronts")


def plan(**options):
    return optimize(Problem(**options))


@pytest.fixture(scope="module")
def by_conversations():
    return {count: plan(**AGENTS, conversations=count, mode="disaggregated") for count in (100, 3000)}


def test_hits_follow_from_capacity(by_conversations):
    ample, short = (planned.prefix_cache for planned in by_conversations.values())
    assert ample.hit == pytest.approx(0.9)
    assert short.hit == pytest.approx(0.9 * short.prompts / 3000, abs=0.02)
    assert short.hit < 0.6
    assert by_conversations[3000].tok_s < 0.7 * by_conversations[100].tok_s
    assert ample.cold_ttft_ms > 2 * by_conversations[100].ttft_ms


@pytest.mark.parametrize("count", [100, 3000])
def test_replay_finds_the_plans_hits(by_conversations, count):
    planned = by_conversations[count]
    assert replay(planned, requests=20_000, search=False).cache_hit == pytest.approx(planned.prefix_cache.hit, abs=0.03)


def test_replay_has_fewer_hits_with_fewer_caches(by_conversations):
    planned = by_conversations[3000]
    fewer = planned.replace(pools=[p.replace(instances=1) if p.phase == "prefill" else p for p in planned.pools])
    assert replay(fewer, requests=20_000, rate=0.01, search=False).cache_hit < planned.prefix_cache.hit - 0.1


def test_a_cold_prompt_that_misses_the_slo_is_named(by_conversations):
    planned = by_conversations[100]
    for factor, named in (0.9, True), (1.1, False):
        limited = planned.replace(
            problem=planned.problem.replace(ttft=f"{factor * planned.prefix_cache.cold_ttft_ms}ms")
        )
        assert ("over the SLO" in plan_report(limited)) == named


def test_a_cold_prompt_is_no_faster_than_the_mean_one():
    planned = plan(slo="20tps", gpus=64, search="exhaustive", mode="disaggregated")
    assert planned.prefix_cache.cold_ttft_ms >= planned.ttft_ms - 1e-6


def test_the_report_draws_the_curve(by_conversations):
    assert "Cache hits against capacity" in plan_report(by_conversations[3000])


def test_attention_tp_keeps_copies_of_a_latent_cache():
    def gib_per_gpu(tp):
        planned = plan(
            slo="20tps", gpus=64, host_cache_gib=800, pin=[f"prefill.attention_tp={tp}"], search="exhaustive"
        )
        return planned.prefix_cache.capacity_gib / sum(
            p.gpus * p.instances for p in planned.pools if p.phase == "prefill"
        )

    assert gib_per_gpu(1) == pytest.approx(100, rel=0.03)  # less the draft layer's
    assert gib_per_gpu(4) == pytest.approx(25, rel=0.03)


def test_a_traces_hits_follow_from_its_block_ids(tmp_path):
    def block_ids(request, conversation):
        shared = range(12 * conversation, 12 * conversation + 12)
        unique = range(10**6 + 4 * request, 10**6 + 4 * request + 4)
        return [*shared, *unique]

    rng = np.random.default_rng(0)
    path = tmp_path / "trace.jsonl"
    rows = [
        {"timestamp": 500 * i, "input_length": 8192, "output_length": 100, "hash_ids": block_ids(i, conversation)}
        for i, conversation in enumerate(rng.integers(300, size=3000).tolist())
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    options = {"slo": "20tps", "gpus": 64, "trace": path, "search": "exhaustive", "mode": "disaggregated"}
    ample, short = (plan(**options, host_cache_gib=gib) for gib in (50_000, 0))
    assert ample.prefix_cache.hit == pytest.approx(0.75 * 0.9, abs=0.01)
    assert short.prefix_cache.hit < 0.4
    assert not short.prefix_cache.is_short
    for planned in (ample, short):
        found = replay(planned, scale_trace="rate", search=False).cache_hit
        assert found == pytest.approx(planned.prefix_cache.hit, abs=0.03)


@pytest.mark.parametrize(
    ("options", "fix"), [({"input_len": 8000}, "needs --cache-hit"), ({"trace": "trace.jsonl"}, "drop --conversations")]
)
def test_conversations_need_the_share_that_repeats(options, fix):
    with pytest.raises(InputError, match=fix):
        Problem(slo="20tps", gpus=64, conversations=10, **options)


CHATS = {"model": "kimi-k2.5", "gpu": "gb200", "slo": "30tps", "ttft": "10s", "search": "exhaustive"}
CHATS |= {"input_len": 100_000, "output_len": 1000, "conversations": 1000, "cache_hit": 0.95}


def test_what_survives_is_what_a_fleet_without_that_instance_gives():
    pins = ["aggregated.gpus=8", "aggregated.attention_tp=8", "aggregated.cp=8", "aggregated.ep=2"]
    surviving = plan(**CHATS, nodes=18, survive=1, pin=pins).surviving_tok_s
    assert surviving == pytest.approx(plan(**CHATS, nodes=16, pin=pins).tok_s, rel=0.01)


def test_more_nodes_and_fewer_pins_give_no_less_when_the_cache_is_short():
    outputs = [plan(**CHATS, nodes=nodes, pin=["prefill.pp=1"]).tok_s for nodes in (9, 10, 11)]
    assert outputs == sorted(outputs)
    free, pinned = (plan(**CHATS, nodes=10, mode="aggregated", pin=pins).tok_s for pins in ([], ["aggregated.cp=1"]))
    assert free >= 0.995 * pinned


def test_a_host_cache_that_is_not_turned_on_costs_nothing():
    options = {"model": "qwen3-235b-a22b-fp8", "gpu": "h200", "gpus": 64, "slo": "20tps", "mode": "disaggregated"}
    options |= {"input_len": 30_000, "output_len": 100, "cache_hit": 0.995, "search": "exhaustive"}
    small, none = (plan(**options, host_cache_gib=gib) for gib in (8, 0))
    assert (small.tok_s, small.ttft_ms) == (none.tok_s, none.ttft_ms)


def test_each_mode_and_each_objective_has_its_own_hit_rate():
    options = CHATS | {"nodes": 16, "draft_model": "/models/eagle"}
    planned = plan(**options)
    assert planned.mode_tok_s["aggregated"] == pytest.approx(plan(**options, mode="aggregated").tok_s, rel=0.01)
    assert planned.shortlist[0].tok_s == pytest.approx(plan(**options, prefer="peak").tok_s, rel=0.01)


def test_more_host_memory_than_a_usual_node_has_is_doubted():
    with pytest.warns(InputWarning, match="usual h800 node"):
        plan(slo="20tps", gpus=1, model="qwen3-30b-a3b", host_cache_gib=4000)


def test_vllm_keeps_one_copy_of_a_latent_cache_in_the_host():
    options = {"slo": "20tps", "gpus": 64, "gpu": "h200", "host_cache_gib": 800, "search": "exhaustive"}
    planned = plan(**options, engine="vllm", pin=["aggregated.attention_tp=8"])
    assert planned.prefix_cache.capacity_gib == pytest.approx(
        8 * 800 * 4383 / (4383 + 1210), rel=0.03
    )  # less the answers
    assert {pool.host_gib_per_gpu for pool in planned.pools} == {100}


REPEATS = {"slo": "30tps", "gpu": "h200", "output_len": 500, "cache_hit": 0.95, "search": "exhaustive"}


def test_the_survivors_get_the_cache_that_the_plan_counts_on():
    planned = plan(**REPEATS, input_len=8000, conversations=2000, gpus=48, host_cache_gib=0, survive=1)
    prefilling = [service for service in ExportedDeployment.of(planned).services if service.role.prefills]
    assert [service.shares.spare_for_prefixes for service in prefilling] == [1.0]


def test_an_export_leaves_out_a_host_cache_that_the_version_lacks(tmp_path):
    planned = plan(**REPEATS, input_len=30_000, model="gpt-oss-120b", gpus=16, conversations=4000)
    for version, has_it in ("1.0", True), ("0.5.10", False):
        export(planned, engine_version=version).save(tmp_path / version)
        scripts = (tmp_path / version).rglob("*.sh")
        assert any("--enable-hierarchical-cache" in path.read_text() for path in scripts) == has_it
