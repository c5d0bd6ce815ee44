"""What instances achieve: their speeds, times and memory."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Condition, Values
from costmodel.memory import Memory
from costmodel.schedule import Pass

CHUNK = 16_000  # candidates to score at once, so that their arrays stay in the CPU's cache


@dataclass(frozen=True)
class Estimates:
    tok_s_per_gpu: Values  # output tokens; in prefill, new prompt tokens
    tpot_s: Values  # 0 in prefill
    ttft_s: Values  # without queueing; 0 in decode
    memory: Memory
    step: Pass  # the pass that the phase is named for; in an aggregated instance, its decode step
    waits_for_caches: Condition = False  # the caches' transfer takes longer than the passes
    transfer_s: Values = 0.0  # seconds to send or receive one request's cache

    def bottleneck(self) -> NDArray[np.str_]:
        return np.where(self.waits_for_caches, "communication", self.step.bottleneck())
