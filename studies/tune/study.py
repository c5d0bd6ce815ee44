"""The benchmarks as trials of an Optuna study, which any number of workers may share.

A trial holds its benchmark in one attribute, and each change of it is one write. So a kill loses nothing.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from constraints import Slo
from studies.tune.benchmark import Benchmark, unconfirmed
from studies.tune.record import Standing

MOST_VALUE = 2**31  # the largest value of any parameter
CHOOSING_S = 30  # a worker that takes longer to choose a benchmark is taken to have been killed


class Prior(Protocol):
    """The cost model, with all that was measured so far."""

    @property
    def parameters(self) -> Sequence[str]:
        """The names of the whole numbers that describe a benchmark."""

    def choose(self, benchmarks: Sequence[Benchmark], left: int) -> Benchmark | None:
        """The next benchmark that gains the most, if any is worth its GPU time. `left` more may still be asked for."""


class CostModelSampler(optuna.samplers.BaseSampler):
    """Repeats a wild benchmark, or else lets the prior choose. It prunes a trial that has nothing to measure."""

    def __init__(self, prior: Prior, limit: int) -> None:
        self.prior = prior
        self.limit = limit
        self.chosen: dict[int, Benchmark] = {}  # by trial

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {name: IntDistribution(0, MOST_VALUE) for name in self.prior.parameters}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        _wait_for_turn(study, trial)
        earlier = benchmarks_in(study)
        if len(earlier) >= self.limit:
            raise optuna.TrialPruned
        wild = unconfirmed(earlier)
        chosen = _repeat(wild[0]) if wild else self.prior.choose(earlier, self.limit - len(earlier))
        if chosen is None:
            raise optuna.TrialPruned
        self.chosen[trial.number] = _numbered(chosen, 1 + len(_trials_in(study)))
        return dict(chosen.parameters)

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name} is no parameter of a benchmark, and those are chosen together.")


def _repeat(wild: Benchmark) -> Benchmark:
    return wild.replace(status="waiting", repeats=wild.number, expected_gain=None, rows=[], digests=[])


def _numbered(benchmark: Benchmark, number: int) -> Benchmark:
    """The runs of a sweep get ids that no other benchmark has. A user's own row keeps its id."""
    if benchmark.pool is None:
        return benchmark.replace(number=number)
    runs = enumerate(benchmark.asked, 1)
    asked = [run.replace(columns=run.columns | {"id": f"benchmark-{number}-run-{i}"}) for i, run in runs]
    return benchmark.replace(number=number, asked=asked)


def _wait_for_turn(study: optuna.Study, trial: FrozenTrial) -> None:
    """Workers choose one after another, so that each knows what the others will measure."""
    deadline = time.monotonic() + CHOOSING_S
    while choosing := [other for other in _choosing(study) if other.number < trial.number]:
        if time.monotonic() > deadline:
            study.tell(choosing[0].number, state=TrialState.FAIL, skip_if_finished=True)
        time.sleep(0.2)


def _choosing(study: optuna.Study) -> list[FrozenTrial]:
    running = study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
    return [trial for trial in running if "benchmark" not in trial.user_attrs]


def _trials_in(study: optuna.Study) -> dict[int, FrozenTrial]:
    """The trials that hold a benchmark, by its number."""
    trials = (trial for trial in study.get_trials(deepcopy=False) if "benchmark" in trial.user_attrs)
    return {trial.user_attrs["benchmark"]["number"]: trial for trial in trials}


def benchmarks_in(study: optuna.Study) -> list[Benchmark]:
    """A finished trial cannot change, so results that come late are kept in the study's own attributes."""
    late = study.user_attrs
    latest = (late.get(f"benchmark {n}", trial.user_attrs["benchmark"]) for n, trial in _trials_in(study).items())
    stored = (Benchmark.parse(fields, "the study") for fields in latest)
    return [benchmark for benchmark in stored if benchmark.status != "withdrawn"]


