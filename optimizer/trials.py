"""The Optuna search. A trial picks a layout for each phase, and pays for the placements that the sweep assumed.

Each round starts from the layouts of the fleet that bounds all others, and then lets the sampler propose. The search
stops when that fleet's placements are all real, or at the trial limit. Trials record the imbalances that they found, so
a resumed or parallel worker does not pay for them again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from costmodel.candidates import Array
from optimizer.fleet.counts import count
from optimizer.fleet.fleet import Fleet
from optimizer.placer import Effort
from optimizer.progress import Progress
from optimizer.search import Arrangement, best_fleet, place, unplaced
from optimizer.sweep import Kind, Sweep
from optimizer.task import Budget

if TYPE_CHECKING:
    import optuna

SAMPLED_PER_ROUND = 4
FIELDS = ("gpus", "ep", "attention_tp", "redundant_experts", "node_limited", "microbatches", "comm_sms", "draft_tokens")


@dataclass
class Search:
    ways: Sequence[Arrangement]
    budget: Budget
    study: optuna.Study
    best_tok_s: float = 0.0

    def __post_init__(self) -> None:
        self.choices = cache(_choices)
        self.sweeps = {part.sweep.phase: part.sweep for way in self.ways for part in way.parts}

    def run(self, trials: int, progress: Progress | None = None) -> int:
        """Returns the number of trials that the study has finished."""
        while (done := self._catch_up()) < trials:
            ceiling = best_fleet(self.ways, self.budget)
            if ceiling is None or not unplaced(ceiling, Effort.QUICK):
                break
            starts = self._starts(ceiling)
            for params in starts:
                self.study.enqueue_trial(params)
            for number in range(done, min(trials, done + len(starts) + SAMPLED_PER_ROUND)):
                self._run_trial(self.study.ask(), must_place=number < done + len(starts))
                if progress:
                    progress(number + 1, trials)
        return done

    def _catch_up(self) -> int:
        """Learn what all finished trials found, whoever ran them."""
        finished = [trial for trial in self.study.get_trials(deepcopy=False) if trial.state.is_finished()]
        found = {key: value for trial in finished for key, value in trial.user_attrs.get("imbalances", {}).items()}
        for sweep in self.sweeps.values():
            keys = {t: _key(sweep, t) for t in range(len(sweep.topologies))} if found else {}
            sweep.learn({t: found[key] for t, key in keys.items() if key in found}, Effort.QUICK)
        return len(finished)

    def _starts(self, fleet: Fleet) -> list[dict[str, int]]:
        """Parameters that between them hold every layout of the fleet."""
        kinds = [kind for kind, _ in fleet.groups]
        way = next(
            i
            for i, w in enumerate(self.ways)
            if w.parts[-1].sweep is kinds[-1].sweep and kinds[-1].row in w.parts[-1].rows
        )
        by_phase = [[kind for kind in kinds if kind.sweep is part.sweep] for part in self.ways[way].parts]
        return [
            {"arrangement": way}
            | {
                f"{kind.sweep.phase}.{name}": int(getattr(kind.sweep.layouts, name)[kind.row])
                for kind in (own[turn % len(own)] for own in by_phase)
                for name in FIELDS
            }
            for turn in range(max(map(len, by_phase)))
        ]

    def _run_trial(self, trial: optuna.Trial, must_place: bool) -> None:
        way = self.ways[trial.suggest_categorical("arrangement", range(len(self.ways)))]
        kinds = [part.sweep.kind(self._suggest(trial, part.sweep, part.rows)) for part in way.parts]
        hoped = self._tok_s(kinds)
        if must_place or hoped > self.best_tok_s:  # otherwise even its bound loses, and no placement is made
            place(kinds, Effort.QUICK)
            placed = [kind.sweep.kind(kind.row) for kind in kinds]
            hoped, kinds = (hoped if placed == kinds else self._tok_s(placed)), placed
            self.best_tok_s = max(self.best_tok_s, hoped)
            topologies = [(kind.sweep, kind.sweep.topology_of[kind.row]) for kind in kinds]
            trial.set_user_attr("imbalances", {_key(sweep, t): float(sweep.packing[t]) for sweep, t in topologies})
        for kind in kinds:
            trial.set_constraint(kind.sweep.phase, _excess(kind))
        self.study.tell(trial, hoped)

    def _suggest(self, trial: optuna.Trial, sweep: Sweep, rows: Array) -> int:
        """The valid layout nearest to the sampler's values; of equally near ones, the best."""
        distance = 0
        for name, (values, ranks) in self.choices(sweep).items():
            value = trial.suggest_categorical(f"{sweep.phase}.{name}", values)
            distance = distance + np.abs(ranks[rows] - values.index(value))
        return int(rows[np.lexsort((-sweep.tok_s_per_gpu[rows], distance))[0]])

    def _tok_s(self, kinds: list[Kind]) -> float:
        fleet = count([[kind] for kind in kinds], self.budget)
        return fleet.tok_s if fleet else 0.0


def _choices(sweep: Sweep) -> dict[str, tuple[list[int], Array]]:
    """Each field's values, and each layout's rank among them."""
    ranked = {name: np.unique(getattr(sweep.layouts, name), return_inverse=True) for name in FIELDS}
    return {name: (values.astype(int).tolist(), ranks) for name, (values, ranks) in ranked.items()}


def _excess(kind: Kind) -> float:
    """By how much the layout misses its worst constraint at the lightest load; 0 if it bears any."""
    if kind.steps:
        return 0.0
    _, checks = kind.sweep.loader.score(kind.sweep.placed([kind.row]), 1, kind.sweep.task.slo)
    return max(float(np.max(check.excess)) for check in checks)


def _key(sweep: Sweep, index: int) -> str:
    t = sweep.topologies[index]
    return f"{sweep.phase} {t.gpus}+{t.redundant} nodes={t.nodes} groups={t.groups} {t.dispatch}"
