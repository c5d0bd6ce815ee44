"""Given instances, one per row: their blanks filled with usual values, and batched for the cost model."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, create_model, model_validator

from costmodel.arrays import Floats, Values
from costmodel.calibration.profile import Profile
from costmodel.candidates import Candidates
from costmodel.deployment import Group
from costmodel.groups import uses_all_to_all
from costmodel.layout import FIELDS, SWITCHES, Layout, LayoutField
from costmodel.limits import MAX_INSTANCE_GPUS, MAX_TOKENS
from costmodel.roles import DECODE, ROLES, Phase, Role
from costmodel.specs import (
    DEFAULT_WORKLOAD,
    Engine,
    Gpu,
    KvDtype,
    LibraryName,
    Model,
    Network,
    Spec,
    WeightDtype,
    Workload,
)
from costmodel.support import supports
from costmodel.system import System
from optimizer.placer import Effort, Placer, placings
from optimizer.space import usually_node_limited

Tokens = Annotated[float, Field(ge=1e-6, le=MAX_TOKENS)]
Measured = Annotated[float, Field(ge=1e-6, le=1e12)]
_AS_GIVEN = (*FIELDS, "accept_length", "shared_expert_gpus", "balanced", "packing")


def _given(declared: LayoutField) -> Any:
    """The type and default of a layout's field in a point. A measured batch is a mean, so it may be any fraction."""
    kinds: dict[type, Any] = {
        int: Annotated[int, Field(ge=declared.least, le=declared.most)],
        bool: bool,
        float: Tokens,
    }
    return kinds[declared.type] | None, None


if TYPE_CHECKING:

    class _PointLayout(Spec, Layout[int | None, bool | None, float | None]): ...

else:
    _PointLayout = create_model("_PointLayout", __base__=Spec, **{name: _given(f) for name, f in FIELDS.items()})


