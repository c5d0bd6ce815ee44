"""Optuna's trials. Each is a short replay of one pool alone, and its value is the mean of its curve per GPU.

The phases meet only in the fleet, so each has a study of its own. All that a worker knows is read from the studies,
which lets several share them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from costmodel.arrays import Floats
from costmodel.roles import MODES, ROLES, Phase
from optimizer.option import Option
from optimizer.progress import Progress
from studies.goodput.counts import Candidate, ranked
from studies.goodput.curve import PARTS, goodput_curve
from studies.goodput.goal import Goal
from studies.goodput.pools import Pools, Start
from studies.replay.steady import SHORT

if TYPE_CHECKING:
    import optuna

# A pool is pruned after one replay if, at this share of the leader's load per GPU, it misses more than the leader did,
# by this part of all that is allowed.
CONTENDING, SPARE_PART = 0.9, 0.2
GROWTH = 1.5  # an instance may be this much larger than all of its phase in the leading fleet
HOPELESS = 0.6  # a mode whose best fleet is this far behind the other's gets no more than its starts
CLIMBERS = 3  # pools whose neighbours are tried, divided among the phases as the GPUs are
REQUESTS_PER_TRIAL = 40_000  # on average. Large instances take more to fill, and so get fewer trials.


@dataclass
class Trials:
    goal: Goal
    pools: Mapping[Phase, Pools]
    studies: Mapping[Phase, optuna.Study]
    progress: Progress | None = None
    curves: dict[Option, Floats] = field(default_factory=dict)  # of the trials that were completed
    replayed: int = 0  # requests, by this worker
    _leaders: dict[Phase, Candidate] = field(default_factory=dict)  # the best fleet of each phase's mode
    _pruned: dict[Option, float] = field(default_factory=dict)  # with the share that each attained
    _read: set[tuple[Phase, int]] = field(default_factory=set)

    def try_starts(self, starts: Iterable[Start], limit: float = math.inf, share: float = 1.0) -> None:
        """Those that no worker has tried. They go past the limit until some fleet is known."""
        for phase, start in starts:
            study = self.studies[phase]
            if self._spent(limit, share) and self._leaders:
                break
            if all(trial.user_attrs.get("start") != start for trial in _finished(study)):
                study.enqueue_trial(start, {"start": start})
                study.optimize(partial(self._try, phase), n_trials=1)
        self._read_studies()

    def climb(self, limit: int, share: float = 1.0) -> int:
        """Try the neighbours of each phase's best pools until those stay the best. Returns as `sample` does.

        The sampler finds the region, but most trials are pruned, which tells it too little to find the top.
        """
        climbed: set[Option] = set()
        while fresh := [option for option in self._best_pools() if option not in climbed]:
            climbed.update(fresh)
            neighbours = (own for option in fresh for own in self.pools[option.phase].neighbours(option))
            self.try_starts(neighbours, limit, share)
        return self._read_studies()

    def _best_pools(self) -> list[Option]:
        """By goodput per GPU, with the part of the misses that the leading fleet gives their phase.

        The phase with more GPUs comes first, since it has more to gain.
        """
        best = []
        shares = {phase: fleet.gpus_of(phase) / fleet.gpus for phase, fleet in self._leaders.items()}
        for phase in sorted(filter(self._has_hope, shares), key=lambda phase: -shares[phase]):
            part = self._leaders[phase].parts[phase]
            rates = {o: np.interp(part, PARTS, curve) / o.gpus for o, curve in self.curves.items() if o.phase == phase}
            best += sorted(rates, key=lambda option: -rates[option])[: math.ceil(CLIMBERS * shares[phase])]
        return best

    def sample(self, limit: int, share: float = 1.0) -> int:
        """The phases take turns, for this share of the limit. Returns how many trials the studies have finished."""
        for phase in filter(self._has_hope, itertools.cycle(self.studies)):
            if self._spent(limit, share):
                break
            self.studies[phase].optimize(partial(self._try, phase), n_trials=1)
        return self._read_studies()

    def _spent(self, limit: float, share: float = 1.0) -> bool:
        spent = max(self._read_studies(), self.replayed // REQUESTS_PER_TRIAL)
        if self.progress:
            self.progress(int(min(spent, limit)), int(limit))
        return spent >= limit * share

    def _has_hope(self, phase: Phase) -> bool:
        merits = {own: 1 / fleet.gpus if self.goal.demand else fleet.rate for own, fleet in self._leaders.items()}
        return merits.get(phase, math.inf) >= HOPELESS * max(merits.values(), default=0)

    def _try(self, phase: Phase, trial: optuna.Trial) -> float:
        from optuna import TrialPruned

        pools, leader = self.pools[phase], self._leaders.get(phase)
        chosen = pools.nearest(lambda name, low, high: trial.suggest_int(name, low, high, log=low > 0))
        if leader and pools.gpus(chosen) > GROWTH * leader.gpus_of(phase):
            raise TrialPruned
        if not (option := pools.option(chosen)).batch:
            raise TrialPruned
        if (curve := self.curves.get(option)) is None and (curve := self._replay(option, leader)) is None:
            trial.report(self._pruned[option], step=0)  # the sampler ranks pruned trials by it
            raise TrialPruned
        trial.set_user_attr("curve", curve.tolist())
        return float(curve.mean() / option.gpus)

    def _replay(self, option: Option, leader: Candidate | None) -> Floats | None:
        """As many instances as would take the leader's place. None if the first replay rules them out."""
        if option in self._pruned:
            return None
        goal, room = self.goal, leader.gpus_of(option.phase) if leader else self.pools[option.phase].usual_gpus
        count = max(1, round(room / option.gpus))
        steady, load = goal.steady({option: count}, SHORT), None
        if leader:
            load = CONTENDING * (goal.demand or leader.rate) * count * option.gpus / room
            attained = steady.attainment(load, goal.task.slo)
            if 1 - attained > (leader.parts[option.phase] + SPARE_PART) * (1 - goal.aim):
                self._pruned[option] = attained
        curve = None if option in self._pruned else goodput_curve(goal, steady, load) / count
        self.replayed += steady.replayed
        return curve

    def _read_studies(self) -> int:
        """Take in the trials that anyone has completed since the last time. Returns how many are finished."""
        finished = [(phase, trial) for phase, study in self.studies.items() for trial in _finished(study)]
        for phase, trial in finished:
            if "curve" in trial.user_attrs and (phase, trial.number) not in self._read:
                self._read.add((phase, trial.number))
                if (option := self.pools[phase].of(trial.params)).batch and option not in self.curves:
                    self.curves[option] = np.array(trial.user_attrs["curve"])
                    self._update_leader(phase)
        return len(finished)

    def _update_leader(self, phase: Phase) -> None:
        phases = next([role.phase for role in roles] for roles in MODES.values() if ROLES[phase] in roles)
        own = sorted((option for option in self.curves if option.phase in phases), key=lambda o: self.curves[o].sum())
        best_of_each_size = {(option.phase, option.gpus): option for option in own}.values()
        if fleets := ranked(self.goal, {option: self.curves[option] for option in best_of_each_size}):
            self._leaders |= dict.fromkeys(phases, fleets[0])


def _finished(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    return [trial for trial in study.get_trials(deepcopy=False) if trial.state.is_finished()]
