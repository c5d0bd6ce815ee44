from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from costmodel import catalog
from costmodel.delivery import predict
from costmodel.serving import estimate, prompt_wave
from moeplan import Problem, optimize
from moeplan.documents import tasks
from optimizer.search import Search
from studies.explain.alternatives import UPGRADES, Alternatives
from studies.explain.explanation import Explanation, explain
from studies.pools import describe

SMALL = {"model": "qwen3-30b-a3b", "max_instance_gpus": 16}
PROBLEMS = {
    "disaggregated": {"gpus": 96, "max_instance_gpus": 32, "mode": "disaggregated"},
    "overlapped": {
        "gpus": 64,
        "pin": ["prefill.ep=32", "decode.ep=32", "prefill.microbatches=2", "decode.microbatches=2"],
    },
    "aggregated": {"gpus": 8, "gpu": "h200", "mode": "aggregated"},
    "one GPU": SMALL | {"gpus": 1},
    "EP1": SMALL | {"gpus": 8, "pin": ["aggregated.ep=1", "aggregated.gpus=2"]},
    "two kinds of GPU": SMALL | {"gpus": 8, "gpu": "h20", "prefill_gpu": "h100", "prefill_gpus": 4, "engine": "vllm"},
    "huge": SMALL | {"gpus": 100_000},
}


def solved(options):
    problem = Problem(slo="20tps", prefer="peak", **options).resolved()
    task = tasks.task(problem, None)
    return task, Search.start(task), tasks.goal(problem)


@cache
def explained(name):
    task, search, goal = solved(PROBLEMS[name])
    fleet = search.best(goal).fleet
    delivery = predict(fleet.deployment, task.traffic)
    [pools] = describe([fleet], [delivery])
    alternatives = Alternatives(search.only(lambda way: way.mode == fleet.mode), goal, fleet, delivery.tok_s)
    return task, delivery, pools, explain(fleet, pools, delivery.workload, alternatives)


@pytest.fixture(params=PROBLEMS)
def case(request):
    return explained(request.param)


def test_it_is_small_and_survives_json(case):
    *_, pools, explanation = case
    text = explanation.model_dump_json()
    assert Explanation.model_validate_json(text) == explanation
    assert len(text) < 5000 + 8000 * len(pools)


def test_the_breakdown_adds_up_to_the_pool(case):
    *_, pools, explanation = case
    for pool, why in zip(pools, explanation.pools, strict=True):
        assert sum(why.breakdown.memory_gib.values()) == pytest.approx(pool.memory_gib, rel=1e-3)
        assert sum(why.breakdown.causes_ms.values()) == pytest.approx(why.breakdown.step_ms, rel=1e-3)
        if pool.phase == "decode":
            assert why.breakdown.step_ms / pool.accept_length == pytest.approx(pool.tpot_ms, rel=1e-3)


def test_a_timeline_holds_every_stage_of_every_microbatch_within_the_models_layer(case):
    task, _, pools, explanation = case
    for pool, why in zip(pools, explanation.pools, strict=True):
        step = estimate(task.systems[pool.phase], pool.candidate(task.traffic.workload)).step
        timeline = why.timelines[0]
        assert timeline.layer_us == pytest.approx((step.moe_layer_s * step.calibrated).item() * 1e6, rel=1e-4)
        for microbatch in range(pool.microbatches):
            for stage in ("qkv", "attention", "shared", "dispatch", "experts", "combine", "reduce"):
                drawn = sum(s.length_us for s in timeline.spans if (s.stage, s.microbatch) == (stage, microbatch))
                assert drawn == pytest.approx(np.sum(step.stage_s[stage] * step.calibrated) * 1e6, rel=1e-3)


def test_a_lane_does_one_thing_at_a_time_and_overlap_is_between_microbatches(case):
    for timeline in (timeline for why in case[-1].pools for timeline in why.timelines):
        slack = timeline.layer_us * 1e-3
        assert max(s.start_us + s.length_us for s in timeline.spans) <= timeline.layer_us + slack
        assert all((s.lane == "all-to-all") == (s.stage in ("dispatch", "combine")) for s in timeline.spans)
        for lane in {s.lane for s in timeline.spans}:
            spans = [s for s in timeline.spans if s.lane == lane]
            assert all(a.start_us + a.length_us <= b.start_us + slack for a, b in pairwise(spans))
        for sent in (s for s in timeline.spans if s.lane == "all-to-all" and timeline.microbatches > 1):
            computing = [
                s for s in timeline.spans if s.microbatch == sent.microbatch and s.stage in ("attention", "experts")
            ]
            assert all(
                min(s.start_us + s.length_us, sent.start_us + sent.length_us) <= max(s.start_us, sent.start_us) + slack
                for s in computing
            )


