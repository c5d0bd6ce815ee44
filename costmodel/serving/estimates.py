"""What each phase achieves: one numpy pass from candidates to speeds, times and memory."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from costmodel.candidates import Array, Candidates
from costmodel.memory import CACHE_SLACK, Memory, memory, request_cache_bytes
from costmodel.operators.collectives import kv_transfer_s
from costmodel.schedule import Pass
from costmodel.system import System
from costmodel.work import Work

CHUNK = 8192  # candidates to score at once, so that their arrays stay in the CPU's cache


@dataclass(frozen=True)
class Estimates:
    tok_s_per_gpu: Array  # output tokens; in prefill, new prompt tokens
    tpot_s: Array  # 0 in prefill
    ttft_s: Array  # without queueing; 0 in decode
    memory: Memory
    step: Pass  # the pass that the phase is named for; in an aggregated instance, its decode step


def estimate(system: System, c: Candidates) -> Estimates:
    return {"prefill": _prefill, "decode": _decode, "aggregated": _aggregated}[system.phase](system, c)


def _decode(system: System, c: Candidates) -> Estimates:
    step = Pass(Work.of_decode(system, c))
    receiving_s = c.batch_per_gpu * c.attention_tp * _transfer_s(system, c) / c.output_len  # per token of the batch
    tpot_s = np.maximum(step.time_s / c.accept_length, receiving_s)
    return Estimates(c.batch_per_gpu / tpot_s, tpot_s, 0.0, memory(system, c), step)


def _prefill(system: System, c: Candidates) -> Estimates:
    chunk = c.tokens_per_gpu * c.attention_tp
    step = Pass(Work.of_prefill(system, c, chunk, c.tokens_per_gpu * c.gpus))
    transfer_s = _transfer_s(system, c)
    ttft_s = step.time_s * np.maximum(1.0, c.new_len / chunk) + transfer_s
    period_s = np.maximum(step.time_s, chunk / c.new_len * transfer_s)
    return Estimates(c.tokens_per_gpu / period_s, 0.0, ttft_s, memory(system, c), step)


def _transfer_s(system: System, c: Candidates) -> Array:
    """Of one prompt's cache. Where prompts are nearly all cached or answers are short, it bounds both phases."""
    return kv_transfer_s(system, request_cache_bytes(system, c, c.input_len))


def _aggregated(system: System, c: Candidates) -> Estimates:
    """A closed loop, in which each running request stalls for the prompts of the others."""
    used = memory(system, c)
    c = c.replace(batch_per_gpu=np.minimum(c.batch_per_gpu, _cache_capacity(system, c, used)))
    step = Pass(Work.of_decode(system, c))
    wave = prompt_wave(system, c)
    ttft_s = wave.passes * wave.each.time_s
    stall_s = system.parameters.interruption * ttft_s / wave.prompts
    others = np.maximum(c.batch_per_gpu * c.gpus - 1, 0.0)
    tpot_s = step.time_s / c.accept_length + others * stall_s / c.output_len
    return Estimates(c.batch_per_gpu / (tpot_s + stall_s / c.output_len), tpot_s, ttft_s, used, step)


class Wave(NamedTuple):
    prompts: Array
    passes: Array
    each: Pass


def prompt_wave(system: System, c: Candidates) -> Wave:
    """The prompts that an aggregated instance prefills together, and the passes that they take.

    All attention ranks wait for a rank that has a prompt, so engines hold prompts back to fill several ranks at once.
    Those that arrive during one step join them.
    """
    running = c.batch_per_gpu * c.gpus
    prompts = c.dp ** np.minimum(system.parameters.prompt_bunching, 1.0) + running * c.accept_length / c.output_len
    prompts = np.minimum(prompts, np.maximum(running, 1.0))
    rank_tokens = np.maximum(1.0, prompts / c.dp) * c.new_len
    passes = np.maximum(1.0, rank_tokens / (c.tokens_per_gpu * c.attention_tp))
    work = Work.of_prefill(system, c, rank_tokens / passes, prompts * c.new_len / passes)
    return Wave(prompts, passes, Pass(work))


def _cache_capacity(system: System, c: Candidates, used: Memory) -> Array:
    """Requests per GPU that the cache holds; the rest wait. No cap where not even one fits: that row is just scored."""
    room = system.gpu.memory_bytes - (used.total - used.kv_cache)
    requests = room / (request_cache_bytes(system, c, c.decode_context) * CACHE_SLACK)
    return np.where(requests >= 1, requests / c.attention_tp, np.inf)
