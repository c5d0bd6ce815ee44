"""What a proposed fleet really takes within the promise.

The closed form says so where it is exact, and only the mean request is promised anything. Everything
else is replayed.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from costmodel.delivery import Delivery, is_exact, predict_all
from costmodel.deployment import Deployment
from costmodel.serving.prefill import lone_prefill_s
from costmodel.traffic import Traffic
from optimizer.beliefs import Beliefs, Curve, finding
from optimizer.fleet import Fleet
from optimizer.option import Menu, Option, instances_of, undominated
from optimizer.promise import Promise

if TYPE_CHECKING:
    from optimizer.replay import Attainment
    from optimizer.replay.run import Run

EXPLORING_REPLAYS = 60  # by then, an untried option is no longer hoped to be better than its neighbour
LEAST_LOAD = 0.01  # an option that would need a lighter one is given up
HIT_RATE_MARGIN = 1.1  # a fleet's hits are settled at this multiple of its believed rate, in case it takes more


def deliver(deployments: Sequence[Deployment], traffic: Traffic, seed: int = 0) -> list[Delivery]:
    """What each deployment delivers at full load: in closed form where that is exact, and else by replay."""
    exact = [deployment for deployment in deployments if is_exact(deployment, traffic)]
    predicted = iter(predict_all([(deployment, traffic) for deployment in exact]))
    return [
        next(predicted) if is_exact(deployment, traffic) else _simulated(deployment, traffic, seed)
        for deployment in deployments
    ]


def _simulated(deployment: Deployment, traffic: Traffic, seed: int) -> Delivery:
    from optimizer.replay import simulate

    return simulate(deployment, traffic, seed=seed)


class Verdict(NamedTuple):
    fleet: Fleet
    rate: float  # requests per second within the promise; under a demand, at most that
    attainment: float | None = None  # the share within the SLOs, in the long replays that confirmed the rate
    most_missed: str | None = None  # the SLO that was missed most there, if any was
    findings: tuple[dict[str, Any], ...] = ()  # what it added to the beliefs

    def serves(self, demand: float) -> bool:
        return self.rate >= demand * (1 - 1e-9)


class Inquiry(NamedTuple):
    """What a judge is asked of a fleet."""

    traffic: Traffic
    demand: float | None = None  # None asks for the fleet's highest rate
    lost_nodes: int = 0
    confirm: bool = False


class Judge:
    """Judges by the closed form, which is what the options' capacities already are."""

    replays = False

    def menus(self, menu: Menu, by_family: bool, hopeful: bool) -> list[Menu]:
        """The menu at the loads that are believed to keep the promise. `hopeful` admits untried options."""
        return [menu]

    def verdict(self, fleet: Fleet, inquiry: Inquiry) -> Verdict:
        return Verdict(fleet, min(fleet.rate(inquiry.lost_nodes), inquiry.demand or math.inf))

    def learn(self, findings: list[dict[str, Any]]) -> None:
        """Takes in the findings of another worker's verdicts."""

    def fork(self) -> Self:
        """A judge for other traffic, which starts with this one's beliefs."""
        return self


