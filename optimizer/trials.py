"""The search's trials, which Optuna keeps. A trial places the experts of a proposed fleet, or replays it.

Each records what it found out, so a resumed or parallel worker does not compute that again.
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


@dataclass
class Trials:
    study: optuna.Study
    limit: int
    progress: Progress | None = None
    _read: set[int] = field(default_factory=set)  # the numbers of the trials that this worker knows

    @property
    def done(self) -> int:
        """By all workers."""
        return len(self._finished())

    @property
    def are_spent(self) -> bool:
        return self.done >= self.limit

    def news(self) -> Iterator[dict[str, Any]]:
        """The findings that this worker has not read yet."""
        for trial in self._finished():
            if trial.number not in self._read:
                self._read.add(trial.number)
                yield trial.user_attrs

    def record(self, fleet: Fleet, rate: float, **findings: Any) -> None:
        """The trial's parameters are the fleet's layouts, and its value is the output per second.

        Stored studies may have parameters named `phase.field`, and Optuna lets no name change its kind of range.
        """
        from optuna.distributions import IntDistribution
        from optuna.trial import create_trial

        if self.are_spent:
            return
        values, ranges = {}, {}
        for option in fleet.options:
            for name in FIELDS.keys() - BATCH_FIELDS:
                values[f"{option.phase}_{name}"] = int(option.value(name))
                ranges[f"{option.phase}_{name}"] = IntDistribution(0, 2**31)
        tok_s = rate * fleet.options[0].space.task.traffic.workload.output_len
        self.study.add_trial(create_trial(params=values, distributions=dict(ranges), value=tok_s, user_attrs=findings))
        if self.progress:
            self.progress(self.done, self.limit)

    def _finished(self) -> list[optuna.trial.FrozenTrial]:
        return [trial for trial in self.study.get_trials(deepcopy=False) if trial.state.is_finished()]
