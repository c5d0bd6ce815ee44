"""Laws of the search, on fleets alone: no front and no report, so that many problems stay quick."""

from typing import NamedTuple

import numpy as np
import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from constraints.check import passing
from costmodel.delivery import predict
from costmodel.roles import ROLES
from moeplan import Problem, optimize
from moeplan.api.optimize import with_trials
from moeplan.documents import tasks
from optimizer.fleet import Fleet
from optimizer.option import candidates_of
from optimizer.placer import Effort
from optimizer.search import Search
from optimizer.space import Space
from optimizer.sweep import Sweep

SYSTEMS = [
    {},
    {"gpu": "h200", "engine": "vllm"},
    {"gpu": "gb200", "engine": "trtllm"},
    {"gpu": "h100", "engine": "deepseek", "ttft": "2s"},
    {"model": "qwen3-235b-a22b-fp8", "gpu": "h20"},
]


class Found(NamedTuple):
    fleet: Fleet
    rate: float
    bound: float
    search: Search


def problem_of(gpus=1, **options):
    return Problem(**{"slo": "20tps", "gpus": gpus, "prefer": "peak"} | options).resolved()


def task_of(problem):
    task = tasks.task(problem, None)
    for placer in task.placers.values():
        placer.loads = placer.loads[:, :8]  # a few layers keep the placements quick
    return task


def found(gpus, **options):
    problem = problem_of(gpus, **options)
    goal = tasks.goal(problem)
    with with_trials(Search.start(task_of(problem)), problem, None) as search:
        verdict = search.best(goal)
    return Found(verdict.fleet, verdict.rate, search.at_bounds().propose(goal).rate(), search)


problems = st.tuples(st.sampled_from(SYSTEMS), st.integers(64, 400), st.integers(8, 30))
few = settings(max_examples=6)


@settings(max_examples=20)
@given(problems)
def test_the_trials_come_within_a_percent_of_the_exhaustive_search(problem):
    system, gpus, speed = problem
    quick, best = (found(gpus, search=search, slo=f"{speed}tps", **system) for search in ("optuna", "exhaustive"))
    assert 0.99 * best.rate <= quick.rate <= best.rate <= quick.bound
    assert quick.fleet.gpus <= gpus
    assert predict(quick.fleet.deployment, quick.search.task.traffic).requests_per_s == pytest.approx(quick.rate)


@few
@given(problems, st.integers(1, 40), st.sampled_from([("exhaustive", 1.0), ("optuna", 0.99)]))
def test_more_gpus_or_a_looser_slo_never_lower_throughput(problem, more, method):
    system, gpus, speed = problem
    search, slack = method
    base = found(gpus, search=search, slo=f"{speed}tps", **system).rate
    assert found(gpus + more, search=search, slo=f"{speed}tps", **system).rate >= slack * base
    assert found(gpus, search=search, slo=f"{speed - more / 10}tps", **system).rate >= slack * base


@pytest.fixture(scope="module")
def unpinned():
    return found(226)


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
    pinned = found(226, pin=[pin])
    assert pinned.rate <= unpinned.bound
    key, values = pin.split("=")
    phase, field = key.split(".")
    [pool] = pinned.fleet.deployment.phases[ROLES[phase]]
    assert (pool.count if field == "instances" else getattr(pool.instance, field)) in map(float, values.split(","))


@pytest.mark.parametrize("phase", ["prefill", "decode", "aggregated"])
def test_bisection_finds_the_batch_that_trying_every_one_does(phase):
    task = task_of(problem_of(ttft="600ms"))
    sweep = Sweep(Space(task, phase))
    assert sweep.batch.any()
    for row in np.random.default_rng(0).choice(sweep.rows, 25):
        batch = np.arange(1, sweep.space.batcher.limit(sweep.candidates([row]))[0] + 1)
        _, checks, rate = sweep.space.batcher.score(sweep.candidates(np.full(len(batch), row)), batch, task.slo)
        assert sweep.rate[row] == pytest.approx(np.max(rate * passing(checks, len(batch))))


def test_the_trials_find_the_plan_and_the_study_holds_them(tmp_path):
    journal = str(tmp_path / "study.journal")
    best = found(226, storage=journal, study="own")
    trials = optuna.load_study(study_name="own", storage=JournalStorage(JournalFileBackend(journal))).trials
    assert best.rate == found(226, search="exhaustive").rate
    for option in best.fleet.options:
        layout = {f"{option.phase}_{name}": option.value(name) for name in ("gpus", "ep", "redundant_experts")}
        assert any(layout.items() <= trial.params.items() for trial in trials)
    assert all(0 < trial.value <= 1210 * best.bound and trial.user_attrs["imbalances"] for trial in trials)


def test_an_option_keeps_its_figures_when_the_search_learns_more():
    search = Search.start(task_of(problem_of()))
    decoding = search.arrangements[-1].decoding
    options = decoding.leaders(Effort.BOUND, by_family=False)
    before = candidates_of(options).packing.tolist()
    search.place(options, Effort.QUICK)
    assert decoding.leaders(Effort.BOUND, by_family=False) != options
    assert candidates_of(options).packing.tolist() == before


def test_one_trial_still_gives_a_plan_under_a_true_bound():
    problem = {"gpus": 64, "gpu": "h200", "prefer": "dependable", "ttft": "1s", "attain": 0.9}
    short, whole = found(**problem, trials=1), found(**problem)
    assert short.search.trials.done == 1 < whole.search.trials.done
    assert 0 < short.rate <= whole.rate <= short.bound


def test_a_layout_that_only_its_final_placement_lets_win_is_found():
    """At a few requests per GPU, a slightly better packing admits one request more."""
    problem = {"slo": "48tps", "gpus": 411, "model": "kimi-k2", "gpu": "h20", "engine": "deepseek", "prefer": "peak"}
    quick, best = (optimize(Problem(**problem, search=search)) for search in ("optuna", "exhaustive"))
    assert quick.tok_s >= 0.99 * best.tok_s
