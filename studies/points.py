"""Given instances, one per row: their blanks filled with usual values, and batched for the cost model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from costmodel.calibration.profile import Profile
from costmodel.candidates import Array, Candidates
from costmodel.limits import MAX_EXPERTS, MAX_INSTANCE_GPUS, MAX_TOKENS
from costmodel.roles import Phase
from costmodel.specs.base import Spec
from costmodel.specs.dtypes import KvDtype, WeightDtype
from costmodel.specs.engine import Engine
from costmodel.specs.gpu import Gpu
from costmodel.specs.model import Model
from costmodel.specs.workload import DEFAULT_WORKLOAD, Workload
from costmodel.system import System
from costmodel.work import uses_all_to_all
from optimizer.placer import Effort, Placer, topologies
from optimizer.space import usually_node_limited

Gpus = Annotated[int, Field(gt=0, le=MAX_INSTANCE_GPUS)]
Tokens = Annotated[float, Field(gt=0, le=MAX_TOKENS)]


class Point(Spec):
    """One instance under one load, and what was measured on it, if anything. None takes the usual value."""

    id: str = ""
    group: str = "own"
    model: Model
    gpu: Gpu
    engine: Engine
    phase: Phase
    gpus: Gpus
    ep: Gpus | None = None
    attention_tp: Gpus = 1
    redundant_experts: int | None = Field(None, ge=0, le=MAX_EXPERTS)
    shared_expert_gpus: int = Field(0, ge=0)
    node_limited: bool | None = None
    microbatches: int | None = Field(None, ge=1, le=2)
    comm_sms: int | None = Field(None, ge=0)
    draft_tokens: int = Field(0, ge=0, le=16)
    accept_length: float | None = Field(None, ge=1)
    expert_dtype: WeightDtype | None = None
    kv_dtype: KvDtype | None = None
    combine_dtype: Literal["bf16", "fp8"] = "bf16"
    batch_per_gpu: Tokens | None = None
    tokens_per_gpu: Tokens | None = None
    input_len: Tokens | None = None
    output_len: Tokens | None = None
    context: float | None = Field(None, ge=0, le=MAX_TOKENS)
    balanced: bool = False

    tok_s_per_gpu: PositiveFloat | None = None
    tpot_ms: PositiveFloat | None = None

    @model_validator(mode="after")
    def _scorable(self) -> Self:
        ep = self.width
        if max(ep, self.attention_tp) > self.gpus:
            raise ValueError(f"ep ({ep}) and attention_tp ({self.attention_tp}) cannot exceed gpus ({self.gpus}).")
        if self.phase != "prefill" and self.batch_per_gpu is None:
            raise ValueError(f"batch_per_gpu is missing; phase {self.phase} needs it.")
        if self.accept_length and self.accept_length > 1 + self.draft_tokens:
            raise ValueError(f"accept_length {self.accept_length:g} needs more than {self.draft_tokens} draft_tokens.")
        if self.phase == "prefill" and (self.context or 0) >= (self.input_len or DEFAULT_WORKLOAD.input_len):
            raise ValueError("in prefill, context is the cached part of input_len, so it must be less than input_len.")
        if self.comm_sms and self.comm_sms >= self.gpu.sms:
            raise ValueError(f"comm_sms must be less than the {self.gpu.sms} SMs of {self.gpu.name}.")
        slots = (self.model.experts + self.redundant) // ep
        if self.shared_expert_gpus and self.shared_expert_gpus * max(slots, 1) > self.redundant:
            raise ValueError(
                f"shared_expert_gpus takes its slots from the {self.redundant} redundant_experts; raise those."
            )
        if self.model.experts + self.redundant > self.model.experts * ep:
            raise ValueError(f"{self.redundant} redundant_experts on EP{ep} would hold some expert twice on a GPU.")
        return self

    @property
    def redundant(self) -> int:
        return -self.model.experts % self.width if self.redundant_experts is None else self.redundant_experts

    @property
    def width(self) -> int:
        """The EP, which is all the GPUs unless it is given."""
        return self.ep or self.gpus

    @property
    def layout(self) -> tuple[str | int, ...]:
        """Rows of one layout lie on one curve."""
        return (
            self.model.name,
            self.gpu.name,
            self.engine.name,
            self.phase,
            self.gpus,
            self.width,
            self.attention_tp,
        )

    def candidate_fields(self) -> dict[str, float]:
        """The fields of Candidates; NaN where the usual value depends on the system."""
        input_len = self.input_len or DEFAULT_WORKLOAD.input_len
        cached = (self.context or 0.0) if self.phase == "prefill" else 0.0
        w = Workload.fixed(input_len, self.output_len or DEFAULT_WORKLOAD.output_len, cached / input_len)
        context = self.context if self.context and self.phase != "prefill" else w.decode_context
        usual_tokens = self.engine.usual_chunk / self.attention_tp if self.phase != "decode" else 0.0
        given = self.model_dump(include={"node_limited", "microbatches", "comm_sms", "accept_length"})
        return {name: np.nan if value is None else value for name, value in given.items()} | {
            "gpus": self.gpus,
            "ep": self.width,
            "attention_tp": self.attention_tp,
            "redundant_experts": self.redundant,
            "shared_expert_gpus": self.shared_expert_gpus,
            "draft_tokens": self.draft_tokens,
            "balanced": self.balanced,
            "batch_per_gpu": self.batch_per_gpu or 0.0,
            "tokens_per_gpu": self.tokens_per_gpu or usual_tokens,
            "input_len": input_len,
            "new_len": w.new_len,
            "output_len": w.output_len,
            "decode_context": context,
            "prefill_context": w.prefill_context,
            "longest": input_len if self.phase == "prefill" else context,
        }


@dataclass(frozen=True)
class Batch:
    """Points that share a system."""

    system: System
    given: Candidates  # accept_length is NaN where the model's own applies
    rows: Array  # their places among all the points

    def candidates(self, system: System) -> Candidates:
        """Under `system`, which may carry a fit's trial parameters."""
        c = self.given
        return c.replace(accept_length=_or(c.accept_length, system.accept_length(c.draft_tokens)))


