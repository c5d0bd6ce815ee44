"""What a deployment delivers under some traffic, in closed form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Floats, one
from costmodel.calibration.evidence import extrapolations
from costmodel.closed_loop import ClosedLoops
from costmodel.deployment import Deployment, Pool, as_run, grouped
from costmodel.hits.curve import HitCurve
from costmodel.prefix_cache import prefix_tokens_per_gpu
from costmodel.serving import estimate, requests_per_gpu_s
from costmodel.serving.requests import steps_per_request
from costmodel.specs import Workload
from costmodel.traffic import Traffic

Case = tuple[Deployment, Traffic]
CROWDED_WAVES = 0.5  # requests that end in each step of an aggregated instance


@dataclass(frozen=True)
class Delivery:
    """Figures at the traffic's concurrency, or else at full load. A rate in the traffic sets only the cache hits."""

    workload: Workload  # with the hits that the deployment's caches give
    requests_per_s: float
    tpot_s: float  # of the mean request
    ttft_s: float  # also of the mean request; it includes a queue only at a concurrency
    instance_rates: tuple[float, ...]  # [pool]: the requests per second that fill one instance
    extrapolations: tuple[str, ...]  # what widens its interval

    @property
    def tok_s(self) -> float:
        return self.requests_per_s * self.workload.output_len


class _Instance(NamedTuple):
    """One instance of a pool, at full load."""

    requests_per_s: float
    tpot_s: float
    ttft_s: float
    transfer_s: float
    extrapolations: tuple[str, ...]


def is_exact(deployment: Deployment, traffic: Traffic) -> bool:
    """Whether `predict` meets a replay. It is only near where requests differ, or many prompts share a wave."""
    aggregated = (pool for pool in deployment.pools if pool.role.prefills and pool.role.decodes)
    instances = (pool.serving(traffic.workload) for pool in aggregated)
    ends_per_step = (one(c.batch_per_gpu * c.gpus / steps_per_request(c)) for c in instances)
    return not traffic.requests_differ and max(ends_per_step, default=0.0) < CROWDED_WAVES


def predict(deployment: Deployment, traffic: Traffic, lost_nodes: int = 0) -> Delivery:
    return predict_all([(deployment.without(lost_nodes), traffic)])[0]


def predict_all(cases: Sequence[Case]) -> list[Delivery]:
    """Predicts many cases far quicker than one by one, since each system's instances are scored in one pass."""
    workloads = [_with_its_hits(deployment, traffic) for deployment, traffic in cases]
    served = list(zip((deployment for deployment, _ in cases), workloads, strict=True))
    instances = iter(_scored([(pool, workload) for deployment, workload in served for pool in deployment.pools]))
    deliveries = [
        _at_full_load(deployment, workload, [next(instances) for _ in deployment.pools])
        for deployment, workload in served
    ]
    closed = [index for index, (_, traffic) in enumerate(cases) if traffic.concurrency]
    if closed:
        loops = ClosedLoops([cases[index] for index in closed]).solve()
        for index, rate, tpot_s, ttft_s in zip(closed, *(figure.tolist() for figure in loops), strict=True):
            deliveries[index] = replace(deliveries[index], requests_per_s=rate, tpot_s=tpot_s, ttft_s=ttft_s)
    return deliveries


def _at_full_load(deployment: Deployment, workload: Workload, instances: Sequence[_Instance]) -> Delivery:
    """A cache is received while it is sent, so the slower side sets the time of its transfer."""
    transfer_s = max(instance.transfer_s for instance in instances)
    prefilling = (instance for instance, pool in zip(instances, deployment.pools, strict=True) if pool.role.prefills)
    rates = tuple(instance.requests_per_s for instance in instances)
    return Delivery(
        workload=workload,
        requests_per_s=deployment.routed_rate(rates),
        tpot_s=max(instance.tpot_s for instance in instances),
        ttft_s=max((instance.ttft_s + (transfer_s - instance.transfer_s) for instance in prefilling), default=0.0),
        instance_rates=rates,
        extrapolations=tuple(dict.fromkeys(reason for instance in instances for reason in instance.extrapolations)),
    )


def _scored(pools: Sequence[tuple[Pool, Workload]]) -> list[_Instance]:
    by_row = {}
    for system, instances, rows in grouped([(pool.system, pool.instance.serving(w)) for pool, w in pools]):
        c = as_run(system, instances)
        e = estimate(system, c)
        figures = np.broadcast_arrays(requests_per_gpu_s(system, c, e) * c.gpus, e.tpot_s, e.ttft_s, e.transfer_s)
        for row, values, reasons in zip(rows, np.transpose(figures).tolist(), extrapolations(system, c), strict=True):
            by_row[row] = _Instance._make([*values, reasons])
    return [by_row[row] for row in range(len(pools))]


def _with_its_hits(deployment: Deployment, traffic: Traffic) -> Workload:
    """The highest hit rate that the caches hold, at the request rate that those hits allow."""
    curve = traffic.hit_curve
    if not curve:
        return traffic.workload
    hits = curve.levels()
    rates, tokens = np.array([_by_hit(pool, traffic.workload, curve, hits) for pool in deployment.pools]).swapaxes(0, 1)
    counts = np.array([[sum(peer.count for peer in deployment.phases[pool.role])] for pool in deployment.pools])
    rate = np.minimum((rates * counts).min(axis=0), traffic.rate)
    held = curve.hit_with(tokens.sum(axis=0), rate) >= hits - 1e-12
    return curve.workload(traffic.workload, float(hits[held].max(initial=0.0)))


def _by_hit(pool: Pool, workload: Workload, curve: HitCurve, hits: Floats) -> list[Floats]:
    """The requests per second of one instance, and the prompt tokens that the whole pool keeps: both [hit]."""
    c = curve.at_hits(pool.serving(workload), hits)
    e = estimate(pool.system, c)
    tokens = prefix_tokens_per_gpu(pool.system, c, e.memory) * c.gpus * pool.count * pool.role.prefills
    return [np.broadcast_to(figure, len(hits)) for figure in (requests_per_gpu_s(pool.system, c, e) * c.gpus, tokens)]
