"""Follows a forward pass of the routed experts up to their first matrix multiplication, which needs a GPU."""

import re
import traceback
from collections.abc import Callable
from typing import Any

from engine_check.inside import stand_ins
from engine_check.inside.stages import Refused, describe
from engine_check.inside.weights import held_bytes
from engine_check.messages import Answer

EXPERT_KERNELS = re.compile(
    r"grouped.*gemm|gemm.*(grouped|masked)|marlin_gemm|\.matmul|fused_experts|fused_moe_kernel|batched_triton_kernel"
    r"|^(flashinfer|ops)\..*(_moe(_bf16|_nvfp4|_out)?(_wrapper)?|MoEWrapper\.run)$"
)


class KernelReached(BaseException):
    pass


class Pass:
    """Tells the engine's own errors from those that a stand-in's result or a tensor without values may have caused."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer
        self.prepared = True
        self.called = list[str]()

    def prepare(self, layers: list[Any], kind: str) -> None:
        """Lets the engine pad and repack the last layer's weights, and counts the change for each of the layers."""
        last = layers[-1]
        before = held_bytes(last)
        self.prepared = self._attempt(
            lambda: last.quant_method.process_weights_after_loading(last), "preparing the weights", None
        )
        if self.prepared:
            self.answer.weights[kind] += (held_bytes(last) - before) * len(layers)

    def follow(self, forward: Callable[[], object]) -> str:
        """Runs the forward pass, and returns the name of the experts' kernel that it reaches."""
        try:
            if self._attempt(forward, "the forward pass", EXPERT_KERNELS):
                self.answer.unreached.append(f"a kernel that is known to run experts, among {self.called}")
        except KernelReached as kernel:
            return str(kernel)
        return "no kernel"

    def _attempt(self, step: Callable[[], object], what: str, goal: re.Pattern[str] | None) -> bool:
        self.called.clear()

        def listen(path: str) -> None:
            if goal and goal.search(path):
                raise KernelReached(path)
            self.called.append(path)

        stand_ins.listeners.append(listen)
        try:
            step()
        except Exception as error:
            if self._is_engine_error(error, bool(self.called)):
                raise
            traceback.print_exc()
            self.answer.unreached.append(f"the rest of {what}: {describe(error)}")
            return False
        finally:
            stand_ins.listeners.remove(listen)
        return True

    def _is_engine_error(self, error: Exception, after_stand_in: bool) -> bool:
        last = traceback.extract_tb(error.__traceback__)[-1]
        line = (last.line or "") if re.search(r"-packages/(sglang|vllm)/", last.filename) else ""
        if isinstance(error, Refused) or line.startswith(("raise NotImplementedError", "assert False")):
            return True
        if not self.prepared or re.search("meta|StandIn", str(error), re.IGNORECASE):
            return False
        return line.startswith(("raise", "assert")) or not after_stand_in
