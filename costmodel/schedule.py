"""From operator times to a forward pass: a sum for one microbatch, the phase's overlap for two."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Values
from costmodel.calibration.error import layout_of, load_of
from costmodel.groups import stage_share
from costmodel.kernel_time import Op, Stage
from costmodel.operators.layer import operators
from costmodel.specs import Compressed
from costmodel.system import System
from costmodel.work import Work


class Slot(NamedTuple):
    """Compute, and the transfers that are in flight meanwhile."""

    compute: tuple[Stage, ...] = ()
    transfers: tuple[Stage, ...] = ()
    microbatch: int = 0  # 0 or 1; the transfers and the shared expert are the other one's


MOE: tuple[Stage, ...] = ("qkv", "attention", "dispatch", "shared", "experts", "combine", "reduce")
DENSE: tuple[Stage, ...] = ("qkv", "attention", "dense", "reduce")

SERIAL = (
    Slot(("qkv", "attention")),
    Slot(transfers=("dispatch",)),
    Slot(("shared", "experts")),
    Slot(transfers=("combine", "reduce")),
)
FUSED = (Slot(("qkv", "attention")), Slot(("shared", "experts"), ("dispatch", "combine")), Slot(transfers=("reduce",)))
# DeepSeek's published schedules. In prefill, each microbatch's attention and experts hide the other's transfers.
PREFILL_OVERLAP = (
    Slot(("shared", "qkv", "attention"), ("combine",), 0),
    Slot(("qkv", "attention"), ("dispatch",), 1),
    Slot(("experts", "reduce"), ("dispatch",), 0),
    Slot(("experts", "reduce", "shared"), ("combine",), 1),
)
# In decode the microbatches take equal turns, of which this is one. Core attention hides the longer transfer.
DECODE_OVERLAP = (
    Slot(("shared", "qkv"), ("dispatch",), 0),
    Slot(("experts", "reduce"), (), 1),
    Slot(("attention",), ("combine",), 0),
)
DECODE_TURNS = (*DECODE_OVERLAP, *(slot._replace(microbatch=1 - slot.microbatch) for slot in DECODE_OVERLAP))
SIDES: dict[str, tuple[Stage, ...]] = {
    "attention": ("qkv", "attention", "shared"),
    "transfers": ("dispatch", "combine"),
    "experts": ("experts",),
}


def slot_s(slot: Slot, stage_s: Mapping[Stage, Values], leak: Values = 0.0) -> Values:
    """`leak` is the share of the shorter side that contention keeps from being hidden."""
    compute_s, transfer_s = (sum(stage_s[stage] for stage in side) for side in (slot.compute, slot.transfers))
    if not (slot.compute and slot.transfers):
        return compute_s + transfer_s
    return np.maximum(compute_s, transfer_s) + np.minimum(leak, 1.0) * np.minimum(compute_s, transfer_s)


def stall(system: System, passes: Values) -> Values:
    """How much a pipeline with so many passes in it is slowed, as they differ in length and wait for each other."""
    return 1 + system.parameters.pipeline_stall * np.log2(passes)


@dataclass(frozen=True)
class Pass:
    """One forward pass over all microbatches, drafts included, through all the stages of a pipeline."""

    work: Work

    @cached_property
    def ops(self) -> list[Op]:
        return operators(self.work)

    @cached_property
    def stage_s(self) -> dict[Stage, Values]:
        """Each stage's seconds per microbatch, in the mean layer."""
        stages: dict[Stage, Values] = defaultdict(float)
        for op in self.ops:
            stages[op.stage] = stages[op.stage] + (op.time_s if op.layer_share == 1 else op.time_s * op.layer_share)
        return stages

    def schedule(self, microbatches: int) -> tuple[Slot, ...]:
        """The slots of one MoE layer, for all its microbatches."""
        if microbatches > 1:
            return PREFILL_OVERLAP if self.work.prefill else DECODE_TURNS
        return FUSED if self.work.system.engine.fuses_exchange else SERIAL

    @property
    def leak(self) -> Values:
        parameters = self.work.system.parameters
        return parameters.prefill_leak if self.work.prefill else parameters.decode_leak

    @cached_property
    def moe_layer_s(self) -> Values:
        def layer_s(slots: tuple[Slot, ...]) -> Values:
            repeats = Counter(slot._replace(microbatch=0) for slot in slots)
            return sum(times * slot_s(slot, self.stage_s, self.leak) for slot, times in repeats.items())

        one_s, two_s = layer_s(self.schedule(1)), layer_s(self.schedule(2))
        colocated_s = np.where(self.work.c.microbatches > 1, two_s, one_s)
        apart = self.work.c.apart
        return np.where(apart, self._ping_pong_s, colocated_s) if np.any(apart) else colocated_s

    @cached_property
    def sides_s(self) -> dict[str, Values]:
        """One microbatch's time in a layer on the attention GPUs, the links and the expert GPUs, where those differ.

        Within an NVLink domain, a fused kernel moves the tokens beside the experts' arithmetic.
        """
        w = self.work
        stage_s = self.stage_s
        attention_s, transfers_s, experts_s = (sum(stage_s[stage] for stage in stages) for stages in SIDES.values())
        fused = w.system.fuses_m_to_n & np.logical_not(w.crosses_nics)
        fused_s = slot_s(Slot(SIDES["experts"], SIDES["transfers"]), stage_s, w.system.parameters.fused_leak)
        experts_s = np.where(fused, fused_s, experts_s)
        return {"attention": attention_s, "transfers": np.where(fused, 0.0, transfers_s), "experts": experts_s}

    @property
    def _ping_pong_s(self) -> Values:
        """The busiest side sets the pace, unless there are too few microbatches to keep it busy.

        With an ordinary all-to-all library, the published runs are as slow as if nothing overlapped.
        """
        microbatches = self.work.c.microbatches
        times_s = list(self.sides_s.values())
        if not self.work.system.fuses_m_to_n:
            return microbatches * sum(times_s)
        return np.maximum(microbatches * np.maximum.reduce(np.broadcast_arrays(*times_s)), sum(times_s))

    @cached_property
    def draft_passes(self) -> Values:
        drafts = self.work.c.draft_tokens * (not self.work.prefill)
        return np.minimum(drafts, 1) if self.work.system.model.drafts_in_parallel else drafts

    @cached_property
    def moe_layers(self) -> Values:
        """MoE layers that the pass runs. A draft layer takes as long as one of them."""
        w = self.work
        model = self.work.system.model
        layers = w.groups.experts.layers + self.draft_passes * (model.mtp_layers if model.drafts_in_parallel else 1)
        if w.prefill and model.prefill_layers:  # the layers past the encoder replay only the prompt's last window
            window = max((a.window for a in model.attention if isinstance(a, Compressed)), default=0)
            return model.prefill_layers + (layers - model.prefill_layers) * np.minimum(1.0, window / w.c.new_len)
        return layers

    def calls(self, op: Op) -> Values:
        """How often the pass runs an operator."""
        if op.stage in ("head", "sends"):
            return 1 + self.draft_passes * (op.stage == "head")
        dense_layers = len(self.work.system.model.dense_layer_ids)
        layers = self.moe_layers * (op.stage in MOE) + dense_layers * (op.stage in DENSE)
        return layers * self.work.c.microbatches * op.layer_share

    @cached_property
    def gpu_s(self) -> Values:
        dense_layers = len(self.work.system.model.dense_layer_ids)
        dense_s = dense_layers * self.work.c.microbatches * sum(self.stage_s[stage] for stage in DENSE)
        ends_s = (1 + self.draft_passes) * self.stage_s["head"] + self.stage_s["sends"]
        return self.moe_layers * self.moe_layer_s + dense_s + ends_s

    @cached_property
    def time_s(self) -> Values:
        w = self.work
        c = self.work.c
        parameters = self.work.system.parameters
        host_s = parameters.step_overhead + parameters.request_overhead * w.requests * c.microbatches
        host_s = host_s + parameters.rank_sync * (c.dp > 1) + parameters.draft_overhead * self.draft_passes
        if not w.system.engine.overlaps_host_in_pipeline and np.any(c.pp > 1):
            host_s = host_s + parameters.stage_scheduling * c.pp * (c.pp > 1)
        if w.prefill:
            host_s = host_s + parameters.prompt_overhead * w.tokens * c.microbatches / c.new_len
            return (host_s + self._eager_s) * self.calibrated
        ahead = c.apart | w.system.runs_ahead  # the engines that are built for expert GPUs always run ahead
        if np.any(ahead):
            host_s = np.where(ahead, np.maximum(host_s - self.gpu_s, 0.0), host_s)
        return (host_s + self.gpu_s) * self.calibrated * self._queueing

    @cached_property
    def calibrated(self) -> Values:
        """The factor on every operator's time for what the coefficients do not explain."""
        system = self.work.system
        c = self.work.c
        factor = c.pace * c.caution * c.slowdown
        if not system.profile.own:
            return factor
        return factor * np.exp(system.posterior.shift(system.model_key, layout_of(c), load_of(c, system.role.decodes)))

    @property
    def slowest_stage_s(self) -> Values:
        """How soon the next chunk of a prompt can follow."""
        return self.time_s * stage_share(self.work.system, self.work.c)

    @property
    def _queueing(self) -> Values:
        """A decode step that shares a pipeline with others moves at the pace of its slowest stage."""
        system = self.work.system
        c = self.work.c
        if not np.any(c.pp > 1):
            return 1.0
        passes = np.clip(c.batch_per_gpu * c.gpus, 1, c.pp)
        return np.maximum(1.0, passes * stage_share(system, c)) * stall(system, passes)

    @property
    def _eager_s(self) -> Values:
        """Prefill has no CUDA graph, so a short pass waits for the CPU's launches.

        An all-to-all starts with a handshake whose counts the CPU must read, so it cannot launch far ahead.
        """
        w = self.work
        parameters = self.work.system.parameters
        layers = self.moe_layers
        launch_s = parameters.eager_launch + parameters.exchange_launch * w.groups.all_to_all
        leaves_domain = w.groups.experts.gpus > w.system.gpu.domain_gpus
        stall_s = (parameters.launch_stall * launch_s + parameters.nic_handshake * leaves_domain) * w.groups.all_to_all
        return np.hypot(self.gpu_s + stall_s * layers * (w.c.microbatches == 1), launch_s * layers * w.c.microbatches)

    def causes(self) -> dict[str, Values]:
        """The pass's seconds by what they are spent on. Communication counts only where no compute hides it."""
        compute_s: Values = 0.0
        memory_s: Values = 0.0
        busy_s: Values = 0.0
        for op in self.ops:
            if not op.on_link:
                calls = self.calls(op) * self._on_the_path(op)
                work_s = (op.time_s - op.fixed_s) * calls
                compute_bound = op.compute_s > op.memory_s
                compute_s = compute_s + work_s * compute_bound
                memory_s = memory_s + work_s * (1 - compute_bound)
                busy_s = busy_s + op.time_s * calls
        link_s = self.gpu_s - busy_s
        causes = {"compute": compute_s, "memory_bandwidth": memory_s, "communication": link_s}
        causes = {cause: seconds * self.calibrated for cause, seconds in causes.items()}
        return causes | {"overhead": self.time_s - sum(causes.values())}

    def _on_the_path(self, op: Op) -> Values:
        """Of two groups of GPUs, only the busier one counts; the rest of its time is a wait for the other's tokens."""
        apart = self.work.c.apart
        if not np.any(apart) or op.stage not in MOE:
            return 1.0
        experts_bind = self.sides_s["experts"] > self.sides_s["attention"]
        return np.where(apart, experts_bind == (op.stage == "experts"), 1.0)

    def bottleneck(self) -> NDArray[np.str_]:
        """The name of the largest cause."""
        causes = self.causes()
        return np.array(list(causes))[np.argmax(np.broadcast_arrays(*causes.values()), axis=0)]