class Point(_PointLayout):
    """One instance with one batch, and what was measured on it, if anything. None takes the usual value."""

    id: str = ""
    group: str = "own"
    origin: str = "own"  # who measured it; rows of one origin share a cluster and a build
    pair: str | None = None  # rows that share it differ in one choice
    ratio_only: bool = False  # the measurement means something only against its pair
    model: Model
    gpu: Gpu
    expert_gpu: Gpu | None = None
    engine: Engine
    phase: Phase
    network: Network | None = None
    a2a_library: LibraryName | None = None
    gpus: int = Field(gt=0, le=MAX_INSTANCE_GPUS)
    shared_expert_gpus: int = Field(0, ge=0, le=MAX_INSTANCE_GPUS)
    accept_length: float | None = Field(None, ge=1)
    expert_dtype: WeightDtype | None = None
    kv_dtype: KvDtype | None = None
    cache_as_planned: bool = Field(False, exclude=True)  # without a kv_dtype, it has a plan's cache, not a benchmark's
    combine_dtype: Literal["bf16", "fp8"] = "bf16"
    input_len: Tokens | None = None
    output_len: Tokens | None = None
    context: float | None = Field(None, ge=0, le=MAX_TOKENS)
    cache_hit: float | None = Field(None, ge=0, lt=1)
    host_cache_gib: float = Field(0.0, ge=0, le=1e6)  # with any, cached prefixes are loaded from the host
    packing: float | None = Field(None, ge=1, le=MAX_INSTANCE_GPUS)  # of a placement that is known, as in a plan's pool
    balanced: bool = False
    arrivals: Literal["staggered", "waves", "poisson"] = "staggered"

    tok_s_per_gpu: Measured | None = None
    tpot_ms: Measured | None = None
    ttft_ms: Measured | None = None

    @model_validator(mode="after")
    def _scorable(self) -> Self:
        ep = self.ep_size
        drafts = self.draft_tokens or 0
        if self.gpus % (self.pp or 1):
            raise ValueError(f"gpus ({self.gpus}) counts all stages, so it must be a multiple of pp ({self.pp}).")
        if self.expert_gpus and ROLES[self.phase] is not DECODE:
            raise ValueError(f"expert_gpus are for phase decode, not {self.phase}.")
        if self.expert_gpus and (ep > self.expert_gpus or self.expert_gpus + self.tp_size > self.stage_gpus):
            raise ValueError("gpus must hold expert_gpus and an attention rank, and ep cannot exceed expert_gpus.")
        if self.expert_gpu and not self.expert_gpus:
            raise ValueError("expert_gpu is the kind of the expert_gpus; give their number too.")
        if max(ep, self.tp_size) > self.stage_gpus:
            limit = f"the {self.stage_gpus} gpus of a stage" if self.stage_gpus < self.gpus else f"gpus ({self.gpus})"
            raise ValueError(f"ep ({ep}) and attention_tp ({self.tp_size}) cannot exceed {limit}.")
        most_cp = self.stage_gpus // self.tp_size if self.role.sends_cache else self.tp_size
        if (self.cp or 1) > most_cp:
            whole = "a stage's gpus over attention_tp" if self.role.sends_cache else "attention_tp"
            raise ValueError(f"in phase {self.phase}, cp ({self.cp}) cannot exceed {whole} ({most_cp}).")
        if self.role.decodes and self.batch_per_gpu is None:
            raise ValueError(f"batch_per_gpu is missing; phase {self.phase} needs it.")
        if self.accept_length and self.accept_length > 1 + drafts:
            raise ValueError(f"accept_length {self.accept_length:g} needs more than {drafts} draft_tokens.")
        prefix = self.context if self.role.sends_cache else None
        input_len = self.input_len or DEFAULT_WORKLOAD.input_len
        if prefix and prefix >= input_len:
            raise ValueError("in prefill, context is the cached part of input_len, so it must be less than input_len.")
        if prefix and self.cache_hit and abs(prefix / input_len - self.cache_hit) > 0.01:
            raise ValueError("in prefill, context and cache_hit both give the cached part of a prompt. Drop one.")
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
        return -self.model.experts % self.ep_size if self.redundant_experts is None else self.redundant_experts

    @property
    def role(self) -> Role:
        return ROLES[self.phase]

    @property
    def stage_gpus(self) -> int:
        return self.gpus // (self.pp or 1)

    @property
    def splits_requests(self) -> bool:
        """Whether a request is split over pipeline stages or context-parallel ranks."""
        return max(self.pp or 1, self.cp or 1) > 1

    @property
    def ep_size(self) -> int:
        return self.ep or self.expert_gpus or self.stage_gpus

    @property
    def tp_size(self) -> int:
        return self.attention_tp or 1

    @property
    def layout(self) -> tuple[str | int, ...]:
        """A key for the point's layout. Rows with the same key lie on one curve."""
        sizes = [self.gpus, self.ep_size, self.tp_size]
        if self.splits_requests:
            sizes += [self.pp or 1, self.cp or 1]
        return self.model.name, self.gpu.name, self.engine.name, self.phase, *sizes

    @property
    def workload(self) -> Workload:
        input_len = self.input_len or DEFAULT_WORKLOAD.input_len
        cached = (self.context or 0.0) if self.role.sends_cache else 0.0
        cached = cached or (self.cache_hit or 0.0) * input_len
        workload = Workload.fixed(input_len, self.output_len or DEFAULT_WORKLOAD.output_len, cached / input_len)
        return workload.replace(decode_context=self.context) if self.context and self.role.decodes else workload

    def candidate_fields(self) -> dict[str, float]:
        """The fields of Candidates; NaN where `_with_usual_values` has to fill them in."""
        w = self.workload
        given = {name: getattr(self, name) for name in _AS_GIVEN}
        return {name: np.nan if value is None else value for name, value in given.items()} | {
            "ep": self.ep_size,
            "attention_tp": self.tp_size,
            "redundant_experts": self.redundant,
            "pp": self.pp or 1,
            "cp": self.cp or 1,
            "expert_gpus": self.expert_gpus or 0,
            "waves": self.arrivals == "waves",
            "bunched": self.arrivals == "staggered",
            "input_len": w.input_len,
            "new_len": w.new_len,
            "output_len": w.output_len,
            "decode_context": w.decode_context,
            "prefill_context": w.prefill_context,
            "longest": w.decode_context if self.role.decodes else w.input_len,
        }


