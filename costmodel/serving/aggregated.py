"""An instance that both prefills and decodes."""

from typing import NamedTuple

import numpy as np

from costmodel import routing
from costmodel.arrays import Values
from costmodel.candidates import Candidates
from costmodel.memory import cache_capacity, memory
from costmodel.operators.kv_transfer import host_load_s
from costmodel.prefix_cache import has_host_cache
from costmodel.schedule import Pass, stall
from costmodel.serving.estimates import Estimates
from costmodel.serving.prefill import prompt_s
from costmodel.serving.requests import steps_per_request
from costmodel.system import System
from costmodel.work import Work

UNEVEN_WAVES = 2 / np.pi  # exact for a normal count of prompts whose mean is the count of ranks


class Wave(NamedTuple):
    prompts: Values
    passes: Values
    step: Pass  # each of those passes


def estimate_aggregated(system: System, c: Candidates) -> Estimates:
    """A closed loop, in which each running request stalls for the prompts of the others."""
    used = memory(system, c)
    c = c.replace(batch_per_gpu=np.minimum(c.batch_per_gpu, cache_capacity(system, c, used)))
    step = Pass(Work.of_decode(system, c))
    wave = prompt_wave(system, c)
    load_s = host_load_s(system, c, has_host_cache(system, c, used))
    ttft_s = np.maximum(prompt_s(wave.step, wave.passes), load_s)
    busy_s = np.maximum(wave.passes * wave.step.slowest_stage_s * stall(system, c.pp), load_s)
    stall_s = system.parameters.interruption * busy_s / wave.prompts
    others = np.maximum(c.batch_per_gpu * c.gpus - 1, 0.0)
    step_s = step.time_s / c.accept_length
    cycle_s = step_s + (others + 1) * stall_s / c.output_len  # per output token
    # In waves, the median request waits for half of the other prompts before its first token, and half after.
    after = others * np.where(c.waves, 0.5, 1.0)
    ttft_s = np.where(c.waves, np.maximum(ttft_s / wave.passes, (others - after + 1) * stall_s), ttft_s)
    return Estimates(c.batch_per_gpu / cycle_s, step_s + after * stall_s / c.output_len, ttft_s, used, step)


def prompt_wave(system: System, c: Candidates) -> Wave:
    """The prompts that an aggregated instance prefills together, and the passes that they take.

    All attention ranks wait for a rank that has a prompt. By default, engines admit prompts at the next step, so a wave
    replaces the requests that ended in one step. Benchmarks bunch them further, and requests of one length all come
    together. Where prompts differ, the wave lasts as long as its fullest rank.
    """
    running = np.maximum(c.batch_per_gpu * c.gpus, 1.0)
    ends = 1 / np.maximum(steps_per_request(c), 1.0)  # the chance that a request ends in a given step
    any_ends = 1 - (1 - ends) ** running
    prompts = running * ends / any_ends
    variance = np.maximum(prompts * (1 - ends + running * ends - prompts), 0.0)
    prompts = prompts + c.bunched * (c.dp ** np.minimum(system.parameters.prompt_bunching, 1.0) - 1)
    prompts = np.where(c.waves, running, np.minimum(prompts, running))
    # Some waves have more prompts than there are ranks, even if the mean one has not.
    spread = UNEVEN_WAVES * variance * (c.dp > 1) * np.logical_not(c.waves)
    per_rank = (prompts + c.dp + np.sqrt((prompts - c.dp) ** 2 + spread)) / (2 * c.dp)
    ranks = np.clip(prompts, 1.0, c.dp)
    fullest = np.minimum(1 + c.length_spread * routing.expected_max(ranks) / np.sqrt(per_rank), ranks)
    rank_tokens = per_rank * fullest * c.new_len
    passes = np.maximum(1.0, rank_tokens / c.chunk)
    work = Work.of_prefill(system, c, rank_tokens / passes, prompts * c.new_len / passes)
    return Wave(prompts, passes, Pass(work))