class ReplayJudge(Judge):
    """Every replay corrects the beliefs that led to its fleet, so the next proposal is a better one."""

    replays = True

    def __init__(self, promise: Promise, seed: int) -> None:
        self.promise = promise
        self.seed = seed
        self.beliefs = Beliefs(promise.most_load)
        self.idle_runs: list[Run] = []  # one for each fleet that was tried
        self._verdicts: dict[tuple[Any, ...], Verdict] = {}
        self._long_prompt_s: dict[Option, float] = {}

    def menus(self, menu: Menu, by_family: bool, hopeful: bool) -> list[Menu]:
        """One menu for each way to divide the allowed misses between the pools."""
        menu = [self._quick_enough(menu[0]), *menu[1:]]
        hope = max(1 - len(self._verdicts) / EXPLORING_REPLAYS, 0.0) if hopeful else None
        loads = [self.beliefs.loads(options, hope) for options in menu]
        loads = [pool_loads * (pool_loads > LEAST_LOAD) for pool_loads in loads]
        divisions = zip(loads[0].T, loads[1].T[::-1], strict=True) if len(menu) > 1 else [(loads[0][:, -1],)]
        distinct = {np.concatenate(division).tobytes(): division for division in divisions}
        return [
            [undominated(options, pool_loads, by_family) for options, pool_loads in zip(menu, division, strict=True)]
            for division in distinct.values()
        ]

    def _quick_enough(self, options: Sequence[Option]) -> Sequence[Option]:
        """Drops the options that an idle instance shows to be too slow for a trace's long prompts, to save replays.

        If all are, the quickest stays, so that its replay can say what would work.
        """
        trace = options[0].space.task.traffic.trace
        share = self.promise.share
        if not (trace and share and math.isfinite(self.promise.slo.ttft_s)) or self.promise.of_idle:
            return options
        new = [option for option in options if option not in self._long_prompt_s]
        if new:
            new_len = float(np.quantile(trace.input_len - trace.cached_len, share, method="lower"))
            c = instances_of(new).replace(input_len=new_len, new_len=new_len, prefill_context=new_len / 2)
            times_s = lone_prefill_s(new[0].space.system, c.replace(context_spread=0.0))
            self._long_prompt_s |= zip(new, np.broadcast_to(times_s, len(new)).tolist(), strict=True)
        limit_s = max(self.promise.slo.ttft_s, min(self._long_prompt_s[option] for option in options))
        return [option for option in options if self._long_prompt_s[option] <= limit_s]

    def verdict(self, fleet: Fleet, inquiry: Inquiry) -> Verdict:
        options = tuple(option._replace(load=1.0) for option in fleet.options)
        confirm = inquiry.confirm and self.promise.share is not None
        key = options, fleet.survivors(inquiry.lost_nodes), id(inquiry.traffic), inquiry.demand, confirm
        if key in self._verdicts:
            return self._verdicts[key]._replace(fleet=fleet, findings=())
        verdict = self._verdicts[key] = self._replayed(fleet, inquiry)
        return verdict if self.beliefs.learn(list(verdict.findings)) else verdict._replace(findings=())

    def learn(self, findings: list[dict[str, Any]]) -> None:
        self.beliefs.learn(findings)

    def fork(self) -> Self:
        other = type(self)(self.promise, self.seed)
        other.beliefs = copy.deepcopy(self.beliefs)
        other.idle_runs = self.idle_runs
        return other

    def _replayed(self, fleet: Fleet, inquiry: Inquiry) -> Verdict:
        from optimizer.replay import Attainment, Simulation

        traffic, demand, lost_nodes, confirm = inquiry
        believed = fleet.rate(lost_nodes)
        traffic = traffic.at(demand or HIT_RATE_MARGIN * believed) if self.promise.share else traffic
        simulation = Simulation(fleet.deployment.without(lost_nodes), traffic, self.seed)
        saturated = zip(simulation.delivery.instance_rates, fleet.options, strict=True)
        curves = [Curve(self.promise.most_load * rate / option.capacity) for rate, option in saturated]
        if self.promise.share:
            attainment = Attainment(simulation, self.promise, confirm)
            verdict = _attained(fleet, attainment, demand, believed)
            self.idle_runs.append(simulation.idle)
            pools = list(zip(curves, fleet.options, fleet.survivors(lost_nodes), strict=True))
            for rate, misses in {0.0: attainment.idle_misses, **attainment.misses}.items():
                for (curve, option, count), pool_misses in zip(pools, misses[-len(pools) :].tolist(), strict=True):
                    curve.misses[float(rate / (count * option.capacity))] = pool_misses
        else:
            verdict = Verdict(fleet, min(simulation.delivery.requests_per_s, demand or math.inf))
        return verdict._replace(findings=tuple(map(finding, fleet.options, curves)))


def _attained(fleet: Fleet, attainment: Attainment, demand: float | None, believed: float) -> Verdict:
    if demand and not attainment.holds(demand):
        if not attainment.runs:  # it may be far off, and the beliefs should know how far
            replace(attainment, confirms=False).highest_rate(near=demand)
        return Verdict(fleet, 0.0)
    rate = demand or attainment.highest_rate(near=believed)
    if not (runs := attainment.runs.get(rate)):
        return Verdict(fleet, rate)
    slo = attainment.promise.slo
    late = sum(int((run.ttft_s > slo.ttft_s).sum()) for run in runs)
    slow = sum(int((run.tpot_s > slo.tpot_s).sum()) for run in runs)
    if late == slow == 0:
        most_missed = None
    elif late > slow:
        most_missed = "ttft"
    else:
        most_missed = "tpot"
    return Verdict(fleet, rate, float(np.mean([run.within(slo).mean() for run in runs])), most_missed)
