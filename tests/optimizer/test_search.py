"""Laws of the search, on fleets alone: no front and no report, so that many problems stay quick."""

import numpy as np
import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from constraints.check import passing
from moeplan import Problem, optimize
from moeplan.documents import tasks
from optimizer.objective import Objective
from optimizer.option import candidates_of
from optimizer.placer import Effort
from optimizer.search import Search
from optimizer.space import Space
from optimizer.sweep import Sweep
from studies.planning import Method, best_plan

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


def outcome(gpus, search="optuna", trials=200, storage=None, **options):
    budget = tasks.budget(Problem(**{"slo": "20tps", "gpus": gpus} | options))
    return best_plan(task_of(**options), budget, Objective(), Method(search, trials, storage))


problems = st.tuples(st.sampled_from(SYSTEMS), st.integers(64, 400), st.integers(8, 30))
few = settings(max_examples=6)


@settings(max_examples=20)
@given(problems)
def test_optuna_comes_within_a_percent_of_the_exhaustive_search(problem):
    system, gpus, speed = problem
    found, best = (outcome(gpus, search, slo=f"{speed}tps", **system) for search in ("optuna", "exhaustive"))
    assert 0.99 * best.fleet.tok_s <= found.fleet.tok_s <= best.fleet.tok_s <= found.bound_tok_s
    assert found.fleet.gpus <= gpus
    bound = Search.start(found.search.task, Objective()).best_fleet(found.fleet.budget).tok_s
    assert not found.exhaustive or bound > 1.01 * best.fleet.tok_s  # only a wide gap may end in the exhaustive search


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
    groups = [(option, n) for option, n in fleet.counts.items() if option.phase == phase]
    found = {sum(n for _, n in groups)} if field == "instances" else {option.value(field) for option, _ in groups}
    assert found
    assert found <= set(map(float, values.split(",")))


@pytest.mark.parametrize("phase", ["prefill", "decode", "aggregated"])
def test_bisection_finds_the_batch_that_trying_every_one_does(phase):
    task = task_of(ttft="600ms")
    sweep = Sweep(Space(task, phase))
    assert sweep.batch.any()
    for row in np.random.default_rng(0).choice(sweep.rows, 25):
        batch = np.arange(1, sweep.space.batcher.limit(sweep.candidates([row]))[0] + 1)
        e, checks = sweep.space.batcher.score(sweep.candidates(np.full(len(batch), row)), batch, task.slo)
        assert sweep.tok_s_per_gpu[row] == pytest.approx(np.max(e.tok_s_per_gpu * passing(checks, len(batch))))


def test_the_trials_find_the_plan_and_the_study_holds_them(tmp_path):
    journal = str(tmp_path / "study.journal")
    found = outcome(226, storage=journal)
    trials = optuna.load_study(study_name="moeplan", storage=JournalStorage(JournalFileBackend(journal))).trials
    assert not found.exhaustive
    assert found.trials == len(trials) > 1
    assert found.fleet.tok_s == outcome(226, "exhaustive").fleet.tok_s
    for option in found.fleet.options:
        layout = {f"{option.phase}.{name}": option.value(name) for name in ("gpus", "ep", "redundant_experts")}
        assert any(layout.items() <= trial.params.items() for trial in trials)
    assert all(0 < trial.value <= found.bound_tok_s and trial.user_attrs["imbalances"] for trial in trials)


def test_an_option_keeps_its_figures_when_the_search_learns_more():
    search = Search.start(task_of(), Objective())
    options = search.options(search.arrangements[-1].decoding)
    before = [(option.packing, option.capacity, candidates_of([option]).packing.item()) for option in options]
    search.place(options, Effort.QUICK)
    assert [search.rescored(option) for option in options] != options
    assert [(option.packing, option.capacity, candidates_of([option]).packing.item()) for option in options] == before


def test_another_objective_steers_the_same_search(unpinned):
    class SmallInstances(Objective):
        def options(self, *arguments):
            return [option for option in super().options(*arguments) if option.gpus <= 48]

    found = best_plan(task_of(), unpinned.fleet.budget, SmallInstances(), Method())
    assert found.fleet.tok_s == outcome(226, max_instance_gpus=48).fleet.tok_s < unpinned.fleet.tok_s


def test_one_trial_still_gives_a_plan_under_a_true_bound(unpinned):
    short = outcome(226, trials=1)
    assert short.trials == 1
    assert 0 < short.fleet.tok_s <= unpinned.fleet.tok_s <= short.bound_tok_s


def test_a_layout_that_only_its_final_placement_lets_win_is_found():
    """At a few requests per GPU, a slightly better packing admits one request more."""
    problem = {"slo": "48tps", "gpus": 411, "model": "kimi-k2", "gpu": "h20", "engine": "deepseek"}
    found, best = (optimize(Problem(**problem, search=search)) for search in ("optuna", "exhaustive"))
    assert found.tok_s >= 0.99 * best.tok_s
    assert found.optimality_gap <= 0.01
