"""The search loop with Optuna holding its trials. A trial computes the quick placements of one layout for each phase.

The trials are the layouts of the fleet that bounds all others; for peak throughput, a sampler has nothing to add. Each
records the imbalances that it found, so a resumed or parallel worker does not compute them again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from constraints import excesses
from costmodel.layout import BATCH_FIELDS, FIELDS
from costmodel.roles import Phase
from optimizer.fleet import Fleet
from optimizer.option import Option, candidates_of
from optimizer.placer import Effort, Placing
from optimizer.progress import Progress
from optimizer.search import Part, Search
from optimizer.task import Budget

if TYPE_CHECKING:
    import optuna

PARAMETERS = [name for name in FIELDS if name not in BATCH_FIELDS]


@dataclass(frozen=True)
class Trials:
    search: Search
    budget: Budget
    study: optuna.Study
    limit: int
    progress: Progress | None = None

    def run(self) -> int:
        """Until the best fleet has real placements, or the limit. Returns how many trials the study has finished."""
        self.search.until_placed(self._best_fleet, Effort.QUICK, self._try_fleet)
        return len(self._finished())

    def _finished(self) -> list[optuna.trial.FrozenTrial]:
        return [trial for trial in self.study.get_trials(deepcopy=False) if trial.state.is_finished()]

    def _best_fleet(self) -> Fleet | None:
        """With what all finished trials found, whoever ran them. None at the limit."""
        finished = self._finished()
        if found := {key: value for t in finished for key, value in t.user_attrs.get("imbalances", {}).items()}:
            for phase, sweep in self.search.sweeps.items():
                keys = (_key(phase, placing) for placing in sweep.space.placings)
                sweep.update({index: found[key] for index, key in enumerate(keys) if key in found}, Effort.QUICK)
        return self.search.best_fleet(self.budget) if len(finished) < self.limit else None

    def _try_fleet(self, fleet: Fleet) -> None:
        for parameters in self._parameters(fleet):
            if (done := len(self._finished())) < self.limit:
                self.study.enqueue_trial({self._name(key): value for key, value in parameters.items()})
                self._run_trial(self.study.ask())
                if self.progress:
                    self.progress(done + 1, self.limit)

    def _parameters(self, fleet: Fleet) -> Iterator[dict[str, int]]:
        """Of trials that between them hold every layout of the fleet."""
        by_phase = [[option for option in fleet.options if option.phase == phase] for phase in fleet.phase_tok_s]
        arrangement = self.search.arrangements.index(self.search.arrangement_of(fleet))
        for turn in range(max(map(len, by_phase))):
            options = [own[turn % len(own)] for own in by_phase]
            layouts = {f"{option.phase}.{name}": int(option.value(name)) for option in options for name in PARAMETERS}
            yield {"arrangement": arrangement} | layouts

    def _run_trial(self, trial: optuna.Trial) -> None:
        """Its value is the output of a fleet of its layouts alone."""
        search = self.search
        arrangement = search.arrangements[self._suggest(trial, "arrangement")]
        options = [self._nearest(trial, part) for part in arrangement.parts]
        search.place(options, Effort.QUICK)
        options = [search.rescored(option) for option in options]
        trial.set_user_attr("imbalances", {_key(option.phase, option.placing): option.packing for option in options})
        for option in options:
            trial.set_constraint(option.phase, _excess(option))
        fleet = search.objective.best_fleet([[[option] for option in options]], self.budget)
        self.study.tell(trial, fleet.tok_s if fleet else 0.0)

    def _nearest(self, trial: optuna.Trial, part: Part) -> Option:
        """The valid layout nearest to the trial's parameters; of equally near ones, the fastest."""
        distance = np.zeros(len(part.rows))
        for field in PARAMETERS:
            key, own = f"{part.space.phase}.{field}", part.space.layouts.column(field)[part.rows]
            distance += np.abs(
                np.searchsorted(self._choices[key], own) - self._choices[key].index(self._suggest(trial, key))
            )
        return part.sweep.option(part.rows[np.lexsort((-part.sweep.tok_s_per_gpu[part.rows], distance))[0]])

    def _suggest(self, trial: optuna.Trial, key: str) -> int:
        return trial.suggest_categorical(self._name(key), self._choices[key])

    @cached_property
    def _choices(self) -> dict[str, tuple[int, ...]]:
        return {"arrangement": tuple(range(len(self.search.arrangements)))} | {
            f"{phase}.{field}": tuple(np.unique(sweep.space.layouts.column(field)).astype(int).tolist())
            for phase, sweep in self.search.sweeps.items()
            for field in PARAMETERS
        }

    def _name(self, key: str) -> str:
        """Optuna refuses new choices under an old name, and a later release may search other layouts."""
        stored = (trial.distributions[key] for trial in self.study.get_trials(deepcopy=False) if key in trial.params)
        choices = self._choices[key]
        return key if getattr(next(stored, None), "choices", choices) == choices else f"{key} of {choices}"


def _excess(option: Option) -> float:
    """By how much the layout fails its worst check at the smallest batch; 0 if some batch passes."""
    if option.batch:
        return 0.0
    _, checks = option.space.batcher.score(candidates_of([option]), 1, option.space.task.slo)
    return float(excesses(checks, 1).max())


def _key(phase: Phase, placing: Placing) -> str:
    t, by = placing.topology, f" {placing.balancing}" * (placing.balancing != "placement")
    return f"{phase} {t.gpus}+{t.redundant} nodes={t.nodes} groups={t.groups} {t.dispatch}{by}"
