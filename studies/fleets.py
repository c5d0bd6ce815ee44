"""Whole deployments, a prefill pool and a decode pool, under a closed loop of clients.

Each client sends its next request when the last one ends, so by Little's law
`concurrency = rate × (TTFT + output_len × TPOT)`. Both times rise with the rate, and bisection finds it.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from costmodel.arrays import Floats, Ints
from costmodel.limits import MAX_GPUS, MAX_REQUESTS
from costmodel.memory import cache_capacity
from costmodel.serving import estimate, lone_ttft_s
from costmodel.specs import DEFAULT_WORKLOAD, Spec
from studies.points import Measured, Point, PointSet

BATCH_SHARES = np.array([0.05, 0.25, 0.6, 1.0])  # of the concurrency: the decode batches that TPOT is interpolated from
USUAL_DRAFTS = 2  # where a row says that it speculates, but not how far
Instances = Annotated[float, Field(gt=0, le=MAX_GPUS)]


class FleetPoint(Spec):
    """A deployment at one concurrency, and what was measured on it, if anything."""

    prefill: Point  # one instance of each pool
    decode: Point
    prefill_instances: Instances
    decode_instances: Instances
    concurrency: float = Field(ge=1, le=MAX_REQUESTS)
    paced: bool = False  # clients joined one by one, and the figures are those of the filled fleet
    output_tok_s: Measured | None = None
    tpot_ms: Measured | None = None
    ttft_ms: Measured | None = None

    @property
    def probes(self) -> list[Point]:
        """The instances that the cost model scores: a full prefill instance, then decode at each batch."""
        per_gpu = self.concurrency / (self.decode_instances * self.decode.gpus)
        chunk = self.prefill.tokens_per_gpu or self.prefill.engine.max_chunk / self.prefill.tp_size / (
            self.prefill.cp or 1
        )
        decoding = [self.decode.replace(batch_per_gpu=per_gpu * share) for share in BATCH_SHARES]
        return [self.prefill.replace(tokens_per_gpu=chunk), *decoding]


class Probed(NamedTuple):
    """What the cost model says of some points: [..., point]. Leading axes are a fit's trial parameters."""

    tok_s_per_gpu: Floats
    tpot_s: Floats
    lone_ttft_s: Floats  # of one prompt on an idle prefill instance
    ttft_s: Floats
    handoff_s: Floats  # that a fleet adds to both
    max_batch_per_gpu: Floats  # that the cache holds
    burst: Floats
    startup: Floats
    ramp: Floats


def probe_all(batches: Sequence[PointSet], size: int) -> Probed:
    parts = [np.array(_probe(batch)) for batch in batches]
    result = np.empty((*parts[0].shape[:-1], size))
    for batch, part in zip(batches, parts, strict=True):
        result[..., batch.rows] = part
    return Probed(*result)


def _probe(batch: PointSet) -> Probed:
    system = batch.system
    c, parameters = batch.candidates(system), system.parameters
    e = estimate(system, c)
    lone_s = lone_ttft_s(system, c) if system.role.sends_cache else e.ttft_s
    figures = e.tok_s_per_gpu, e.tpot_s, lone_s, e.ttft_s, parameters.handoff, cache_capacity(system, c, e.memory)
    return Probed(*np.broadcast_arrays(*figures, parameters.burst, parameters.startup, parameters.ramp))


class Loop(NamedTuple):
    """[..., fleet]"""

    output_tok_s: Floats
    tpot_s: Floats
    ttft_s: Floats


def closed_loop(fleets: Sequence[FleetPoint], first: Ints, prefill: Probed, decode: Probed) -> Loop:
    """`first` is where each fleet's probes start in `prefill` and `decode`, which only a fit tells apart."""
    prefill = Probed(*(figure[..., first] for figure in prefill))
    decode = Probed(*(figure[..., first[:, None] + 1 + np.arange(len(BATCH_SHARES))] for figure in decode))
    clients = np.array([f.concurrency for f in fleets])
    together = np.array([not f.paced for f in fleets])
    active = 1 - decode.ramp[..., 0] * together
    output_len = np.array([f.decode.output_len or DEFAULT_WORKLOAD.output_len for f in fleets])
    prompts_per_gpu = np.array([f.prefill.candidate_fields()["new_len"] / f.prefill.gpus for f in fleets])
    service_s = prompts_per_gpu / np.array([f.prefill_instances for f in fleets]) / prefill.tok_s_per_gpu
    decode_gpus = np.array([f.decode_instances * f.decode.gpus for f in fleets])
    held = decode.max_batch_per_gpu * (decode_gpus / clients)[:, None]  # the share of the clients, beside each batch
    room = np.minimum(held, BATCH_SHARES).max(axis=-1)  # a batch's buffers take from its cache
    # Clients that start together stay bunched, so a prompt finds others ahead of it long before prefill saturates.
    bunched_s, startup_s = (share * together * (clients - 1) * service_s for share in (prefill.burst, prefill.startup))
    lone_s, full_s = prefill.lone_ttft_s + prefill.handoff_s, prefill.ttft_s + prefill.handoff_s
    slopes = np.diff(decode.tpot_s) / np.diff(BATCH_SHARES)

    def at(share: Floats) -> tuple[Floats, Floats]:
        """TPOT and requests per second, with this share of the clients decoding."""
        along = np.clip(share[..., None], BATCH_SHARES[:-1], BATCH_SHARES[1:]) - BATCH_SHARES[:-1]
        tpot_s = decode.tpot_s[..., 0] + (slopes * along).sum(axis=-1)
        return tpot_s, share * clients / (output_len * tpot_s)

    low = np.zeros(np.broadcast_shapes(service_s.shape, room.shape, active.shape))
    high = np.minimum(low + active, room)
    for _ in range(32):
        share = (low + high) / 2
        _, rate = at(share)
        busy = rate * service_s
        # A busy instance runs full passes, and a prompt first waits out half of one.
        ttft_s = lone_s + busy**2 * np.maximum(1.5 * full_s - lone_s, 0) + bunched_s
        too_many = (busy > 1) | (rate * (ttft_s + startup_s) > (active - share) * clients)
        low, high = np.where(too_many, low, share), np.where(too_many, share, high)
    tpot_s, rate = at(high)
    return Loop(rate * output_len, tpot_s, (active - high) * clients / rate - startup_s)
