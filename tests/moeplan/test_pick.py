from pathlib import Path

import pytest

import moeplan

SMALL = {"model": "gpt-oss-120b", "gpu": "h100", "slo": "20tps", "max_instance_gpus": 8}
MIXED = Path(__file__).parents[1] / "samples/plan-v1-mixed"


@pytest.fixture(scope="module")
def plan():
    return moeplan.optimize(moeplan.Problem(**SMALL, gpus=32))


def fleet(pools):
    fields = "phase", "instances", "gpus", "ep", "attention_tp", "batch_per_gpu", "tokens_per_gpu", "redundant_experts"
    return [[getattr(pool, name) for name in fields] for pool in pools]


@pytest.mark.parametrize("number", [0, 5, -1])
def test_a_point_of_the_front_becomes_a_plan_of_that_fleet(plan, number):
    point = plan.points[number]
    picked = moeplan.pick(plan, number % len(plan.points))
    assert fleet(picked.pools) == fleet(point.pools)
    assert (picked.tok_s, picked.tok_s_per_user) == pytest.approx((point.tok_s, point.tok_s_per_user), rel=0.01)
    assert len(picked.points) == len(plan.points)


def test_a_picked_line_of_the_shortlist_can_be_exported_and_replayed(plan, cli):
    plan.save("all")
    cli("pick", "all", "peak", "--out", "peak")
    peak = plan.shortlist[0]
    picked = moeplan.load_plan("peak")
    assert fleet(picked.pools) == fleet(peak.pools) != fleet(plan.pools)
    assert (picked.tok_s, picked.node_loss.share) == pytest.approx((peak.tok_s, peak.node_loss.share))
    assert picked.shortlist == plan.shortlist
    cli("export", "peak")
    cli("replay", "peak", "--requests=1000", "--no-search")


def test_a_sized_plans_points_are_for_its_gpus_and_its_shortlist_for_its_demand():
    sized = moeplan.optimize(moeplan.Problem(**SMALL, demand=60))
    point = moeplan.pick(sized, 3)
    line = moeplan.pick(sized, "peak")
    assert fleet(point.pools) == fleet(sized.points[3].pools) and point.problem.demand is None
    assert fleet(line.pools) == fleet(sized.shortlist[0].pools) and line.sizing.attainment >= 0.9


def test_a_point_of_a_fleet_on_two_kinds_of_gpu_keeps_both_budgets():
    sized = moeplan.optimize(moeplan.Problem(slo="20tps", demand=200, gpu="h20", prefill_gpu="h200", headroom=0))
    picked = moeplan.pick(sized, 3)
    assert fleet(picked.pools) == fleet(sized.points[3].pools)
    assert picked.problem.gpus + picked.problem.prefill_gpus == sized.gpus.used


def test_a_point_has_the_hits_that_its_own_caches_hold():
    chats = {"input_len": 30_000, "output_len": 300, "cache_hit": 0.9, "conversations": 2000, "host_cache_gib": 200}
    plan = moeplan.optimize(moeplan.Problem(**SMALL, **chats, gpus=16, mode="aggregated"))
    point = moeplan.pick(plan, len(plan.points) - 1)
    assert point.tok_s == pytest.approx(plan.points[-1].tok_s, rel=0.01)
    assert point.prefix_cache.hit == pytest.approx(0.9 * point.prefix_cache.prompts / 2000, abs=0.01)
    assert abs(point.prefix_cache.hit - plan.prefix_cache.hit) > 0.02


@pytest.mark.parametrize(
    ("choice", "message"), [("peek", "Did you mean 'peak'"), ("survive", "survive"), ("99", "no point 99")]
)
def test_a_choice_that_the_plan_lacks_is_refused(plan, cli, choice, message):
    plan.save("all")
    assert message in cli("pick", "all", choice, status=2).stderr
    assert not Path("moeplan-out").exists()


def test_of_a_stored_plan_only_a_fleet_of_equal_instances_can_be_picked(cli):
    assert "mixes sizes" in cli("pick", MIXED, "peak", status=2).stderr
    cli("pick", MIXED, "dependable")
    picked = moeplan.load_plan("moeplan-out")
    stored = moeplan.load_plan(MIXED).shortlist[-1]
    assert [pool[:5] for pool in fleet(picked.pools)] == [pool[:5] for pool in fleet(stored.pools)]
    assert picked.shortlist[-1].tok_s == picked.tok_s < stored.tok_s  # its unequal TPs need staging buffers
