"""What binds the expert layer at each EP size and load: its arithmetic, reading its weights, or moving its tokens."""

from dataclasses import replace

import numpy as np

from costmodel.arrays import Floats, one
from costmodel.groups import gpu_groups
from costmodel.schedule import Pass
from costmodel.specs import Spec
from costmodel.work import Work
from optimizer.space import MAX_GPUS_PER_EXPERT

REGIMES = ("compute", "weight reads", "communication")
EP_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512)
MOST_TOKENS = 16384
STEPS_PER_DOUBLING = 3


class RegimeMap(Spec):
    """Tokens are per GPU and microbatch, drafts included. The instance's own EP and tokens are on the grid."""

    eps: list[int]
    tokens: list[float]
    binds: list[list[int]]  # [ep, tokens]: an index into REGIMES
    own_tokens: float
    own_us: list[float]  # [regime]


def regime_map(work: Work) -> RegimeMap:
    """The map around one instance's work. Its other choices stay: precision, redundancy, SMs and tensor parallelism."""
    c = work.c[0]
    planned_tokens = one(work.instance_tokens / c.routed_gpus)
    widest = MAX_GPUS_PER_EXPERT * work.system.model.experts
    eps = sorted({int(c.ep), *(ep for ep in EP_SIZES if ep <= widest)})
    low, high = STEPS_PER_DOUBLING * np.log2(
        [min(1, planned_tokens) / planned_tokens, max(MOST_TOKENS / planned_tokens, 1)]
    )
    loads = planned_tokens * 2 ** (np.arange(np.floor(low) - 1, np.ceil(high) + 2) / STEPS_PER_DOUBLING)

    ep = np.repeat(np.array(eps, float), len(loads))
    tokens = np.tile(loads, len(eps))
    gpus = ep * c.routed_gpus / c.ep
    larger = ep / c.ep
    grid = c.replace(ep=ep, gpus=c.gpus * larger, expert_gpus=c.expert_gpus * larger)
    grid = grid.replace(attention_tp=np.minimum(c.attention_tp, grid.attention_gpus))
    on_grid = replace(work, c=grid, groups=gpu_groups(work.system, grid))
    times_s = _times_s(replace(on_grid, tokens=tokens * grid.attention_tp, instance_tokens=tokens * gpus))
    return RegimeMap(
        eps=eps,
        tokens=loads.tolist(),
        binds=times_s.argmax(axis=0).reshape(len(eps), -1).tolist(),
        own_tokens=planned_tokens,
        own_us=(times_s[:, np.argmax((ep == c.ep) & (tokens == planned_tokens))] * 1e6).tolist(),
    )


def _times_s(work: Work) -> Floats:
    """The expert layer's time in compute, weight reads and communication: [regime, candidate]."""
    step = Pass(work)
    ops = step.ops
    experts = next(op for op in ops if op.stage == "experts")
    link_s = sum(op.time_s for op in ops if op.stage in ("dispatch", "combine", "reduce"))
    return np.array(np.broadcast_arrays(experts.compute_s, experts.memory_s, link_s)) * step.calibrated
