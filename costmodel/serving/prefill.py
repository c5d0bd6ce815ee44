"""A prefill instance: full passes of prompt tokens, then the KV transfer."""

import numpy as np

from costmodel.arrays import Values
from costmodel.candidates import Candidates
from costmodel.memory import memory
from costmodel.operators.kv_transfer import prompt_transfer_s
from costmodel.schedule import Pass
from costmodel.serving.estimates import Estimates
from costmodel.system import System
from costmodel.work import Work


def estimate_prefill(system: System, c: Candidates) -> Estimates:
    chunk = c.tokens_per_gpu * c.attention_tp
    step = Pass(Work.of_prefill(system, c, chunk, c.tokens_per_gpu * c.gpus))
    transfer_s = prompt_transfer_s(system, c)
    ttft_s = step.time_s * np.maximum(1.0, c.new_len / chunk) + transfer_s
    period_s = np.maximum(step.time_s, chunk / c.new_len * transfer_s)
    return Estimates(c.tokens_per_gpu / period_s, 0.0, ttft_s, memory(system, c), step, period_s > step.time_s)


def lone_prefill_s(system: System, c: Candidates) -> Values:
    """Of one prompt on an idle instance: one attention rank takes it, a chunk at a time."""
    passes = np.maximum(1.0, c.new_len / (c.tokens_per_gpu * c.attention_tp))
    return passes * Pass(Work.of_prefill(system, c, c.new_len / passes, c.new_len / passes)).time_s


def lone_ttft_s(system: System, c: Candidates) -> Values:
    return lone_prefill_s(system, c) + prompt_transfer_s(system, c)
