import json
import re

import numpy as np
import polars as pl
import pytest

from moeplan import Infeasible, InputError, Problem, optimize, schedule
from moeplan.api.replay import replay

SMALL = {"model": "qwen3-30b-a3b", "slo": "40ms", "ttft": "700ms", "mode": "disaggregated", "max_instance_gpus": 4}
pytestmark = [pytest.mark.filterwarnings("ignore::moeplan.InputWarning"), pytest.mark.usefixtures("without_fronts")]


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    """Synthetic: 3% of the prompts are too long for one GPU to prefill in time."""
    rng = np.random.default_rng(0)
    path = tmp_path_factory.mktemp("goodput") / "trace.jsonl"
    prompts = np.where(np.arange(400) % 33 == 0, 24_000, rng.integers(500, 2500, 400))
    rows = zip(rng.exponential(250, 400).cumsum().round().tolist(), prompts.tolist(), strict=True)
    path.write_text("\n".join(json.dumps({"timestamp": t, "input_length": n, "output_length": 60}) for t, n in rows))
    return path


@pytest.fixture(scope="module")
def peak(trace):
    return optimize(Problem(**SMALL, trace=trace, gpus=16))


@pytest.fixture(scope="module")
def shared(trace):
    problem = Problem(**SMALL, trace=trace, gpus=16, attain=0.99, trials=24, storage=trace.with_name("journal"))
    return problem, optimize(problem)


def test_the_share_that_misses_on_an_idle_fleet_is_what_a_slow_replay_sees(peak):
    assert peak.idle_slo_misses == pytest.approx(13 / 400)
    assert replay(peak, rate=1e-3, search=False).slo_attainment == pytest.approx(1 - peak.idle_slo_misses)


def test_goodput_takes_another_layout_than_the_peak_and_a_separate_replay_confirms_it(shared, peak):
    plan = shared[1]
    assert plan.pools[0].attention_tp > peak.pools[0].attention_tp and plan.idle_slo_misses == 0
    assert plan.gpus.used <= 16 and plan.goodput.attainment >= 0.99
    assert plan.tok_s * (1 + plan.optimality_gap) >= peak.tok_s > plan.goodput.tok_s
    again = replay(plan, seed=77, requests=40_000)
    assert again.rate == plan.goodput.requests_per_s and again.slo_attainment >= 0.99
    assert again.max_rate < 1.2 * again.rate


def test_a_second_worker_goes_on_from_the_stored_trials(shared):
    problem, plan = shared
    again = optimize(problem.replace(storage=problem.storage, trials=1))
    assert again.trials == plan.trials > 1
    assert again.goodput.tok_s == pytest.approx(plan.goodput.tok_s, rel=0.03)


def test_a_demand_is_held_without_a_node_of_either_phase(trace):
    pins = ["prefill.gpus=4", "prefill.attention_tp=4", "decode.gpus=4", "decode.ep=4"]
    options = {**SMALL, "trace": trace, "demand": 60, "attain": 0.99, "trials": 4, "pin": pins}
    bare = optimize(Problem(**options, prefer="peak"))
    safe = optimize(Problem(**options, survive=1))
    for spared, needed in zip(safe.pools, bare.pools, strict=True):
        assert spared.instances - max(map(spared.nodes.count, spared.nodes)) == needed.instances
    assert bare.sizing.binding_slos == ["ttft"]

    prefill, decode = bare.pools
    fewer = bare.model_copy(update={"pools": [prefill.replace(instances=prefill.instances - 3), decode]})
    kept, missed = (replay(plan, seed=5, requests=30_000, search=False).slo_attainment for plan in (bare, fewer))
    assert kept >= 0.99 > missed


def test_each_remedy_for_a_tail_that_no_fleet_holds_gives_a_plan(trace):
    options = {**SMALL, "trace": trace, "gpus": 4, "attain": 0.99, "trials": 2, "max_instance_gpus": 1}
    with pytest.raises(Infeasible, match=r"even on an idle one, 3\.\d%") as error:
        optimize(Problem(**options))
    remedies = dict(re.findall(r"--(\w+) ([\d.]*\d\w*)", str(error.value)))
    assert list(remedies) == ["ttft", "attain"]
    for name, value in remedies.items():
        assert optimize(Problem(**options | {name: value})).goodput.requests_per_s > 0


def test_compare_shows_and_prices_the_goodput(cli, shared, monkeypatch):
    plan = shared[1].replace(problem=shared[1].problem.replace(price=36 / 16))
    monkeypatch.setattr("moeplan.api.compare.plan_for", lambda _: plan)
    shown = cli("compare", "--slo", "40ms", "--gpus", 16, "--attain", 0.99, "--price", 2).stdout
    ranking = next(part for part in shown.split("\n\n") if "slow end" not in part)
    row = ranking.splitlines()[1].split()
    assert f"{plan.goodput.tok_s:,.0f}" in row and row[-2] == f"{1e4 / plan.goodput.tok_s:.3f}"


def test_a_budget_a_demand_and_a_schedule_agree():
    options = {"model": "glm-5.2", "gpu": "gb200", "engine": "trtllm", "slo": "10tps", "attain": 0.99}
    options |= {"input_len": 500, "output_len": 2000}
    demand = 0.95 * optimize(Problem(**options, gpus=8)).goodput.requests_per_s
    flat = pl.DataFrame({"start_s": [0, 3600], "requests_per_s": demand})
    assert optimize(Problem(**options, demand=demand)).gpus.used == schedule(flat, **options).plan.gpus.used == 8


def test_an_option_that_would_do_nothing_is_refused():
    with pytest.raises(InputError, match="--attain"):
        Problem(slo="20tps", gpus=8, scale_trace="rate")
