"""One MoE layer laid out in time, from the schedule that the cost model prices."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal

from costmodel.arrays import one
from costmodel.kernel_time import Stage
from costmodel.schedule import Pass, slot_s
from costmodel.specs import Spec

Lane = Literal["compute", "all-to-all", "all-reduce"]


class Span(Spec):
    lane: Lane
    stage: Stage
    microbatch: int
    start_us: float
    length_us: float


class Timeline(Spec):
    """Where no span runs, compute and communication are slowing each other down."""

    prefill: bool
    microbatches: int
    layer_us: float
    spans: list[Span]


def timeline(step: Pass) -> Timeline:
    """Of a pass of one candidate."""
    microbatches = int(one(step.work.c.microbatches))
    spans, slot_start_us = [], 0.0
    for slot in step.schedule(microbatches):
        for side in (slot.compute, slot.transfers):
            start_us = slot_start_us
            for stage in side:
                owner = (slot.microbatch + (stage == "shared" or stage in slot.transfers)) % microbatches
                for lane, length_us in _pieces(step, stage):
                    spans.append(Span(lane=lane, stage=stage, microbatch=owner, start_us=start_us, length_us=length_us))
                    start_us += length_us
        slot_start_us += one(slot_s(slot, step.stage_s, step.leak)) * 1e6
    return Timeline(prefill=step.work.prefill, microbatches=microbatches, layer_us=slot_start_us, spans=spans)


def _pieces(step: Pass, stage: Stage) -> Iterator[tuple[Lane, float]]:
    """A stage's microseconds, cut where it moves between the SMs and a link."""
    link: Lane = "all-to-all" if stage in ("dispatch", "combine") else "all-reduce"
    for on_link, ops in groupby((op for op in step.ops if op.stage == stage), key=lambda op: op.on_link):
        if length_us := sum(one(op.time_s) * op.layer_share for op in ops) * 1e6:
            yield link if on_link else "compute", length_us
