"""A running deployment in the search's terms: each pool is a space that is pinned to its one layout.

Freeing some pins then gives the best fleet that differs only in those settings.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from constraints import Slo, attention_tp_checks, passing
from costmodel.arrays import one
from costmodel.delivery import Delivery, predict
from costmodel.errors import Infeasible
from costmodel.layout import FIELDS
from costmodel.roles import ROLES, Mode, Phase
from costmodel.specs import Balancing
from costmodel.system import System
from moeplan.documents import tasks
from moeplan.documents.problem import Problem
from moeplan.launch.reading.running import RunningPool, Settings
from optimizer.arrangements import Arrangement, Part
from optimizer.fleet import Fleet, Preference
from optimizer.fleet.sizing import smallest_with
from optimizer.goal import Goal
from optimizer.judges import Judge
from optimizer.option import instances_of
from optimizer.placer import Effort
from optimizer.promise import Promise
from optimizer.search import Search
from optimizer.space import Space
from optimizer.sweep import Sweep
from optimizer.task import Pins, Task
from studies.held_hits import lacks_room
from studies.points import Point, batches
from studies.pools import PoolSummary, describe


class Variant(NamedTuple):
    """A fleet, and what it delivers at full load."""

    search: Search
    fleet: Fleet
    delivery: Delivery
    pools: list[PoolSummary]

    @classmethod
    def of(cls, search: Search, fleet: Fleet) -> Self:
        delivery = predict(fleet.deployment, search.task.traffic)
        return cls(search, fleet, delivery, describe([fleet], [delivery])[0])

    @property
    def lacks_room_for_hits(self) -> bool:
        return lacks_room(self.fleet.deployment, self.delivery, self.delivery.requests_per_s, self.search.task.traffic)


@dataclass(frozen=True)
class Workbench:
    problem: Problem
    task: Task  # with the running systems, pinned to the running layouts and counts
    pools: Mapping[Phase, RunningPool]  # prefill's first

    @classmethod
    def of(cls, problem: Problem, free: Task, running: Sequence[RunningPool]) -> Self:
        """The workbench of the running pools. A phase's largest pool stands for all of its GPUs."""
        pools = {}
        systems = {}
        pins = {}
        for phase in dict.fromkeys(pool.settings.phase for pool in running):
            phase_pools = [pool for pool in running if pool.settings.phase == phase]
            pool = max(phase_pools, key=lambda pool: pool.instances * pool.settings.gpus)
            instances = sum(pool.instances * pool.settings.gpus for pool in phase_pools) // pool.settings.gpus
            if pool.expert_slots:  # the files could not tell how many of those are redundant
                redundant = max(pool.expert_slots - free.systems[phase].model.experts, 0)
                pool = replace(pool, settings=pool.settings.replace(redundant_experts=redundant))
            pools[phase] = replace(pool, instances=instances)
            systems[phase] = free.systems[phase].replace(
                a2a_library=pool.settings.a2a_library or problem.a2a_library,
                balancing=_balancing(pool, free.placers[phase].running is not None, bool(problem.loads_of(phase))),
                unequal_tp=len({pool.settings.attention_tp for pool in running}) > 1,
                min_context=0,
            )
            pins[phase] = _pins(systems[phase], pool.settings) | {"instances": (instances,)}
        task = replace(free, systems=systems, pins=pins, running=frozenset(pools), max_instance_gpus=None)
        prefilling = next(iter(pools.values())).settings
        has_dp_ranks = prefilling.gpus > prefilling.attention_tp * prefilling.pp  # and its hits were reached with them
        task = replace(task, promise=Promise(free.slo), attention_ffn=False, trusts_router=has_dp_ranks)
        return cls(problem, task, pools)

    @property
    def context_limit(self) -> int | None:
        """The longest request that the flags allow, if they set a limit."""
        limits = (pool.settings.max_context for pool in self.pools.values())
        return min((limit for limit in limits if limit), default=None)

    @cached_property
    def today(self) -> Variant | None:
        """The deployment within the SLOs and its batch limits. None if no batch keeps them."""
        return self._within(self.task.slo)

    @cached_property
    def full(self) -> Variant | None:
        """The deployment at its batch limits, or where its memory is full. None if it does not fit."""
        return self._within(Slo())

    def _within(self, slo: Slo) -> Variant | None:
        """The deployment at the largest batches that keep these SLOs and that its flags allow."""
        task = replace(self.task, promise=Promise(slo))
        unlimited = self._as_pinned(task)
        if not unlimited:
            return None
        pins = dict(task.pins)
        for option in unlimited.fleet.options:
            field = ROLES[option.phase].batch_field
            limit = getattr(self.pools[option.phase].settings, field)
            if limit and limit < one(instances_of([option]).column(field)):
                pins[option.phase] = {**pins[option.phase], field: (limit,)}
        return self._as_pinned(replace(task, pins=pins))

    def _as_pinned(self, task: Task) -> Variant | None:
        """The task's pinned fleet, on as many GPUs as its instances need in their racks."""
        search = _search(task, self.problem.seed)
        for sweep in search.sweeps.values():
            sweep.place(sweep.rows.tolist(), Effort.QUICK)
        menu = [part.leaders(Effort.QUICK, by_family=False) for part in search.arrangements[0].parts]
        if not all(menu):
            return None
        options = tuple(max(leaders, key=lambda option: -option.fewest)._replace(fewest=1) for leaders in menu)
        fleet = smallest_with(
            options,
            [pool.instances for pool in self.pools.values()],
            tasks.budget(self.problem.replace(mode="auto", pin=())),
            0,
        )
        return Variant.of(search, fleet) if fleet else None

    def with_placement(self, phase: Phase) -> Self:
        """The workbench with our placement of the experts in that pool."""
        systems = {**self.task.systems, phase: self.task.systems[phase].replace(balancing="placement")}
        return replace(self, task=replace(self.task, systems=systems))

    def with_hits_that_fit(self) -> Self:
        """For cache hits that were not measured."""
        variant = self.today or self.full
        if not (variant and variant.lacks_room_for_hits):
            return self
        traffic = self.task.traffic.answered_at(variant.delivery.tpot_s)
        return replace(self, task=replace(self.task, traffic=traffic))

    def with_tpot(self, tpot_s: float) -> Self:
        return replace(self, task=replace(self.task, promise=Promise(Slo(tpot_s, self.task.slo.ttft_s))))

    def best_with(self, freed: Mapping[Phase, Collection[str]], **changes: Any) -> Variant | None:
        """The best fleet when these phases' `freed` fields and batches are free, and their systems have `changes`."""
        task = self.task
        today = self.today or self.full
        if today is None:
            return None
        pins = {**today.search.task.pins}
        systems = {
            phase: system.replace(**changes) if phase in freed else system for phase, system in task.systems.items()
        }
        for phase, fields in freed.items():
            pins[phase] = {name: values for name, values in task.pins[phase].items() if name not in fields}
        is_new = {phase for phase, fields in freed.items() if changes or set(fields) & set(FIELDS)}
        if any("attention_tp" in fields for fields in freed.values()):
            systems = {phase: system.replace(unequal_tp=True) for phase, system in systems.items()}
        try:
            search = _search(
                replace(task, systems=systems, pins=pins, running=task.running - is_new), self.problem.seed
            )
        except Infeasible:
            return None
        budget = today.fleet.budget
        fleet = search.propose_placed(Goal(budget, Preference()))
        return Variant.of(search, fleet) if fleet and fleet.gpus <= today.fleet.gpus else None