def batches(points: Sequence[Point], profile: Profile) -> list[Group]:
    """The points by system. Their accept_length is NaN where the model's own applies."""
    rows = defaultdict(list)
    for row, p in enumerate(points):
        formats = p.expert_dtype or p.model.precision.experts, usual_kv_dtype(p), p.kv_dtype, p.combine_dtype
        rows[
            p.model, p.gpu, p.expert_gpu, p.engine.name, p.phase, formats, p.network, p.a2a_library, p.host_cache_gib
        ].append(row)
    placers: dict[Model, Placer] = {}
    result = []
    for members in rows.values():
        p = points[members[0]]
        system = _system(p, profile)
        fields = [points[row].candidate_fields() for row in members]
        given: dict[str, Any] = {name: np.array([values[name] for values in fields], float) for name in fields[0]}
        c = _with_usual_values(system, Candidates(**given, splits_prompts=system.role.sends_cache))
        if np.isnan(c.packing).any():
            if p.model not in placers:
                placers[p.model] = Placer.synthetic(p.model)
            distinct, index = placings(system, c)
            packing = np.array([placers[p.model].imbalance(t, Effort.QUICK) for t in distinct])[index]
            c = c.replace(packing=_given_or(c.packing, packing))
        result.append(Group(system, c, np.array(members)))
    return result


def usual_kv_dtype(p: Point) -> KvDtype:
    """A benchmark that does not name its cache had the checkpoint's, or FP8 on GPUs with FP4, as in their recipes."""
    if p.cache_as_planned:
        return p.kv_dtype or "bf16"
    return p.kv_dtype or p.model.kv_dtype or ("fp8" if p.gpu.fp4_tflops else "bf16")


def _system(p: Point, profile: Profile) -> System:
    kv_dtype = usual_kv_dtype(p)
    gpu = p.gpu.on(p.network)
    system = System(p.model, gpu, p.engine, p.phase, profile, p.expert_dtype, kv_dtype, p.combine_dtype, p.a2a_library)
    system = system.replace(host_cache_gib=p.host_cache_gib)
    system = system.replace(expert_gpu=p.expert_gpu)
    return system if p.kv_dtype else system.with_a_cache_that_runs()


def _with_usual_values(system: System, c: Candidates) -> Candidates:
    """What the engine would run with, or else each field's default."""
    engine = system.engine
    prefills = system.role.prefills
    overlaps = uses_all_to_all(system, c) & engine.overlaps(system.model, system.role)
    microbatches = np.where(c.apart, 2, np.where(overlaps, engine.usual_microbatches, 1))
    c = c.replace(microbatches=_given_or(c.microbatches, microbatches))
    defaults = {name: field.default for name, field in FIELDS.items() if field.default is not None}
    sets_sms = supports(system, c).each(lambda support: support.library.sets_sms)
    usual: dict[str, Any] = defaults | {
        "node_limited": usually_node_limited(system, c),
        "comm_sms": engine.usual_comm_sms * (sets_sms & prefills),
        "tokens_per_gpu": _usual_chunk(system, c) / c.rank_gpus * prefills,
    }
    c = c.replace(**{name: _given_or(c.column(name), value) for name, value in usual.items()})
    return c.replace(**{name: c.column(name) > 0 for name in (*SWITCHES, "balanced", "waves", "bunched")})


def _usual_chunk(system: System, c: Candidates) -> Values:
    """A prefill instance that splits its prompts is there for their TTFT, so it takes one at a time."""
    chunk = np.minimum(system.engine.usual_chunk * c.prompt_cp, system.engine.largest_chunk(c.prompt_cp))
    return np.where(system.role.sends_cache & (c.pp * c.cp > 1), np.minimum(chunk, c.new_len), chunk)


def _given_or(given: Values, usual: Values) -> Floats:
    return np.where(np.isnan(given), usual, given)
