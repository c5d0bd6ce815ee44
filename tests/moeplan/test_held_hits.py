"""A plan counts only on the cache hits that its caches can hold."""

import polars as pl
import pytest

import moeplan
from moeplan.launch.benchmark.fleet import fleet_run
from moeplan.report import plan_report
from studies.front import front

pytestmark = pytest.mark.usefixtures("without_fronts")
# Each prefill instance is one GPU, which has room for about 35 of these prompts.
TRAFFIC = {"input_len": 8000, "output_len": 2000, "cache_hit": 0.9, "host_cache_gib": 0}
PINS = ["prefill.gpus=1", "decode.gpus=2"]
SMALL_CACHE = {"model": "qwen3-30b-a3b", "gpu": "h100", "slo": "20tps", "search": "exhaustive", "pin": PINS} | TRAFFIC


def plan(**options):
    return moeplan.optimize(moeplan.Problem(**SMALL_CACHE | options))


def running_requests(planned, rate):
    return rate * planned.workload.output_len * planned.tpot_ms / 1e3


def assert_holds_its_hits(planned, rate):
    assert running_requests(planned, rate) * planned.workload.cache_hit <= 1.03 * planned.prefix_cache.prompts


@pytest.fixture(scope="module")
def short():
    return plan(gpus=8)


def test_a_plan_has_the_hits_that_its_cache_holds(short):
    assert short.prefix_cache.hit == short.workload.cache_hit < 0.5
    assert short.prefix_cache.ceiling == short.problem.cache_hit == 0.9
    assert_holds_its_hits(short, short.requests_per_s)
    assert "--conversations 1" in plan_report(short)


def test_it_is_as_good_as_a_plan_that_was_asked_for_those_hits(short):
    asked = plan(gpus=8, cache_hit=short.workload.cache_hit, conversations=1)
    assert short.tok_s == pytest.approx(asked.tok_s, rel=0.02)


def test_replay_sends_the_hits_that_the_plan_got(short):
    replayed = moeplan.replay(short, requests=2000, search=False)
    assert replayed.cache_hit == pytest.approx(short.workload.cache_hit, abs=1e-3)
    assert replayed.saturated_rate == pytest.approx(short.requests_per_s, rel=0.03)


def test_prompts_that_share_one_prefix_keep_their_hits():
    shared = plan(gpus=8, conversations=1)
    assert shared.workload.cache_hit == 0.9
    assert not shared.prefix_cache.is_short


def test_a_cache_that_is_large_enough_changes_nothing():
    ample, shared = (plan(gpus=8, host_cache_gib=1700, conversations=count) for count in (None, 1))
    assert (ample.workload.cache_hit, ample.pools) == (0.9, shared.pools)


def test_a_slower_point_of_the_front_has_only_the_hits_that_it_holds(monkeypatch):
    monkeypatch.setattr("moeplan.api.assemble.front", front)
    fast = plan(gpus=8, slo="100tps", host_cache_gib=500, pin=[*PINS, "prefill.instances=1"])
    slowest = moeplan.pick(fast, 0)
    assert slowest.workload.cache_hit < fast.workload.cache_hit == 0.9
    assert fast.points[0].pools[0].utilization == pytest.approx(slowest.pools[0].utilization, rel=0.05)


def test_the_default_hit_rate_must_fit_too():
    planned = plan(gpus=8, input_len=None, output_len=None, cache_hit=None)
    assert planned.workload.cache_hit < planned.problem.cache_hit - 0.05
    assert_holds_its_hits(planned, planned.requests_per_s)


def test_a_demand_is_served_with_the_hits_that_fit():
    assert_holds_its_hits(plan(demand=10), rate=10)


@pytest.mark.parametrize("ttft_ms", [500, 2000])
def test_the_first_token_is_in_time_with_the_hits_that_fit(ttft_ms):
    pins = ["prefill.gpus=32", "prefill.dp=32", "prefill.redundant_experts=0", "decode.gpus=40", "decode.dp=40"]
    pins += ["decode.redundant_experts=24"]
    planned = plan(
        model="deepseek-v3", gpu="gb200", gpus=72, pin=pins, input_len=30_000, cache_hit=0.95, ttft=f"{ttft_ms}ms"
    )
    assert planned.workload.cache_hit < 0.95
    assert planned.ttft_ms <= ttft_ms
    assert_holds_its_hits(planned, planned.requests_per_s)


def test_a_fleet_that_is_picked_keeps_its_hits(short):
    picked = moeplan.pick(short, "peak")
    assert picked.tok_s == pytest.approx(short.shortlist[0].tok_s, rel=0.02)


def test_too_few_conversations_for_the_rate_become_as_many_as_it_takes():
    planned = plan(gpus=8, conversations=5)
    live = planned.prefix_cache.conversations
    assert live == pytest.approx(running_requests(planned, planned.requests_per_s), rel=0.1)
    assert planned.workload.cache_hit == pytest.approx(0.9 * planned.prefix_cache.prompts / live, rel=0.05)
    assert fleet_run(planned).clients * fleet_run(planned).client_prefixes == pytest.approx(live, rel=0.05)
    assert moeplan.replay(planned, requests=2000, search=False).cache_hit < 0.5


def test_a_schedule_pays_for_the_hits_that_do_not_fit():
    day = pl.DataFrame({"start_s": [0, 3600], "requests_per_s": [20, 40]})
    short, shared = (moeplan.schedule(day, **SMALL_CACHE, headroom=0, conversations=count) for count in (None, 1))
    assert short.gpu_hours > shared.gpu_hours
