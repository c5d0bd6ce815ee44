"""Why a plan is what it is: all that the report draws beyond the plan's own figures, small enough for plan.json."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from costmodel.serving import estimate, prompt_wave
from costmodel.specs import Spec, Workload
from optimizer.fleet import Fleet
from optimizer.option import Option
from optimizer.placement import Packing, gpu_loads
from optimizer.placer import Effort
from studies.explain.alternatives import Alternative, Alternatives
from studies.explain.breakdown import Breakdown, breakdown
from studies.explain.pipeline import Pipeline, pipeline
from studies.explain.regimes import RegimeMap, regime_map
from studies.explain.timeline import Timeline, timeline
from studies.pools import PoolSummary

DIGITS = 5  # significant


class Balance(Spec):
    """Each GPU's load over the mean, busiest first, averaged over layers and windows. The first is the imbalance."""

    before: list[float]  # with the experts in checkpoint order
    after: list[float]
    recorded: bool  # otherwise the loads are synthetic


class PoolExplanation(Spec):
    breakdown: Breakdown
    timelines: list[Timeline]  # an aggregated instance has a decode layer and a prefill layer
    balance: Balance
    regimes: RegimeMap
    pipeline: Pipeline | None = None  # of a prompt, where there are several stages


class Explanation(Spec):
    pools: list[PoolExplanation]  # in the order of the plan's
    choices: list[Alternative]
    upgrades: list[Alternative]


def explain(
    fleet: Fleet, pools: Sequence[PoolSummary], workload: Workload, alternatives: Alternatives | None
) -> Explanation:
    explained = [_pool(option, pool, workload) for option, pool in zip(fleet.options, pools, strict=True)]
    return Explanation(
        pools=[_rounded(pool.model_dump()) for pool in explained],
        choices=alternatives.other_choices() if alternatives else [],
        upgrades=alternatives.upgrades() if alternatives else [],
    )


def _pool(option: Option, pool: PoolSummary, workload: Workload) -> PoolExplanation:
    system = option.space.system
    e = estimate(system, pool.candidate(workload))
    passes = [e.step, prompt_wave(system, e.step.work.c).step] if pool.role.prefills and pool.role.decodes else [e.step]
    return PoolExplanation(
        breakdown=breakdown(e),
        timelines=list(map(timeline, passes)),
        balance=_balance(option),
        regimes=regime_map(e.step.work),
        pipeline=pipeline(passes[-1]) if pool.pp > 1 and pool.role.prefills else None,
    )


def _balance(option: Option) -> Balance:
    placer = option.space.placer
    topology = option.placing.topology

    def ranked(packing: Packing) -> list[float]:
        loads = gpu_loads(placer.loads, packing.slots, topology).reshape(-1, topology.gpus)
        loads = np.sort(loads[loads.any(axis=1)])[:, ::-1]
        return (loads / loads.mean(axis=1, keepdims=True)).mean(axis=0).round(3).tolist()

    before, after = placer.in_order(topology), placer.packing(option.placing, Effort.FINAL)
    return Balance(before=ranked(before), after=ranked(after), recorded=placer.recorded)


def _rounded(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _rounded(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_rounded(value) for value in data]
    return float(f"{data:.{DIGITS}g}") if isinstance(data, float) else data
