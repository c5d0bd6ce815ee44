"""The order of a comparison's plans, and how likely its first is to be better than each."""

from collections.abc import Sequence

import numpy as np

from costmodel.arrays import Floats
from moeplan.api.comparison import RankedBy, RankedPlan
from moeplan.documents import tasks
from moeplan.documents.problem import Problem
from moeplan.documents.purchase import lots
from studies.outlook import Outlook, Promised, factors, outlooks


def ranked_by(problem: Problem) -> RankedBy:
    if problem.price:
        return "cost"
    if problem.demand:
        return "GPUs"
    return "goodput" if problem.attain else "throughput"


def ranked(plans: Sequence[RankedPlan]) -> list[RankedPlan]:
    """The plans, best first. Each of the others has the chance that the first is really better."""
    plans = sorted(plans, key=lambda plan: _sort_keys(plan, np.ones(1))[:, 0].tolist())
    best, *others = plans
    drawn = factors([_outlook(plan) for plan in plans])
    first = _sort_keys(best, drawn[0])
    chances = [_share_won(first, _sort_keys(plan, factor)) for plan, factor in zip(others, drawn[1:], strict=True)]
    return [best, *(plan.replace(chance_first_is_better=chance) for plan, chance in zip(others, chances, strict=True))]


def _sort_keys(plan: RankedPlan, factor: Floats) -> Floats:
    """A plan's keys at `factor` times its predicted output: [key, draw]. Less is better; later keys break ties."""
    tok_s = factor * (plan.goodput.tok_s if plan.goodput else plan.surviving_tok_s or plan.tok_s)
    hourly = plan.purchase.cost_per_hour
    with np.errstate(divide="ignore"):
        if plan.problem.demand:  # spare capacity is paid for, but its output is not counted on
            return np.array([_outlay(plan, factor), plan.gpus.used / factor, -tok_s])
        return np.array([hourly / tok_s, -tok_s] if hourly else [-tok_s])


def _outlay(plan: RankedPlan, factor: Floats) -> Floats:
    """The hourly cost of the whole nodes or racks that the demand then needs; without prices, their GPUs."""
    outlay = np.zeros(len(factor))
    for lot in lots(plan):
        unit_gpus = lot.gpu.domain_gpus
        filled_gpus = max(lot.used_gpus, lot.gpus - unit_gpus + 1)  # gaps between instances count too
        outlay += np.ceil(filled_gpus / factor / unit_gpus) * unit_gpus * (lot.price or 1.0)
    return outlay


def _share_won(first: Floats, other: Floats) -> float:
    """The share of the draws in which the first plan's sort keys win. A tie in all keys counts half."""
    won = np.full(first.shape[1], 0.5)
    for ours, theirs in zip(first[::-1], other[::-1], strict=True):
        won = np.where(ours == theirs, won, ours < theirs)
    return round(float(won.mean()), 2)


def _outlook(plan: RankedPlan) -> Outlook:
    problem = plan.problem
    deployment = plan.deployment(tasks.systems(problem, plan.workload))
    return outlooks([Promised(deployment, plan.workload, tasks.promise(problem).slo)])[0]
