"""A prefill instance: full passes of prompt tokens, then the KV transfer."""

from dataclasses import replace

import numpy as np

from costmodel.arrays import Values
from costmodel.candidates import Candidates
from costmodel.memory import memory
from costmodel.operators.kv_transfer import host_load_s, prompt_transfer_s
from costmodel.prefix_cache import has_host_cache
from costmodel.schedule import Pass, stall
from costmodel.serving.estimates import Estimates
from costmodel.system import System
from costmodel.work import Work


def estimate_prefill(system: System, c: Candidates) -> Estimates:
    """Cached prefixes come from the host layer by layer, overlapped with the compute."""
    chunk = c.chunk
    work = Work.of_prefill(system, c, chunk, c.tokens_per_gpu * c.stage_gpus)
    step = Pass(replace(work, context=np.maximum(work.context, _out_of_step_context(c))))
    used = memory(system, c, step.work.groups)
    transfer_s = prompt_transfer_s(system, c)
    load_s = host_load_s(system, c, has_host_cache(system, c, used))
    ttft_s = np.maximum(prompt_s(step, np.maximum(1.0, c.new_len / chunk)), load_s) + transfer_s
    pass_s = step.slowest_stage_s * stall(system, c.pp)
    period_s = np.maximum(pass_s, chunk / c.new_len * np.maximum(transfer_s, load_s))
    return Estimates(c.tokens_per_gpu / c.pp / period_s, 0.0, ttft_s, used, step, period_s > pass_s, transfer_s)


def _out_of_step_context(c: Candidates) -> Values:
    """Even with prompts of one length, ranks are at different chunks of them, and a pass waits for the deepest."""
    ahead = np.maximum(c.new_len - c.chunk, 0.0) / 2 * (c.dp - 1) / (c.dp + 1)
    return c.prefill_context + ahead * np.logical_not(c.waves)


def prompt_s(step: Pass, passes: Values) -> Values:
    """Seconds for a prompt's chunks in a row. The last must still drain from a pipeline.

    It has the longest context, so it is the slowest, unless the engine shrinks chunks to equal times.
    """
    last = step
    w = step.work
    c = step.work.c
    if np.any(c.pp > 1) and w.system.engine.first_chunk == 1:
        last = Pass(replace(w, context=w.context + c.new_len / 2 * (1 - 1 / passes)))
    return passes * step.slowest_stage_s + last.time_s - last.slowest_stage_s


def lone_prefill_s(system: System, c: Candidates) -> Values:
    """Seconds for one prompt on an idle instance: one attention rank takes it, a chunk at a time."""
    passes = np.maximum(1.0, c.new_len / c.chunk)
    return prompt_s(Pass(Work.of_prefill(system, c, c.new_len / passes, c.new_len / passes)), passes)


def lone_ttft_s(system: System, c: Candidates) -> Values:
    return lone_prefill_s(system, c) + prompt_transfer_s(system, c)
