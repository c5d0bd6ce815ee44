"""One MoE layer laid out in time, from the schedule that the cost model prices."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal

import numpy as np

from costmodel.arrays import one
from costmodel.kernel_time import Stage
from costmodel.schedule import SIDES, Pass, slot_s
from costmodel.specs import Spec

Lane = Literal["compute", "all-to-all", "all-reduce", "expert GPUs"]


class Span(Spec):
    lane: Lane
    stage: Stage
    microbatch: int
    start_us: float
    length_us: float


class Timeline(Spec):
    """One layer's spans. Where none runs, compute and communication are slowing each other down."""

    prefill: bool
    microbatches: int
    layer_us: float
    spans: list[Span]


def timeline(step: Pass) -> Timeline:
    """The timeline of a pass of one candidate."""
    microbatches = int(one(step.work.c.microbatches))
    if np.any(step.work.c.apart):
        layer_us = one(step.moe_layer_s) * _to_us(step)
        return Timeline(prefill=False, microbatches=microbatches, layer_us=layer_us, spans=list(_ping_pong(step)))
    spans = []
    slot_start_us = 0.0
    for slot in step.schedule(microbatches):
        for side in (slot.compute, slot.transfers):
            start_us = slot_start_us
            for stage in side:
                is_other_microbatch = stage == "shared" or stage in slot.transfers
                owner = (slot.microbatch + 1 if is_other_microbatch else slot.microbatch) % microbatches
                for lane, length_us in _pieces(step, stage):
                    spans.append(Span(lane=lane, stage=stage, microbatch=owner, start_us=start_us, length_us=length_us))
                    start_us += length_us
        slot_start_us += one(slot_s(slot, step.stage_s, step.leak)) * _to_us(step)
    return Timeline(prefill=step.work.prefill, microbatches=microbatches, layer_us=slot_start_us, spans=spans)


def _ping_pong(step: Pass) -> Iterator[Span]:
    """Microbatches start at even intervals. What runs past the layer's end comes round, as the last layer's did."""
    microbatches = int(one(step.work.c.microbatches))
    layer_us = one(step.moe_layer_s) * _to_us(step)
    us = {stage: one(seconds) * _to_us(step) for stage, seconds in step.stage_s.items()}
    us["experts"] = one(step.sides_s["experts"]) * _to_us(step)
    lanes: dict[Stage, Lane] = dict.fromkeys(SIDES["attention"], "compute")
    lanes |= {"dispatch": "all-to-all", "experts": "expert GPUs", "combine": "all-to-all"}
    if not one(step.sides_s["transfers"]):
        del lanes["dispatch"], lanes["combine"]
    for microbatch in range(microbatches):
        start_us = microbatch * layer_us / microbatches
        for stage, lane in lanes.items():
            end_us = start_us + us.get(stage, 0.0)
            for first, last in (start_us, min(end_us, layer_us)), (0.0, end_us - layer_us):
                if last - first > 1e-6:
                    yield Span(lane=lane, stage=stage, microbatch=microbatch, start_us=first, length_us=last - first)
            start_us = end_us % layer_us


def _pieces(step: Pass, stage: Stage) -> Iterator[tuple[Lane, float]]:
    """A stage's microseconds, cut where it moves between the SMs and a link."""
    link: Lane = "all-to-all" if stage in ("dispatch", "combine") else "all-reduce"
    for on_link, ops in groupby((op for op in step.ops if op.stage == stage), key=lambda op: op.on_link):
        length_us = sum(one(op.time_s) * op.layer_share for op in ops) * _to_us(step)
        if length_us:
            yield link if on_link else "compute", length_us


def _to_us(step: Pass) -> float:
    """The factor that turns an operator's seconds into calibrated microseconds."""
    return 1e6 * one(step.calibrated)
