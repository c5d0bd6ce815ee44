"""Follows a forward pass of the routed experts up to their first matrix multiplication, which needs a GPU."""

import re
import traceback
from collections.abc import Callable

from engine_check.inside import stand_ins
from engine_check.inside.stages import Refused, describe
from engine_check.messages import Answer

EXPERT_KERNELS = re.compile(r"grouped.*gemm|gemm.*(grouped|masked)|marlin_gemm|fused_moe_kernel|_moe$|\.matmul")


class KernelReached(BaseException):
    pass


def prepare(process_weights: Callable[[], object], answer: Answer) -> bool:
    """Whether the engine's rearranging of loaded weights could be followed."""
    return _attempt(process_weights, "preparing the weights", answer, None)


def follow(forward: Callable[[], object], answer: Answer) -> str:
    """The kernel's name."""
    try:
        if _attempt(forward, "the forward pass", answer, EXPERT_KERNELS):
            answer.unreached.append("the forward pass called no kernel that is known to run experts")
    except KernelReached as kernel:
        return str(kernel)
    return "no kernel"


def _attempt(step: Callable[[], object], what: str, answer: Answer, goal: re.Pattern[str] | None) -> bool:
    """An error is the engine's own unless it may come from a stand-in's result or a tensor without values."""
    called: list[str] = []

    def listen(path: str) -> None:
        if goal and goal.search(path):
            raise KernelReached(path)
        called.append(path)

    stand_ins.listeners.append(listen)
    try:
        step()
    except Exception as error:
        if _is_deliberate(error) or not (called or "meta" in str(error).lower()):
            raise
        traceback.print_exc()
        answer.unreached.append(f"the rest of {what}: {describe(error)}")
        return False
    finally:
        stand_ins.listeners.remove(listen)
    return True


def _is_deliberate(error: Exception) -> bool:
    last = traceback.extract_tb(error.__traceback__)[-1]
    by_engine = re.search(r"-packages/(sglang|vllm)/", last.filename) is not None
    return isinstance(error, Refused) or (by_engine and (last.line or "").startswith(("raise", "assert")))
