"""Tunes over measured tables. A score is the best row that was found within the SLO, over the table's best."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import optuna

from constraints import Slo
from costmodel.calibration.profile import Profile
from studies.calibration.data import Data, Row
from studies.fleets import FleetPoint
from studies.tune import results
from studies.tune.benchmark import Figures
from studies.tune.candidates import Candidate, CandidatePrior, best_measured
from studies.tune.study import Worker

STEPS = (1, 2, 4, 6)
FEWEST_ROWS = 8
SLO_QUANTILES = (0.3, 0.55, 0.8)  # of a table's TPOTs
SEEDS = 10  # of random choice and of TPE


class Question(NamedTuple):
    origin: str
    candidates: list[Candidate]
    measured: list[Figures]
    slo: Slo

    @property
    def of_fleets(self) -> bool:
        return isinstance(self.candidates[0].row, FleetPoint)

    @property
    def shares(self) -> np.ndarray:
        achieved = np.array(
            [c.achieved(figures, self.slo) for c, figures in zip(self.candidates, self.measured, strict=True)]
        )
        return achieved / achieved.max()


def questions(data: Data) -> Iterator[Question]:
    """A table is what one origin measured of one model, GPU, engine, format and pair of lengths."""
    tables: dict[tuple, list[Row]] = defaultdict(list)
    for row in data.rows:
        p = row.decode if isinstance(row, FleetPoint) else row
        is_wanted = p is not row or (p.origin, p.phase) == ("inferencex", "aggregated")
        figures = results.figures_of(row)
        if is_wanted and figures.tpot_ms and (figures.tok_s_per_gpu or figures.output_tok_s):
            tables[p.origin, *p.layout[:4], p.expert_dtype, p.input_len, p.output_len].append(row)
    for (origin, *_), rows in tables.items():
        if len(rows) < FEWEST_ROWS:
            continue
        candidates = [Candidate({"id": i}, results.with_figures(row, Figures())) for i, row in enumerate(rows)]
        measured = [results.figures_of(row) for row in rows]
        for tpot_ms in np.quantile([figures.tpot_ms for figures in measured], SLO_QUANTILES):
            yield Question(origin, candidates, measured, Slo(float(tpot_ms) / 1e3))


def scores(question: Question, prior: Profile) -> dict[str, list[float]]:
    """Each method's score after each number of STEPS."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    shares = question.shares
    rng = np.random.default_rng(0)

    def best_so_far(orders: list[list[int]]) -> list[float]:
        return [float(np.mean([shares[order[:steps]].max() for order in orders])) for steps in STEPS]

    return {
        "moeplan tune": _tuned(question, prior),
        "The model alone": [float(shares[_predicted_best(question, prior)])] * len(STEPS),
        "Random choice": best_so_far([rng.permutation(len(shares)).tolist() for _ in range(20 * SEEDS)]),
        "Optuna's TPE": best_so_far([_by_tpe(question, seed) for seed in range(SEEDS)]),
    }


def _tuned(question: Question, prior: Profile) -> list[float]:
    """The scores of the command's sampler and rules. A repeat of a wild run counts as a benchmark."""
    candidates = question.candidates
    slo = question.slo
    worker = Worker(optuna.create_study(direction="maximize"), "benchmark", slo)
    found = []
    highest = max(c.achieved(figures, slo) for c, figures in zip(candidates, question.measured, strict=True))

    def row_of(columns: dict) -> Row:
        return candidates[columns["id"]].row

    for _ in range(max(STEPS)):
        profile = results.learnt(prior, worker.benchmarks, row_of)
        if benchmark := worker.ask(CandidatePrior(candidates, profile, slo), max(STEPS)):
            result = benchmark.asked[0].columns, question.measured[benchmark.parameters["row"]]
            worker.tell(results.measured(benchmark, [result], row_of, profile))
        found.append(best_measured(candidates, worker.benchmarks, slo)[1] / highest)
    return [found[steps - 1] for steps in STEPS]


def _predicted_best(question: Question, prior: Profile) -> int:
    """The row that is predicted best within the SLO; or the quickest, if none is predicted to keep it."""
    predicted = results.predicted([candidate.row for candidate in question.candidates], prior)
    merits = [
        (c.achieved(figures, question.slo), -figures.tpot_ms)
        for c, figures in zip(question.candidates, predicted, strict=True)
    ]
    return merits.index(max(merits))


def _by_tpe(question: Question, seed: int) -> list[int]:
    """The rows in the order that TPE tries them. Its first two trials are random.

    It suggests a size and a concurrency, and gets the nearest row that is left.
    """
    features = np.log([[c.gpus, c.concurrency] for c in question.candidates])
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=2))
    order: list[int] = []
    for _ in range(max(STEPS)):
        trial = study.ask()
        wanted = [trial.suggest_float(str(i), feature.min(), feature.max()) for i, feature in enumerate(features.T)]
        distances = np.abs(features - wanted).sum(axis=1)
        distances[order] = np.inf
        row = int(distances.argmin())
        order.append(row)
        figures = question.measured[row]
        trial.set_constraint("tpot", figures.tpot_ms / 1e3 / question.slo.tpot_s - 1)
        study.tell(trial, question.candidates[row].achieved(figures, Slo()))
    return order
