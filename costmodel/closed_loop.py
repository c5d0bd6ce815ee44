"""A prefill pool and a decode pool under a closed loop of clients, as a benchmark measures them.

Each client sends its next request when the last one ends, so by Little's law
`concurrency = rate × (TTFT + output_len × TPOT)`. Both times rise with the rate, and bisection finds it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Floats
from costmodel.deployment import Deployment, Group, as_run, grouped
from costmodel.memory import cache_capacity
from costmodel.serving import estimate, lone_ttft_s
from costmodel.system import System
from costmodel.traffic import Traffic

BATCH_SHARES = np.array([0.05, 0.25, 0.6, 1.0])  # TPOT is interpolated from batches of these shares of the clients

Adjust = Callable[[System], System]


class Speeds(NamedTuple):
    """What the cost model says of some instances: [..., instance]. Leading axes are a fit's trial parameters."""

    tok_s_per_gpu: Floats
    tpot_s: Floats
    lone_ttft_s: Floats  # the TTFT of one prompt on an idle prefill instance
    ttft_s: Floats
    handoff_s: Floats  # what a fleet adds to both TTFTs
    max_batch_per_gpu: Floats  # the largest batch that the cache holds
    burst: Floats
    startup: Floats
    ramp: Floats

    def slowed(self, factor: Floats) -> "Speeds":
        times = {name: getattr(self, name) * factor for name in ("tpot_s", "lone_ttft_s", "ttft_s")}
        return self._replace(tok_s_per_gpu=self.tok_s_per_gpu / factor, **times)


def speeds(groups: Sequence[Group], adjust: Adjust) -> Speeds:
    """Speeds in the order of the groups' rows. `adjust` may give a system another calibration, or trial parameters."""
    parts = [np.array(_speeds(adjust(group.system), group)) for group in groups]
    result = np.empty((*parts[0].shape[:-1], sum(len(group.rows) for group in groups)))
    for group, part in zip(groups, parts, strict=True):
        result[..., group.rows] = part
    return Speeds(*result)


def _speeds(system: System, group: Group) -> Speeds:
    c = as_run(system, group.instances)
    e = estimate(system, c)
    lone_s = lone_ttft_s(system, c) if system.role.sends_cache else e.ttft_s
    parameters = system.parameters
    figures = e.tok_s_per_gpu, e.tpot_s, lone_s, e.ttft_s, parameters.handoff, cache_capacity(system, c, e.memory)
    return Speeds(*np.broadcast_arrays(*figures, parameters.burst, parameters.startup, parameters.ramp))


class Loop(NamedTuple):
    """The steady state of closed loops: [..., deployment]."""

    requests_per_s: Floats
    tpot_s: Floats
    ttft_s: Floats  # the median


class ClosedLoops:
    """Many deployments, each at its traffic's concurrency. Arrays are [deployment].

    A fit solves them again and again, so their instances are grouped once.
    """

    def __init__(self, cases: Sequence[tuple[Deployment, Traffic]]) -> None:
        prefill, decode = zip(*(deployment.pools for deployment, _ in cases), strict=True)
        workloads = [traffic.workload for _, traffic in cases]
        self.clients = np.array([traffic.concurrency for _, traffic in cases])
        self.start_together = np.array([not traffic.paced for _, traffic in cases])
        self.new_len = np.array([workload.new_len for workload in workloads])
        self.output_len = np.array([workload.output_len for workload in workloads])
        self.prefill_gpus = np.array([pool.count * pool.instance.gpus for pool in prefill])
        self.decode_gpus = np.array([pool.count * pool.instance.gpus for pool in decode])
        self.batch_limit = np.array([pool.instance.batch_per_gpu for pool in decode])

        batches = np.outer(self.clients / self.decode_gpus, BATCH_SHARES).tolist()
        self.prefill = grouped([(p.system, p.instance.serving(w)) for p, w in zip(prefill, workloads, strict=True)])
        self.decode = grouped(
            [
                (pool.system, pool.instance.serving(workload).replace(batch_per_gpu=batch))
                for pool, workload, probed in zip(decode, workloads, batches, strict=True)
                for batch in probed
            ]
        )

    def solve(self, adjust: Adjust = lambda system: system) -> Loop:
        return self.settle(*self.speeds(adjust))

    def speeds(self, adjust: Adjust = lambda system: system) -> tuple[Speeds, Speeds]:
        """The speeds of prefill: [..., deployment]; and of decode: [..., deployment, batch]."""
        decode = Speeds(*(f.reshape(*f.shape[:-1], -1, len(BATCH_SHARES)) for f in speeds(self.decode, adjust)))
        return speeds(self.prefill, adjust), decode

    def settle(self, prefill: Speeds, decode: Speeds) -> Loop:
        clients = self.clients
        active = 1 - decode.ramp[..., 0] * self.start_together
        service_s = self.new_len / self.prefill_gpus / prefill.tok_s_per_gpu
        # A batch's buffers take from its cache, so the share of the clients that fits is found for each batch.
        most_per_gpu = np.minimum(decode.max_batch_per_gpu, self.batch_limit[:, None])
        room = np.minimum(most_per_gpu * (self.decode_gpus / clients)[:, None], BATCH_SHARES).max(axis=-1)
        # Clients that start together stay bunched, so a prompt finds others ahead of it long before prefill saturates.
        others_s = self.start_together * (clients - 1) * service_s
        bunched_s = prefill.burst * others_s
        startup_s = prefill.startup * others_s
        lone_s = prefill.lone_ttft_s + prefill.handoff_s
        full_s = prefill.ttft_s + prefill.handoff_s
        slopes = np.diff(decode.tpot_s) / np.diff(BATCH_SHARES)

        def at(share: Floats) -> tuple[Floats, Floats]:
            """TPOT and requests per second, with this share of the clients decoding."""
            along = np.clip(share[..., None], BATCH_SHARES[:-1], BATCH_SHARES[1:]) - BATCH_SHARES[:-1]
            tpot_s = decode.tpot_s[..., 0] + (slopes * along).sum(axis=-1)
            return tpot_s, share * clients / (self.output_len * tpot_s)

        low = np.zeros(np.broadcast_shapes(service_s.shape, room.shape, active.shape, slopes.shape[:-1]))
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
        return Loop(rate, tpot_s, (active - high) * clients / rate - startup_s)
