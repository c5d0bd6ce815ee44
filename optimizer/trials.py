"""The search's trials. A trial places the experts of a proposed fleet, or replays it.

With a storage, an Optuna study keeps what each found out, so a resumed or parallel worker does not compute that again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from costmodel.layout import BATCH_FIELDS, FIELDS
from optimizer.fleet import Fleet
from optimizer.progress import Progress

if TYPE_CHECKING:
    import optuna

Findings = dict[str, Any]


@dataclass
class Trials:
    limit: int
    progress: Progress | None = None
    study: optuna.Study | None = None
    _unstored: list[Findings] = field(default_factory=list)  # each trial's findings, where there is no study
    _read: set[int] = field(default_factory=set)  # the numbers of the trials that this worker knows

    @property
    def done(self) -> int:
        """How many trials all workers have finished."""
        return len(self._finished())

    @property
    def are_spent(self) -> bool:
        return self.done >= self.limit

    def news(self) -> Iterator[Findings]:
        """The findings that this worker has not read yet."""
        for number, findings in self._finished().items():
            if number not in self._read:
                self._read.add(number)
                yield findings

    def record(self, fleet: Fleet, rate: float, **findings: Any) -> None:
        if self.are_spent:
            return
        if self.study:
            self.study.add_trial(_optuna_trial(fleet, rate, findings))
        else:
            self._unstored.append(findings)
        if self.progress:
            self.progress(self.done, self.limit)

    def _finished(self) -> dict[int, Findings]:
        """The findings of each finished trial, by its number."""
        if not self.study:
            return dict(enumerate(self._unstored))
        trials = self.study.get_trials(deepcopy=False)
        return {trial.number: trial.user_attrs for trial in trials if trial.state.is_finished()}


def _optuna_trial(fleet: Fleet, rate: float, findings: Findings) -> optuna.trial.FrozenTrial:
    """A trial whose parameters are the fleet's layouts, and whose value is the output per second.

    Stored studies may have parameters named `phase.field`, and Optuna lets no name change its kind of range.
    """
    from optuna.distributions import IntDistribution
    from optuna.trial import create_trial

    names = FIELDS.keys() - BATCH_FIELDS
    values = {f"{option.phase}_{name}": int(option.value(name)) for option in fleet.options for name in names}
    ranges = dict.fromkeys(values, IntDistribution(0, 2**31))
    tok_s = rate * fleet.options[0].space.task.traffic.workload.output_len
    return create_trial(params=values, distributions=dict(ranges), value=tok_s, user_attrs=findings)
