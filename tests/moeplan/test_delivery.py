"""What a plan promises, its deployment delivers in a replay that the search never saw."""

import importlib
import json
from pathlib import Path

import pytest

from moeplan import Problem, load_plan, optimize, replay

SMALL = {"model": "qwen3-30b-a3b", "gpu": "h100", "max_instance_gpus": 4, "input_len": 2000, "output_len": 200}


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("delivery")


@pytest.mark.parametrize("seed", [0, 5, 8, 11, 19, 29])
def test_a_generated_problem_delivers(benchmark, seed):
    checked, _ = benchmark.attempt(seed, traces=[])
    assert checked.passes


@pytest.mark.filterwarnings("ignore::moeplan.InputWarning")
def test_a_demand_is_served_unless_no_headroom_is_asked_for():
    problem = Problem(**SMALL, slo="50tps", ttft="400ms", demand=1, headroom=0)
    full = optimize(problem.replace(demand=100))
    demand = 0.995 * full.requests_per_s
    served, roomy = (optimize(problem.replace(demand=demand, headroom=headroom)) for headroom in (None, 1))
    assert replay(full, rate=demand, search=False).slo_attainment < 0.9 <= replay(served, search=False).slo_attainment
    assert full.gpus.used < served.gpus.used < roomy.gpus.used
    assert roomy.requests_per_s >= 2 * demand


def test_answers_of_one_token_are_delivered_too():
    plan = optimize(Problem(slo="none", gpus=16, input_len=2000, output_len=1, mode="aggregated"))
    assert replay(plan, seed=9, search=False).saturated_rate == pytest.approx(plan.requests_per_s, rel=0.01)


def test_a_saturated_size_counts_what_crowded_waves_deliver():
    """The closed form is 7% too high for these instances."""
    crowded = SMALL | {"gpu": "gb300", "input_len": 200, "output_len": 30}
    problem = Problem(**crowded, slo="none", pin=["aggregated.gpus=1"], gpus=1)
    one = replay(optimize(problem), search=False).saturated_rate
    sized = optimize(problem.replace(gpus=None, demand=10.2 * one, headroom=0, prefer="peak"))
    assert sized.gpus.used == 11


def test_without_an_slo_only_memory_limits_the_batch(cli):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    screen = cli("optimize", *flags, "--slo=none", "--gpus=8").stdout
    plan = load_plan("moeplan-out")
    assert plan.pools[-1].batch_limited_by == "memory"
    assert plan.tok_s == pytest.approx(plan.points[0].tok_s)
    assert plan.tok_s > optimize(Problem(**SMALL, slo="50tps", gpus=8)).tok_s
    replayed = json.loads(cli("replay", "moeplan-out", "--json").stdout)
    assert replayed["slo_tpot_ms"] is None and replayed["max_rate"] > 0.95 * plan.requests_per_s
    assert "inf " not in screen + Path("moeplan-out/report.html").read_text("utf-8")
    cli("export", "moeplan-out")
