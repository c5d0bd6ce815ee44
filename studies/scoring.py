"""Scores given instances: speed, its interval, and whether each would run."""

from collections.abc import Sequence

import numpy as np

from constraints import Slo, batch_checks, layout_checks, reasons
from costmodel.calibration.profile import Profile
from costmodel.calibration.uncertainty import interval
from costmodel.serving import Estimates, estimate
from costmodel.specs import GIB, Spec
from studies.points import Batch, Point, batches


class Score(Spec):
    tok_s_per_gpu: float
    low: float  # of the 80% interval of tok_s_per_gpu
    high: float
    tpot_ms: float | None
    ttft_ms: float | None
    memory_gib: float
    imbalance: float
    bottleneck: str
    fits: bool
    reason: str | None  # why it does not
    extrapolation: str | None


def score(points: Sequence[Point], profile: Profile) -> list[Score]:
    by_row = {row: own for b in batches(points, profile) for row, own in zip(b.rows, score_batch(b)[0], strict=True)}
    return [by_row[row] for row in range(len(points))]


def score_batch(batch: Batch) -> tuple[list[Score], Estimates]:
    system, size = batch.system, len(batch.rows)
    c = batch.candidates(system)
    e = estimate(system, c)
    checks = [*layout_checks(system, c), *batch_checks(system, c, e, Slo())]
    figures = (e.tok_s_per_gpu, e.tpot_s, e.ttft_s, e.memory.total, e.step.work.imbalance, e.step.bottleneck())
    rate, tpot_s, ttft_s, memory, imbalance, bottleneck = (np.broadcast_to(figure, size) for figure in figures)
    scores = []
    for i in range(size):
        factor, unmeasured = interval(system, c.column("ep")[i])
        broken = reasons(checks, size, i)
        own = Score(
            tok_s_per_gpu=rate[i],
            low=rate[i] / factor,
            high=rate[i] * factor,
            tpot_ms=tpot_s[i] * 1e3 or None,
            ttft_ms=ttft_s[i] * 1e3 or None,
            memory_gib=memory[i] / GIB,
            imbalance=imbalance[i],
            bottleneck=bottleneck[i],
            fits=not broken,
            reason=broken or None,
            extrapolation="; ".join(unmeasured) or None,
        )
        scores.append(own)
    return scores, e
