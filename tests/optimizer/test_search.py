"""Laws of the search, on fleets alone: no front and no report, so that many problems stay quick."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from constraints.check import passing
from moeplan import Problem, optimize
from moeplan.documents import tasks
from optimizer.sweep import Sweep
from optimizer.task import Budget
from studies.planning import Method, choose

SYSTEMS = [
    {},
    {"gpu": "h200", "engine": "vllm"},
    {"gpu": "gb200", "engine": "trtllm"},
    {"gpu": "h100", "engine": "deepseek", "ttft": "2s"},
    {"model": "qwen3-235b-a22b-fp8", "gpu": "h20"},
]


def task_of(**options):
    task = tasks.task(Problem(**{"slo": "20tps", "gpus": 1} | options).resolved(), None)
    for placer in task.placers.values():
        placer.loads = placer.loads[:, :8]  # a few layers keep the placements quick
    return task


def outcome(gpus, search="optuna", **options):
    task = task_of(**options)
    return choose(task, Budget(gpus), Method(search))


problems = st.tuples(st.sampled_from(SYSTEMS), st.integers(64, 400), st.integers(8, 30))
few = settings(max_examples=6)


@settings(max_examples=20)
@given(problems)
def test_optuna_comes_within_a_percent_of_the_exhaustive_search(problem):
    system, gpus, speed = problem
    found, best = (outcome(gpus, search, slo=f"{speed}tps", **system) for search in ("optuna", "exhaustive"))
    assert 0.99 * best.fleet.tok_s <= found.fleet.tok_s <= best.fleet.tok_s <= found.bound_tok_s
    assert found.fleet.gpus <= gpus


@few
@given(problems, st.integers(1, 40), st.sampled_from([("exhaustive", 1.0), ("optuna", 0.99)]))
def test_more_gpus_or_a_looser_slo_never_lower_throughput(problem, more, method):
    (system, gpus, speed), (search, slack) = problem, method
    base = outcome(gpus, search, slo=f"{speed}tps", **system).fleet.tok_s
    assert outcome(gpus + more, search, slo=f"{speed}tps", **system).fleet.tok_s >= slack * base
    assert outcome(gpus, search, slo=f"{speed - more / 10}tps", **system).fleet.tok_s >= slack * base


@pytest.fixture(scope="module")
def unpinned():
    return outcome(226)


@pytest.mark.parametrize(
    "pin",
    [
        "decode.ep=72,144",
        "prefill.ep=32",
        "decode.draft_tokens=0",
        "decode.batch_per_gpu=37",
        "decode.attention_tp=2",
        "decode.dp=64",
        "prefill.comm_sms=24",
        "prefill.tokens_per_gpu=5000",
        "prefill.instances=2",
        "aggregated.gpus=32",
    ],
)
def test_a_pin_holds_and_never_beats_the_unpinned_bound(pin, unpinned):
    fleet = outcome(226, pin=[pin]).fleet
    assert fleet.tok_s <= unpinned.bound_tok_s
    key, values = pin.split("=")
    phase, field = key.split(".")
    groups = [(kind, n) for kind, n in fleet.groups if kind.sweep.phase == phase]
    found = (
        {sum(n for _, n in groups)}
        if field == "instances"
        else {getattr(kind.sweep.layouts, field)[kind.row] for kind, _ in groups}
    )
    assert found
    assert found <= set(map(float, values.split(",")))


@pytest.mark.parametrize("phase", ["prefill", "decode", "aggregated"])
def test_bisection_finds_the_load_that_trying_every_one_does(phase):
    task = task_of(ttft="600ms")
    sweep = Sweep(task, phase)
    assert sweep.steps.any()
    for row in np.random.default_rng(0).choice(len(sweep.layouts), 25):
        steps = np.arange(1, sweep.loader.most_steps(sweep.placed([row]))[0] + 1)
        e, checks = sweep.loader.score(sweep.placed(np.full(len(steps), row)), steps, task.slo)
        assert sweep.tok_s_per_gpu[row] == pytest.approx(np.max(e.tok_s_per_gpu * passing(checks, len(steps))))


def test_one_trial_still_gives_a_plan_under_a_true_bound(unpinned):
    task = task_of()
    short = choose(task, Budget(226), Method(trials=1))
    assert short.trials == 1
    assert 0 < short.fleet.tok_s <= unpinned.fleet.tok_s <= short.bound_tok_s


def test_a_layout_that_only_its_final_placement_lets_win_is_found():
    """At a few requests per GPU, a slightly better packing admits one request more."""
    problem = {"slo": "48tps", "gpus": 411, "model": "kimi-k2", "gpu": "h20", "engine": "deepseek"}
    found, best = (optimize(Problem(**problem, search=search)) for search in ("optuna", "exhaustive"))
    assert found.tok_s >= 0.99 * best.tok_s
    assert found.optimality_gap <= 0.01
