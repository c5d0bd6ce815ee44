"""Whether an instance bears its load: the SLOs, memory, and the engine's buffers."""

from dataclasses import dataclass

import numpy as np

from constraints.check import Check, at_most, forbid
from costmodel.candidates import Array, Candidates
from costmodel.serving.estimates import Estimates
from costmodel.specs.gpu import GIB
from costmodel.system import System
from costmodel.work import uses_all_to_all

LOW_LATENCY_BUFFER_GIB = 32
MIN_BATCH = 0.5  # rounds to one request


@dataclass(frozen=True)
class Slo:
    tpot_s: Array = np.inf
    ttft_s: Array = np.inf


def load_checks(system: System, c: Candidates, e: Estimates, slo: Slo) -> list[Check]:
    checks = [
        at_most(
            "memory",
            e.memory.total / GIB,
            system.gpu.memory_limit_gib,
            "needs {need:.1f} GiB per GPU and may use {limit:.1f}, which is {over:.1f} GiB short",
        ),
        at_most(
            "tpot", e.tpot_s * 1e3, slo.tpot_s * 1e3, "a token takes {need:.4g} ms, and {limit:.4g} ms are allowed"
        ),
        at_most("ttft", e.ttft_s, slo.ttft_s, "the first token takes {need:.3g} s, and {limit:.3g} s are allowed"),
    ]
    if system.phase != "prefill":
        message = "a batch of {requests:g} requests per instance is less than one"
        checks.append(forbid("batch", c.batch_per_gpu * c.gpus < MIN_BATCH, message, requests=c.batch_per_gpu * c.gpus))
    if (deepep := system.engine.deepep) and system.phase != "prefill":
        used, tokens = uses_all_to_all(system, c), c.batch_per_gpu * c.attention_tp * (1 + c.draft_tokens)
        message = "DeepEP's low-latency mode takes {limit} tokens per rank, not {need:g}"
        checks.append(at_most("dispatch_tokens", tokens, deepep.max_low_latency_tokens, message, used))
        message = "DeepEP's buffer must stay under {limit} GiB, and needs {need:.1f}"
        checks.append(at_most("dispatch_buffer", e.memory.buffers / GIB, LOW_LATENCY_BUFFER_GIB, message, used))
    return checks
