"""The one search: propose the best fleet by hopeful figures, find out its real ones, and propose again.

Two things are too slow to find out for every layout: its experts' placement, and its replay. Until then it is scored
with a lower bound on imbalance, and with a hopeful load. So a proposal whose figures are all real is the best fleet.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self, TypeVar

from costmodel.arrays import Flags
from costmodel.delivery import is_exact
from costmodel.errors import Infeasible
from costmodel.roles import DECODE, PREFILL, Phase
from optimizer.arrangements import Arrangement, Part, arrangements, unpaired
from optimizer.fleet import Fleet
from optimizer.goal import Goal
from optimizer.judges import Inquiry, Judge, ReplayJudge, Verdict
from optimizer.option import Menu, Option
from optimizer.placer import Effort, Placing
from optimizer.space import Space
from optimizer.sweep import Sweep
from optimizer.task import Task
from optimizer.trials import Trials

MAX_GAP = 0.01  # a search with trials to spare goes on exhaustively if its optimality gap is wider
# A proposal is judged if it is believed to beat the best fleet so far by this factor. Long replays are dearer.
LEAST_GAIN_TO_TRY, LEAST_GAIN_TO_CONFIRM = 1.01, 1.03
MOST_CONFIRMED = 3


class Choice(Protocol):
    """A fleet, or any other answer that rests on some options."""

    @property
    def options(self) -> Sequence[Option]: ...


C = TypeVar("C", bound=Choice)


@dataclass(frozen=True)
class Search:
    task: Task
    sweeps: Mapping[Phase, Sweep]
    arrangements: Sequence[Arrangement]
    judge: Judge
    seed: int
    trials: Trials | None = None  # without them it is exhaustive: it makes no quick placements

    @classmethod
    def start(cls, task: Task, seed: int = 0, unchanged: Iterable[Sweep] = ()) -> Self:
        """Sweeps every layout, with no placement computed yet. The `unchanged` sweeps are reused."""
        known = {sweep.space.phase: sweep for sweep in unchanged}
        sweeps = {}
        faults = []
        for phase in task.systems:
            try:
                sweeps[phase] = known.get(phase) or Sweep(Space(task, phase))
            except Infeasible as fault:
                faults.append(fault)
        ways = list(arrangements(sweeps))
        if not ways:
            raise faults[0] if faults else unpaired(sweeps[PREFILL.phase].space, sweeps[DECODE.phase].space)
        replays = task.promise.share or task.traffic.requests_differ
        return cls(task, sweeps, ways, ReplayJudge(task.promise, seed) if replays else Judge(), seed)

    def best(self, goal: Goal) -> Verdict | None:
        """The best fleet, with final placements and confirmed by the judge.

        If the closed form is not exact for that fleet, the search runs again and judges by replay.
        """
        best = self._best(goal)
        if not best or self.judge.replays or is_exact(best.fleet.deployment, self.task.traffic):
            return best
        return replace(self, judge=ReplayJudge(self.task.promise, self.seed))._best(goal)

    def _best(self, goal: Goal) -> Verdict | None:
        if not self.trials:
            if self.judge.replays:
                self._improve(goal, Effort.FINAL)
            return self._improve(goal, Effort.FINAL, confirm=True)
        self._improve(goal, Effort.QUICK)
        best = self._improve(goal, Effort.FINAL, min_effort=Effort.QUICK, confirm=True)
        if best and (self.judge.replays or self.trials.are_spent):
            return best
        exhaustive = replace(self.at_bounds(), trials=None)  # what lost with a quick placement may win with its final
        bound = exhaustive.propose(goal)
        if not bound or (best and _gap(goal, bound, best.fleet) <= MAX_GAP):
            return best
        return exhaustive._improve(goal, Effort.FINAL, confirm=True)

    def _improve(
        self, goal: Goal, effort: Effort, min_effort: Effort = Effort.BOUND, confirm: bool = False
    ) -> Verdict | None:
        """Judges proposals until one serves the demand, or none promises more than the best so far."""
        trials = None if confirm else self.trials
        inquiry = Inquiry(self.task.traffic, goal.demand, goal.lost_nodes, confirm)
        best = None
        best_score = 0.0
        judged = []

        def propose() -> Fleet | None:
            self._read_trials()
            if confirm:
                return self.propose(goal, min_effort, hopeful=False) or self.propose(goal, min_effort)
            return None if trials and trials.are_spent else self.propose(goal, min_effort)

        while fleet := self.until_placed(propose, effort, trials):
            least_gain = LEAST_GAIN_TO_CONFIRM if confirm else LEAST_GAIN_TO_TRY
            if fleet in judged or (best and goal.preference.score(fleet) <= least_gain * best_score):
                break
            verdict = self.judge.verdict(fleet, inquiry)
            judged.append(fleet)
            if trials and verdict.findings:
                trials.record(fleet, verdict.rate, replays=verdict.findings, promise=repr(self.task.promise))
            if goal.demand is not None:
                if verdict.serves(goal.demand):
                    return verdict
            else:
                score = verdict.rate * goal.preference.discount(fleet)
                if score > best_score:
                    best = verdict
                    best_score = score
            if best and (not self.judge.replays or (confirm and len(judged) >= MOST_CONFIRMED)):
                break
        return best

    def propose(self, goal: Goal, min_effort: Effort = Effort.BOUND, hopeful: bool = True) -> Fleet | None:
        """The best fleet by what is known so far, over the layouts that have a placement of at least `min_effort`."""
        return goal.best_fleet(self.menus(goal.by_family, min_effort, hopeful))

    def menus(self, by_family: bool, min_effort: Effort, hopeful: bool) -> list[Menu]:
        """The options that a best fleet could use, at the loads that they are believed to take."""
        each_family = by_family or bool(self.task.promise.share)
        menus = ([part.leaders(min_effort, each_family) for part in way.parts] for way in self.arrangements)
        believed = (self.judge.menus(menu, by_family, hopeful) for menu in menus if all(menu))
        return [menu for divisions in believed for menu in divisions]

    def propose_placed(self, goal: Goal) -> Fleet | None:
        """The best proposal whose experts have real placements, though quick ones."""
        return self.until_placed(lambda: self.propose(goal), Effort.QUICK)

    def until_placed(self, choose: Callable[[], C | None], effort: Effort, trials: Trials | None = None) -> C | None:
        """Choose, compute the placements that the choice assumed, and choose again, until they change nothing."""
        while choice := choose():
            if all(self.sweeps[option.phase].is_placed(option.row, effort) for option in choice.options):
                break
            self.place(choice.options, effort)
            if trials and isinstance(choice, Fleet):
                imbalances = {_key(option.phase, option.placing): self.packing(option) for option in choice.options}
                trials.record(choice, choice.rate(), imbalances=imbalances)
            if all(option.packing == self.packing(option) for option in choice.options):
                break
        return choice

    def place(self, options: Iterable[Option], effort: Effort) -> None:
        for option in options:
            self.sweeps[option.phase].place([option.row], effort)

    def packing(self, option: Option) -> float:
        """The imbalance of the option's placement, as far as it is known now."""
        return float(self.sweeps[option.phase].packing_of(option.row))

    def at_bounds(self) -> Self:
        """The search as it was before any placement."""
        sweeps = {phase: sweep.at_bounds() for phase, sweep in self.sweeps.items()}
        ways = [
            way._replace(parts=tuple(part._replace(sweep=sweeps[part.space.phase]) for part in way.parts))
            for way in self.arrangements
        ]
        return replace(self, sweeps=sweeps, arrangements=ways)

    def at_full_load(self) -> Self:
        """The search with the options' capacities as their rates, whatever the promise. The two share placements."""
        return replace(self, judge=Judge(), trials=None)

    def only(self, allows: Callable[[Arrangement], bool]) -> Self:
        return replace(self, arrangements=list(filter(allows, self.arrangements)))

    def within(self, allowed: Mapping[Phase, Flags]) -> Self:
        """The search with only the allowed layouts in these phases."""

        def narrowed(part: Part) -> Part:
            return part.only(allowed[part.space.phase]) if part.space.phase in allowed else part

        ways = (way._replace(parts=tuple(map(narrowed, way.parts))) for way in self.arrangements)
        return replace(self, arrangements=[way for way in ways if all(len(part.rows) for part in way.parts)])

    def arrangement_of(self, fleet: Fleet) -> Arrangement:
        decoder = fleet.options[-1]
        ways = (way for way in self.arrangements if way.decoding.space is decoder.space)
        return next(way for way in ways if decoder.row in way.decoding.rows)

    def _read_trials(self) -> None:
        """Takes in what any worker has found."""
        news = list(self.trials.news()) if self.trials else []
        for findings in news:
            if findings.get("promise") == repr(self.task.promise):
                self.judge.learn(findings["replays"])
        found = {key: value for findings in news for key, value in findings.get("imbalances", {}).items()}
        if found:
            for phase, sweep in self.sweeps.items():
                keys = (_key(phase, placing) for placing in sweep.space.placings)
                sweep.update({index: found[key] for index, key in enumerate(keys) if key in found}, Effort.QUICK)


def _gap(goal: Goal, bound: Fleet, fleet: Fleet) -> float:
    if goal.demand is None:
        return goal.preference.score(bound) / goal.preference.score(fleet) - 1
    return fleet.budget.total / bound.budget.total - 1


def _key(phase: Phase, placing: Placing) -> str:
    """The name of a placement in a stored study."""
    topology = placing.topology
    shape = f"{topology.gpus}+{topology.redundant} nodes={topology.nodes} groups={topology.groups}"
    balancing = "" if placing.balancing == "placement" else f" {placing.balancing}"
    return f"{phase} {shape} {topology.dispatch}{balancing}"