def point_of(system: System, settings: Mapping[str, Any]) -> Point:
    """One instance on this system. What `settings` leaves out is as the engine has it."""
    fields = {name: value for name, value in vars(system).items() if name in Point.model_fields}
    fields |= {name: value for name, value in settings.items() if name in Point.model_fields and value is not None}
    return Point.parse(fields, f"the {system.phase} pool")


def _pins(system: System, settings: Settings) -> dict[str, tuple[float, ...]]:
    """Pins that fix every field of a running pool but its batch."""
    names = [name for name, declared in FIELDS.items() if system.role in declared.roles]
    given = settings.model_dump(include=set(names)) | {"batch_per_gpu": 1 if system.role.decodes else None}
    [(_, c, _)] = batches([point_of(system, given)], system.profile)
    return {name: (one(c.column(name)),) for name in names if name != system.role.batch_field}


def _balancing(pool: RunningPool, is_placement_read: bool, has_loads: bool) -> Balancing | None:
    """How a running pool balances its experts. None where it is as good as a plan assumes, for all that is known."""
    if pool.settings.balancer:
        return "balancer" if has_loads else None
    return None if pool.placement and not is_placement_read else "none"


def _search(task: Task, seed: int) -> Search:
    """A search at full load, with one part for each pool that runs, even if that is only one of two phases."""
    sweeps = {phase: Sweep(Space(task, phase)) for phase in task.systems}
    parts = [Part(sweep, sweep.rows) for sweep in sweeps.values()]
    mode: Mode = "disaggregated" if parts[0].space.system.role.disaggregated else "aggregated"
    ways = [Arrangement(mode, pair) for pair in _paired(parts, task.pins)]
    return Search(task, sweeps, ways, Judge(), seed)


def _paired(parts: Sequence[Part], pins: Mapping[Phase, Pins]) -> list[tuple[Part, ...]]:
    """Attention TPs that run together are known to pair. Others must pass the engine's rules."""
    if len(parts) == 1 or all("attention_tp" in phase_pins for phase_pins in pins.values()):
        return [tuple(parts)]
    prefill, decode = parts
    senders = prefill.space.layouts
    tps = decode.space.layouts.column("attention_tp")
    return [
        (
            prefill.only(passing(attention_tp_checks(prefill.space.system, senders, tp), len(senders))),
            decode.only(tps == tp),
        )
        for tp in np.unique(tps)
    ]