def test_an_aggregated_pool_shows_the_prefill_layer_behind_its_first_token():
    task, _, pools, explanation = explained("aggregated")
    decode, prefill = explanation.pools[0].timelines
    assert (decode.prefill, prefill.prefill) == (False, True)
    system = task.systems["aggregated"]
    pass_ms = pools[0].ttft_ms / prompt_wave(system, pools[0].candidate(task.traffic.workload)).passes.item()
    assert pass_ms / 2 < prefill.layer_us * system.model.moe_layers / 1e3 < pass_ms


def test_the_busiest_gpu_is_the_placements_imbalance(case):
    *_, pools, explanation = case
    for pool, why in zip(pools, explanation.pools, strict=True):
        before, after = why.balance.before, why.balance.after
        assert len(before) == len(after) == pool.ep
        assert [np.mean(before), np.mean(after)] == pytest.approx([1, 1], abs=1e-3)
        assert after[0] == pytest.approx(pool.packing, abs=0.006)
        assert after[0] <= before[0]


def test_the_checkpoint_order_is_less_even_than_the_placement():
    prefill, *_, decode = explained("overlapped")[-1].pools
    assert all(why.balance.before[0] > 1.2 * why.balance.after[0] for why in (prefill, decode))


def test_the_map_holds_the_pool_and_agrees_with_its_timeline(case):
    *_, pools, explanation = case
    for pool, why in zip(pools, explanation.pools, strict=True):
        regimes = why.regimes
        spans = why.timelines[0].spans
        assert regimes.binds[regimes.eps.index(pool.ep)][regimes.tokens.index(regimes.own_tokens)] == np.argmax(
            regimes.own_us
        )
        moved = sum(s.length_us for s in spans if s.stage in ("dispatch", "combine", "reduce"))
        assert regimes.own_us[2] == pytest.approx(moved / pool.microbatches, rel=1e-3)


def test_one_gpu_waits_for_weights_at_few_tokens_and_never_for_a_link():
    alone = explained("one GPU")[-1].pools[0].regimes.binds[0]
    assert alone[0] == 1
    assert 2 not in alone


def test_no_other_choice_beats_the_best_plan_and_no_upgrade_loses(case):
    _, plan, _, explanation = case
    assert all((choice.tok_s or 0) <= plan.tok_s * 1.005 for choice in explanation.choices)
    assert [upgrade.name for upgrade in explanation.upgrades] == list(UPGRADES)
    assert all(upgrade.tok_s >= plan.tok_s * 0.999 for upgrade in explanation.upgrades)


@pytest.mark.parametrize("name", UPGRADES)
def test_each_upgrade_gains_on_some_problem(name):
    cases = map(explained, PROBLEMS)
    assert any(u.name == name and u.tok_s > 1.01 * plan.tok_s for _, plan, _, why in cases for u in why.upgrades)


def test_a_choice_costs_what_pinning_it_costs():
    options = PROBLEMS["disaggregated"]
    choices = {choice.name: choice.tok_s for choice in explained("disaggregated")[-1].choices}
    pins = {
        "No MTP in decode": "decode.draft_tokens=0",
        "MTP in decode": "decode.draft_tokens=1,2,3",
        "No overlap in decode": "decode.microbatches=1",
        "Two-batch overlap in decode": "decode.microbatches=2",
    }
    asked = pins.keys() & choices.keys()
    assert len(asked) == 2
    for name in asked:
        task, search, goal = solved(options | {"pin": [pins[name]]})
        bound = search.propose(goal).rate()  # before any placement is made
        assert 0.999 * search.best(goal).rate <= choices[name] / task.traffic.workload.output_len <= 1.001 * bound


def test_the_next_ep_sizes_leave_the_plans_own():
    _, _, pools, explanation = explained("disaggregated")
    moved = [choice for choice in explanation.choices if " at EP" in choice.name]
    assert {choice.name.split()[0] for choice in moved} == {"Prefill", "Decode"}
    for choice in moved:
        phase = choice.name.split()[0].lower()
        assert not {g.ep for g in choice.fleet if g.phase == phase} & {p.ep for p in pools if p.phase == phase}


def test_what_is_pinned_or_cannot_fit_is_not_offered():
    assert not [c for c in explained("overlapped")[-1].choices if "EP" in c.name or "overlap" in c.name]
    assert not explained("one GPU")[-1].choices


def test_an_upgrade_gains_what_a_search_on_that_hardware_gains():
    gpu = catalog.gpu("h800")
    faster = optimize(Problem(slo="20tps", **PROBLEMS["one GPU"], gpu=gpu.replace(hbm_tb_s=2 * gpu.hbm_tb_s)))
    gains = {upgrade.name: upgrade.tok_s for upgrade in explained("one GPU")[-1].upgrades}
    assert gains["Twice the memory bandwidth"] == pytest.approx(faster.tok_s, rel=0.02)
    assert gains["Twice the network bandwidth"] == explained("one GPU")[1].tok_s
