"""What a plan says of its prefix cache."""

import math
from typing import Literal, Self

import numpy as np

from costmodel.arrays import one
from costmodel.delivery import Delivery, predict
from costmodel.deployment import Deployment
from costmodel.memory import memory
from costmodel.prefix_cache import prefix_tokens_per_gpu
from costmodel.specs import GIB, Spec, Workload
from costmodel.traffic import Traffic

CURVE_POINTS = 60
ENOUGH_SHARE = 0.9  # of the capacity that is needed; a plan of an earlier release may have less


class PrefixCache(Spec):
    """Sizes count each token's cache once, however many GPUs keep a copy."""

    hit: float
    capacity_gib: float
    needed_gib: float
    source: Literal["given", "trace", "conversations"]
    ceiling: float  # the hit rate if nothing were ever evicted
    prompts: float  # how many prompts of the mean length the capacity holds
    cold_ttft_ms: float  # of the mean prompt with nothing cached, without queueing
    curve: list[tuple[float, float]] = []  # GiB and the hit rate with them, at the plan's rate; none if it was given
    conversations: int | None = None  # it is sized for those given, or for more if the plan's rate takes more

    @property
    def is_short(self) -> bool:
        return self.capacity_gib < ENOUGH_SHARE * self.needed_gib

    @classmethod
    def of(cls, deployment: Deployment, delivery: Delivery, rate: float, traffic: Traffic) -> Self | None:
        """The prefix cache of a deployment at a request rate, or None where no prompt repeats."""
        w = delivery.workload
        system = deployment.pools[0].system
        curve = _as_planned(traffic, delivery).hit_curve
        ceiling = curve.ceiling if curve else w.cache_hit
        if not ceiling:
            return None
        gib_per_token = one(system.model.kv_bytes(w.input_len, system.kv_dtype)) / w.input_len / GIB
        tokens = capacity_tokens(deployment, w)
        needed = one(curve.tokens_for(w.cache_hit, rate)) if curve else w.input_len * w.cache_hit
        points = []
        if curve and curve.source != "given":
            sizes = np.linspace(0, 1, CURVE_POINTS) ** 2 * one(curve.tokens_for(ceiling, rate))
            points = list(zip((sizes * gib_per_token).round(1), curve.hit_with(sizes, rate).round(4), strict=True))
        conversations = traffic.conversations
        if curve and conversations:
            conversations = round(conversations * one(curve.copies(rate)))
        all_cold = predict(deployment, Traffic(Workload.fixed(w.input_len, w.output_len)))
        return cls(
            hit=w.cache_hit,
            capacity_gib=tokens * gib_per_token,
            needed_gib=needed * gib_per_token,
            source=curve.source if curve else "given",
            ceiling=ceiling,
            prompts=tokens / w.input_len,
            cold_ttft_ms=1e3 * max(all_cold.ttft_s, delivery.ttft_s),  # a cold prompt also shares passes with warm ones
            curve=points,
            conversations=conversations,
        )


def _as_planned(traffic: Traffic, delivery: Delivery) -> Traffic:
    """The traffic at the pace that its hits were planned for, if they were; else at the delivery's."""
    is_paced = traffic.hit_curve and math.isfinite(traffic.hit_curve.base_rate)
    return traffic if is_paced else traffic.answered_at(delivery.tpot_s)


def capacity_tokens(deployment: Deployment, workload: Workload) -> float:
    """The tokens of prefixes that the instances that prefill can hold."""
    tokens = 0.0
    for pool in deployment.pools:
        if pool.role.prefills:
            c = pool.instance.serving(workload)
            tokens += pool.count * one(c.gpus * prefix_tokens_per_gpu(pool.system, c, memory(pool.system, c)))
    return tokens
