"""Whether the busiest GPU holds its weights, cache and buffers."""

import numpy as np

from constraints.check import Check, at_most
from costmodel.candidates import Candidates
from costmodel.memory import expert_side_memory, loading_peak
from costmodel.serving import Estimates
from costmodel.specs import GIB
from costmodel.system import System


def memory_check(system: System, e: Estimates) -> Check:
    message = "needs {need:.1f} GiB per GPU and may use {limit:.1f}, which is {over:.1f} GiB short"
    return at_most("memory", e.memory.total / GIB, system.memory_limit_gib, message)


def expert_side_checks(system: System, c: Candidates) -> list[Check]:
    if not np.any(c.apart):
        return []
    message = "needs {need:.1f} GiB on each expert GPU and may use {limit:.1f}"
    gib = expert_side_memory(system, c).total / GIB
    return [at_most("memory", gib, system.of_experts.memory_limit_gib, message, c.apart)]


def loading_checks(system: System, c: Candidates) -> list[Check]:
    """Whether the weights fit while they load. The margin is for serving, so loading may use it."""
    if not any(support.loading_bytes for support in system.support_by_case.distinct):
        return []
    message = "needs {need:.1f} GiB per GPU while the experts load, and has {limit:.1f}"
    return [at_most("memory", loading_peak(system, c) / GIB, system.gpu.memory_gib, message)]