def batches(points: Sequence[Point], profile: Profile) -> list[Batch]:
    rows = defaultdict(list)
    for row, p in enumerate(points):
        rows[p.model, p.gpu, p.engine.name, p.phase, p.expert_dtype, p.kv_dtype, p.combine_dtype].append(row)
    placers: dict[tuple[Model, str], Placer] = {}
    result = []
    for members in rows.values():
        p = points[members[0]]
        system = _system(p, profile)
        fields = [points[row].candidate_fields() for row in members]
        c = _usual(system, Candidates(**{name: np.array([own[name] for own in fields], float) for name in fields[0]}))
        if (p.model, p.engine.name) not in placers:
            placers[p.model, p.engine.name] = Placer.synthetic(system)
        distinct, index = topologies(system, c)
        packing = np.array([placers[p.model, p.engine.name].imbalance(t, Effort.QUICK) for t in distinct])[index]
        result.append(Batch(system, c.replace(packing=packing), np.array(members)))
    return result


def _system(p: Point, profile: Profile) -> System:
    """Where the cache's dtype is not given, it is FP8 on GPUs with FP4, as the engines' recipes for those have it."""
    kv_dtype = p.kv_dtype or p.model.kv_dtype or ("fp8" if p.gpu.fp4_tflops else "bf16")
    return System(p.model, p.gpu, p.engine, p.phase, profile, p.expert_dtype, kv_dtype, p.combine_dtype)


def _usual(system: System, c: Candidates) -> Candidates:
    engine, all_to_all = system.engine, uses_all_to_all(system, c)
    overlaps = all_to_all & engine.overlaps(system.model, system.phase)
    return c.replace(
        balanced=c.balanced > 0,
        node_limited=_or(c.node_limited, usually_node_limited(system, c)) > 0,
        microbatches=_or(c.microbatches, np.where(overlaps, engine.usual_microbatches, 1)),
        comm_sms=_or(c.comm_sms, engine.usual_comm_sms * all_to_all * (system.phase != "decode")),
    )


def _or(given: Array, usual: Array) -> Array:
    return np.where(np.isnan(given), usual, given)
