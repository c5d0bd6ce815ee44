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
    return "cost" if problem.price else "GPUs" if problem.demand else "goodput" if problem.attain else "throughput"


def ranked(plans: Sequence[RankedPlan]) -> list[RankedPlan]:
    """Best first. The others have the chance that it is really better."""
    best, *others = plans = sorted(plans, key=lambda plan: _marks(plan, np.ones(1))[:, 0].tolist())
    drawn = factors([_outlook(plan) for plan in plans])
    first = _marks(best, drawn[0])
    chances = [_share_won(first, _marks(plan, factor)) for plan, factor in zip(others, drawn[1:], strict=True)]
    return [best, *(plan.replace(chance_first_is_better=chance) for plan, chance in zip(others, chances, strict=True))]


def _marks(plan: RankedPlan, factor: Floats) -> Floats:
    """If it delivers `factor` times its prediction: [mark, draw]. Less is better, and later marks break ties."""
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
    """Of the draws, by their marks. A tie in all of them counts half."""
    won = np.full(first.shape[1], 0.5)
    for ours, theirs in zip(first[::-1], other[::-1], strict=True):
        won = np.where(ours == theirs, won, ours < theirs)
    return round(float(won.mean()), 2)


def _outlook(plan: RankedPlan) -> Outlook:
    problem = plan.problem
    deployment = plan.deployment(tasks.systems(problem, plan.workload))
    return outlooks([Promised(deployment, plan.workload, tasks.promise(problem).slo)])[0]