@dataclass(frozen=True)
class Worker:
    study: optuna.Study
    name: str  # the same each time that it is started
    slo: Slo

    @property
    def benchmarks(self) -> list[Benchmark]:
        """The benchmarks of all workers."""
        return benchmarks_in(self.study)

    @property
    def claimed(self) -> list[Benchmark]:
        """The benchmarks that this worker asked for."""
        trials = _trials_in(self.study)
        return [
            benchmark for benchmark in self.benchmarks if trials[benchmark.number].user_attrs["worker"] == self.name
        ]

    @property
    def waiting(self) -> Benchmark | None:
        return next((benchmark for benchmark in self.claimed if benchmark.status == "waiting"), None)

    @property
    def standings(self) -> list[Standing]:
        """The plan's standings, in the order in which they were noted."""
        stored = (fields for key, fields in sorted(self.study.user_attrs.items()) if key.startswith("standing"))
        return [Standing.parse(fields, "the study") for fields in stored]

    def note(self, standing: Standing, finished: int) -> None:
        """Stores the plan's standing after `finished` benchmarks."""
        key = f"standing {finished:06}"
        noted = self.study.user_attrs.get(key)
        if not noted or noted | {"after": standing.after} != standing.model_dump():
            self.study.set_user_attr(key, standing.model_dump())

    def recover(self) -> None:
        """Finishes the trials that this worker left open when it was killed."""
        for trial in _choosing(self.study):
            if trial.user_attrs.get("worker") == self.name:
                self.study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
        trials = _trials_in(self.study)
        for benchmark in self.claimed:
            if benchmark.status != "waiting" and not trials[benchmark.number].state.is_finished():
                self.tell(benchmark)

    def ask(self, prior: Prior, limit: int, folder_of: Callable[[int], object] = str) -> Benchmark | None:
        """The next benchmark. None if `limit` benchmarks were asked for, or if no other is worth its GPU time."""
        self.study.sampler = sampler = CostModelSampler(prior, limit)
        trial = self.study.ask()
        trial.set_user_attr("worker", self.name)
        try:
            for name in prior.parameters:
                trial.suggest_int(name, 0, MOST_VALUE)
        except optuna.TrialPruned:
            self.study.tell(trial, state=TrialState.PRUNED)
            return None
        benchmark = sampler.chosen[trial.number]
        benchmark = benchmark.replace(folder=str(folder_of(benchmark.number)))
        trial.set_user_attr("benchmark", benchmark.model_dump(mode="json"))
        return benchmark

    def tell(self, benchmark: Benchmark) -> None:
        """A trial's value is the most tok/s per GPU of its runs within the SLOs, or else that of the nearest miss."""
        stored = _trials_in(self.study)[benchmark.number]
        if stored.state.is_finished():
            self.study.set_user_attr(f"benchmark {benchmark.number}", benchmark.model_dump(mode="json"))
            return
        trial = optuna.Trial(self.study, stored._trial_id)
        trial.set_user_attr("benchmark", benchmark.model_dump(mode="json"))
        outcomes = []
        for figures in (run.measured for run in benchmark.rows if run.measured):
            excess = {
                "tpot": (figures.tpot_ms or 0) / 1e3 / self.slo.tpot_s - 1,
                "ttft": (figures.ttft_ms or 0) / 1e3 / self.slo.ttft_s - 1,
            }
            outcomes.append((figures.tok_s_per_gpu or (figures.output_tok_s or 0) / benchmark.gpus, excess))
        if not outcomes:
            self.study.tell(trial, state=TrialState.FAIL)
            return
        value, excess = min(outcomes, key=lambda outcome: (max(0, *outcome[1].values()), -outcome[0]))
        for name in excess.keys() - self.study.trials[trial.number].constraints.keys():
            trial.set_constraint(name, float(excess[name]))
        self.study.tell(trial, value)
