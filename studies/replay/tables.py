"""Step times, computed once by the cost model on a grid and then interpolated, since a run asks for millions."""

import numpy as np

from costmodel.arrays import Floats, Values, one
from costmodel.candidates import Candidates
from costmodel.schedule import Pass
from costmodel.system import System
from costmodel.work import Work
from studies.replay.loops import PassTimes, StepTimes


def step_times(system: System, c: Candidates) -> StepTimes:
    slots = c.batch_per_gpu * c.gpus
    axes = _axis(slots, 1.05, slots), _axis(c.longest, 1.25, c.decode_context)
    running, context = np.meshgrid(*axes, indexing="ij")
    work = Work.of_decode(system, c.replace(batch_per_gpu=running / c.gpus, decode_context=context))
    assumed = np.broadcast_to(work.longest_contexts, running.shape)[:, 0]
    return StepTimes(*axes, np.array(Pass(work).time_s, order="C"), np.array(assumed, float))


def pass_times(system: System, c: Candidates) -> PassTimes:
    chunk = c.tokens_per_gpu * c.attention_tp
    own = _axis(chunk, 1.2, chunk, np.minimum(c.new_len, chunk))
    axes = own, _axis(c.dp, 1.3, c.dp), _axis(c.longest, 2, c.prefill_context)
    tokens, ranks, context = np.meshgrid(*axes, indexing="ij")
    work = Work.of_prefill(system, c.replace(prefill_context=context), tokens, tokens * ranks)
    return PassTimes(*axes, np.array(Pass(work).time_s, order="C"))


def _axis(top: Values, ratio: float, *exact: Values) -> Floats:
    """Points from 1 to `top`, each `ratio` times the last. The plan's own are among them, so they are exact."""
    top = max(one(top), 2.0)
    grid = np.geomspace(1, top, 2 + int(np.log(top) / np.log(ratio))).round()
    return np.unique(np.hstack([grid, *exact]).clip(1, None))
