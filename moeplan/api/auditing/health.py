"""How a deployment is doing: what was measured beside the prediction, and what limits it."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from constraints import Slo
from costmodel.calibration.profile import Profile
from costmodel.delivery import Delivery
from costmodel.layout import FIELDS
from costmodel.roles import Phase
from costmodel.specs import Spec
from moeplan.api.auditing.loads import Seen
from moeplan.api.auditing.workbench import Variant, Workbench, point_of
from moeplan.documents.wording import figure_text
from moeplan.launch.reading.changes import flag_changes
from studies.advice import LEAST_GAIN
from studies.calibration.data import Data, Row
from studies.calibration.surprise import refuse_impossible
from studies.calibration.validation import with_profile
from studies.fleets import FleetPoint
from studies.points import Point
from studies.pools import Cause, PoolSummary
from studies.tune.results import predicted


class Speed(Spec):
    tok_s: float | None
    tpot_ms: float | None
    ttft_ms: float | None


class Pace(Spec):
    """The measured time over that of an ordinary cluster with this deployment, and the 80% interval of that."""

    of: str  # the measurement that is furthest off
    slowdown: float
    low: float
    high: float
    verdict: Literal["slower", "usual", "faster"]


class Limit(Spec):
    pool: Phase
    by: str  # batch_limit, chunk, or the check that a larger batch would fail, such as memory or tpot
    bottleneck: Cause  # what takes the most time there


def limit_of(variant: Variant, seen: Seen) -> Limit:
    """The pool that requests wait for, or else the one that would be full first."""
    pool = max(variant.pools, key=lambda pool: (pool.phase in seen.overloaded, pool.utilization, pool.role.decodes))
    by = pool.batch_limited_by
    if by == "pin":
        by = "batch_limit" if pool.role.decodes else "chunk"
    return Limit(pool=pool.phase, by=by, bottleneck=pool.bottleneck)


def missed_slo(full: Variant, slo: Slo) -> Limit:
    """The SLO that a deployment misses at every load, and the pool that misses it."""
    is_too_slow = full.delivery.tpot_s > slo.tpot_s
    pool = full.pools[-1] if is_too_slow else full.pools[0]
    return Limit(pool=pool.phase, by="tpot" if is_too_slow else "ttft", bottleneck=pool.bottleneck)


def troubles(seen: Seen, slo: Slo) -> list[str]:
    """What was measured that the SLOs do not allow, and the queues behind it."""
    times = {"TPOT": (seen.tpot_ms, slo.tpot_s), "TTFT": (seen.ttft_ms, slo.ttft_s)}
    missed = [
        f"It misses its SLO: the mean {name} is {figure_text(measured_ms)} ms, "
        f"not {figure_text(1e3 * float(limit_s))} ms."
        for name, (measured_ms, limit_s) in times.items()
        if measured_ms and measured_ms > (1 + LEAST_GAIN) * 1e3 * limit_s
    ]
    queues = [
        f"The {phase} pool is overloaded: {queued:,.0f} requests wait." for phase, queued in seen.overloaded.items()
    ]
    return missed + queues


def refused_requests(bench: Workbench) -> list[str]:
    limit = bench.context_limit
    longest = bench.task.traffic.workload.longest
    if limit is None or longest <= limit:
        return []
    return [
        f"Its flags refuse requests of over {limit:,} tokens, and these have up to {longest:,.0f}. "
        "The figures assume that you raise its context length."
    ]


def missing_cuda_graphs(bench: Workbench) -> list[str]:
    """The model assumes CUDA graphs, so it cannot put a figure on turning them on."""
    findings = []
    for phase, pool in bench.pools.items():
        if not pool.settings.cuda_graphs:
            flags = flag_changes(pool, pool.settings.replace(cuda_graphs=True), bench.task.systems[phase].gpu)
            steps = [
                *(f"remove {flag}" for flag in flags.remove),
                *(f"set {flag}" for flag in flags.change + flags.add),
            ]
            findings.append(
                f"The {phase} pool decodes without CUDA graphs, which is slower than predicted here. "
                f"To turn them on, {' and '.join(steps)}."
            )
    return findings


def headroom(today: Variant | None, seen: Seen, slo: Slo) -> float | None:
    """The share by which the load may grow.

    A deployment in trouble has none, whatever the model says. A full one shows only the load that it completes.
    """
    if not (today and seen.requests_per_s):
        return None
    predicted_share = today.delivery.requests_per_s / seen.requests_per_s - 1
    return min(predicted_share, 0.0) if troubles(seen, slo) else predicted_share


def speed_of(delivery: Delivery) -> Speed:
    return Speed(tok_s=delivery.tok_s, tpot_ms=1e3 * delivery.tpot_s or None, ttft_ms=1e3 * delivery.ttft_s or None)


def rows_of(variant: Variant, seen: Seen) -> list[Row]:
    """What the calibration can learn from.

    Live prompts differ in length and come in bursts, so their TTFT says little of prefill's speed. Its throughput does,
    where it never idles.
    """
    if not seen.requests_per_s:
        return []
    *prefill, last = variant.pools
    if seen.run and prefill and seen.tpot_ms:
        return [_fleet(variant, seen).replace(output_tok_s=seen.tok_s, tpot_ms=seen.tpot_ms, ttft_ms=seen.ttft_ms)]
    rows: list[Row] = []
    if last.role.decodes and seen.tpot_ms:
        rows.append(_decoding(variant, seen).replace(tpot_ms=seen.tpot_ms))
    first = variant.pools[0]
    if first.role.sends_cache and first.phase in seen.overloaded:
        point = _point(variant, first, seen)
        tok_s = seen.requests_per_s * point.workload.new_len
        rows.append(point.replace(tok_s_per_gpu=tok_s / (first.instances * first.gpus)))
    return rows


def pace_of(rows: Sequence[Row], profile: Profile) -> Pace | None:
    """How the rows compare with an ordinary cluster, by the figure furthest outside its interval."""
    if not rows:
        return None
    before = with_profile(Data(rows), profile)
    refuse_impossible(before)
    errors = before.too_fast
    fast, slow = before.interval
    worst = int(np.argmax(np.where(before.data.queued, -1, errors / np.where(errors > 0, slow, fast))))
    error = errors[worst]
    ends = np.exp(before.interval[:, worst]).tolist()
    verdict: Literal["slower", "usual", "faster"] = "usual"
    if error > slow[worst]:
        verdict = "slower"
    elif error < fast[worst]:
        verdict = "faster"
    observation = before.data.observations[worst]
    figure = "TPOT" if observation.figure == "tpot_ms" else "throughput"
    return Pace(
        of=f"{figure} of the {observation.point.phase} pool in {observation.point.id}",
        slowdown=np.exp(error),
        low=ends[0],
        high=ends[1],
        verdict=verdict,
    )


def predicted_speed(variant: Variant, seen: Seen, profile: Profile) -> Speed | None:
    """The predicted speed with as many requests in flight as were seen. None if that number is not known."""
    *prefill, last = variant.pools
    if not (seen.tok_s and seen.tpot_ms and last.role.decodes):
        return None
    if prefill:
        fleet = _fleet(variant, seen)
        [figures] = predicted([fleet], profile)
        busy = min(1.0, _in_flight(seen) / fleet.concurrency)
        return Speed(tok_s=busy * (figures.output_tok_s or 0), tpot_ms=figures.tpot_ms, ttft_ms=figures.ttft_ms)
    point = _decoding(variant, seen)
    [figures] = predicted([point], profile)
    running = seen.tok_s * seen.tpot_ms / 1e3
    tok_s = running * (figures.tok_s_per_gpu or 0) / (point.batch_per_gpu or 1)
    return Speed(tok_s=tok_s, tpot_ms=figures.tpot_ms, ttft_ms=figures.ttft_ms)


def _point(variant: Variant, pool: PoolSummary, seen: Seen) -> Point:
    workload = variant.delivery.workload
    traffic = {"input_len": seen.input_len or workload.input_len, "output_len": seen.output_len or workload.output_len}
    traffic["cache_hit"] = workload.cache_hit if seen.cache_hit is None else seen.cache_hit
    settings = pool.model_dump(include={*FIELDS, "accept_length", "packing"}) | traffic
    if pool.draft_tokens and seen.accept_length:
        settings["accept_length"] = min(seen.accept_length, 1 + pool.draft_tokens)
    settings |= {"id": seen.run.source if seen.run else "the metrics"}
    settings["arrivals"] = "staggered" if seen.run and not seen.run.paced else "poisson"
    return point_of(variant.search.task.systems[pool.phase], settings)


def _decoding(variant: Variant, seen: Seen) -> Point:
    """The decoding instance, at the batch that Little's law gives.

    An instance that is often idle still has one request whenever it takes a step.
    """
    pool = variant.pools[-1]
    running = (seen.tok_s or 0) * (seen.tpot_ms or 0) / 1e3
    return _point(variant, pool, seen).replace(batch_per_gpu=max(running / pool.instances, 1) / pool.gpus)


def _in_flight(seen: Seen) -> float:
    if seen.run:
        return seen.run.concurrency
    return (seen.requests_per_s or 0) * ((seen.ttft_ms or 0) + (seen.tpot_ms or 0) * (seen.output_len or 0)) / 1e3


def _fleet(variant: Variant, seen: Seen) -> FleetPoint:
    prefill, decode = variant.pools
    return FleetPoint(
        prefill=_point(variant, prefill, seen),
        decode=_point(variant, decode, seen),
        prefill_instances=prefill.instances,
        decode_instances=decode.instances,
        concurrency=max(_in_flight(seen), 1.0),
        paced=not seen.run or seen.run.paced,
    )
