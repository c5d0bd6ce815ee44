"""Scores given instances: speed, its interval, and whether each would run."""

from collections.abc import Sequence

import numpy as np

from constraints import Slo, all_reasons, batch_checks, layout_checks
from costmodel.calibration.error import ENDS
from costmodel.calibration.evidence import extrapolations, sites
from costmodel.calibration.intervals import loop_errors
from costmodel.calibration.profile import Profile
from costmodel.closed_loop import ClosedLoops
from costmodel.delivery import predict_all
from costmodel.deployment import Group, as_run
from costmodel.serving import Estimates, estimate
from costmodel.specs import GIB, Spec
from studies.fleets import FleetPoint, cases
from studies.points import Point, batches


class Score(Spec):
    tok_s_per_gpu: float
    low: float  # the low end of the 80% interval of tok_s_per_gpu
    high: float
    tpot_ms: float | None
    ttft_ms: float | None
    memory_gib: float
    imbalance: float
    kv_dtype: str
    bottleneck: str
    fits: bool
    reason: str | None  # why it does not fit
    extrapolation: str | None


def score(points: Sequence[Point], profile: Profile) -> list[Score]:
    by_row: dict[int, Score] = {}
    for batch in batches(points, profile):
        scores, _ = score_batch(batch)
        by_row |= zip(batch.rows, scores, strict=True)
    return [by_row[row] for row in range(len(points))]


def score_batch(batch: Group) -> tuple[list[Score], Estimates]:
    system = batch.system
    size = len(batch.rows)
    c = as_run(system, batch.instances)
    e = estimate(system, c)
    checks = [*layout_checks(system, c), *batch_checks(system, c, e, Slo())]
    figures = (e.tok_s_per_gpu, e.tpot_s, e.ttft_s, e.memory.total, e.step.work.imbalance, e.bottleneck())
    rate, tpot_s, ttft_s, memory, imbalance, bottleneck = (np.broadcast_to(figure, size).tolist() for figure in figures)
    scores = []
    fast, slow = np.exp(system.posterior.quantiles(sites(system, c), ENDS)).tolist()
    for i, (reasons, broken) in enumerate(zip(extrapolations(system, c), all_reasons(checks, size), strict=True)):
        instance_score = Score(
            tok_s_per_gpu=rate[i],
            low=rate[i] / slow[i],
            high=rate[i] / fast[i],
            tpot_ms=tpot_s[i] * 1e3 or None,
            ttft_ms=ttft_s[i] * 1e3 or None,
            memory_gib=memory[i] / GIB,
            imbalance=imbalance[i],
            kv_dtype=system.kv_dtype,
            bottleneck=bottleneck[i],
            fits=not broken,
            reason=broken or None,
            extrapolation="; ".join(reasons) or None,
        )
        scores.append(instance_score)
    return scores, e


class FleetScore(Spec):
    output_tok_s: float
    low: float  # the low end of the 80% interval of output_tok_s
    high: float
    tpot_ms: float
    ttft_ms: float  # the median, with queueing
    reason: str | None  # why an instance would not run
    extrapolation: str | None


def score_fleets(fleets: Sequence[FleetPoint], profile: Profile) -> list[FleetScore]:
    lightest = [point for f in fleets for point in (f.prefill, f.decode.replace(batch_per_gpu=1 / f.decode.gpus))]
    reasons = [instance.reason for instance in score(lightest, profile)]
    served = cases(fleets, profile)
    fast, slow = np.exp(loop_errors(ClosedLoops(served)).requests_per_s).tolist() if served else ([], [])
    return [
        FleetScore(
            output_tok_s=delivery.tok_s,
            low=delivery.tok_s / slow[row],
            high=delivery.tok_s / fast[row],
            tpot_ms=delivery.tpot_s * 1e3,
            ttft_ms=delivery.ttft_s * 1e3,
            reason="; ".join(reason for reason in reasons[2 * row : 2 * row + 2] if reason) or None,
            extrapolation="; ".join(delivery.extrapolations) or None,
        )
        for row, delivery in enumerate(predict_all(served))
    ]
