"""Whether the busiest GPU holds its weights, cache and buffers."""

from constraints.check import Check, at_most
from costmodel.serving import Estimates
from costmodel.specs import GIB
from costmodel.system import System


def memory_check(system: System, e: Estimates) -> Check:
    message = "needs {need:.1f} GiB per GPU and may use {limit:.1f}, which is {over:.1f} GiB short"
    return at_most("memory", e.memory.total / GIB, system.memory_limit_gib, message)
