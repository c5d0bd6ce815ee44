"""Step times, computed once by the cost model on a grid and then interpolated, since a run asks for millions."""

import numpy as np

from costmodel.arrays import Floats, Values, one
from costmodel.candidates import Candidates
from costmodel.groups import stage_share
from costmodel.schedule import Pass, stall
from costmodel.system import System
from costmodel.work import Work
from optimizer.replay.loops import PassTimes, StepTimes


def step_times(system: System, c: Candidates) -> StepTimes:
    slots = c.batch_per_gpu * c.gpus
    axes = _axis(slots, 1.05, slots), _axis(c.longest, 1.25, c.decode_context)
    running, context = np.meshgrid(*axes, indexing="ij")
    work = Work.of_decode(system, c.replace(batch_per_gpu=running / c.gpus, decode_context=context))
    assumed = np.broadcast_to(work.longest_contexts, running.shape)[:, 0]
    return StepTimes(*axes, np.array(Pass(work).time_s, order="C"), np.array(assumed, float))


def pass_times(system: System, c: Candidates) -> PassTimes:
    token_axis = _axis(c.chunk, 1.2, c.chunk, np.minimum(c.new_len, c.chunk))
    axes = token_axis, _axis(c.dp, 1.3, c.dp), _axis(c.longest, 2, c.prefill_context)
    tokens, ranks, context = np.meshgrid(*axes, indexing="ij")
    work = Work.of_prefill(system, c.replace(prefill_context=context, context_spread=0.0), tokens, tokens * ranks)
    evens_chunks = one(c.pp) > 1 and system.engine.first_chunk > 1
    pipeline = one(stage_share(system, c)), one(stall(system, c.pp)), evens_chunks
    return PassTimes(*axes, np.array(Pass(work).time_s, order="C"), *pipeline)


def _axis(top: Values, ratio: float, *exact: Values) -> Floats:
    """Points from 1 to `top`, each `ratio` times the last. The plan's own are among them, so they are exact."""
    top = max(one(top), 2.0)
    grid = np.geomspace(1, top, 2 + int(np.log(top) / np.log(ratio))).round()
    return np.unique(np.hstack([grid, *exact]).clip(1, None))
