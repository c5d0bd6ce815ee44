"""One model on one kind of GPU under one engine, in one phase: all that a set of candidates has in common."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from costmodel import catalog, support
from costmodel.arrays import Values
from costmodel.calibration.error import Posterior, posterior
from costmodel.calibration.nearest import NearestEvidence
from costmodel.calibration.parameters import Parameters
from costmodel.calibration.profile import Profile
from costmodel.roles import ROLES, Phase, Role
from costmodel.specs import (
    LEAST_MARGIN,
    Balancing,
    Engine,
    Formats,
    Gpu,
    Kernels,
    KvDtype,
    LibraryName,
    MathDtype,
    Model,
    Precision,
    Support,
    WeightDtype,
    WeightFormat,
)


@dataclass(frozen=True)
class System:
    model: Model
    gpu: Gpu
    engine: Engine
    phase: Phase
    profile: Profile
    expert_dtype: WeightDtype | None = None  # None keeps the model's format
    kv_dtype: KvDtype = "bf16"
    combine_dtype: Literal["bf16", "fp8"] = "bf16"
    a2a_library: LibraryName | None = None  # None picks the best that the engine runs there
    balancing: Balancing | None = None  # how its experts are placed; None picks the best that the engine runs
    allow_unconfirmed: bool = False
    recorded_loads: bool = False
    memory_margin: float = LEAST_MARGIN
    host_cache_gib: float = 0.0  # each node's host memory for prefixes
    max_context: int | None = None  # the engine refuses a longer request, and sizes its tables for this one
    min_context: int = 0  # every attention rank keeps room for one request of so many tokens
    unequal_tp: bool = False  # prefill and decode differ in attention TP, whatever else is searched
    acceptance: tuple[float, ...] = ()  # the chance of each draft in turn, where the user gives it
    runs_ahead: bool = False  # a what-if: the CPU plans a decode step while the last one runs
    expert_gpu: Gpu | None = None  # where the experts have GPUs of their own, and those are of another kind
    trial_parameters: Parameters | None = None  # a fit's values, in place of the profile's

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)

    @property
    def role(self) -> Role:
        return ROLES[self.phase]

    @cached_property
    def of_experts(self) -> Self:
        return self.replace(gpu=self.expert_gpu, expert_gpu=None) if self.expert_gpu else self

    @property
    def fuses_m_to_n(self) -> bool:
        """Whether one kernel sends tokens to expert GPUs of their own, runs the experts and sends the results back."""
        return self.a2a_library in (None, "m2n")

    @cached_property
    def kernels(self) -> Kernels:
        return catalog.kernels(self.gpu.kernels)

    @property
    def vendor(self) -> str:
        return self.kernels.tags[0]

    @property
    def vendor_fault(self) -> str | None:
        """The message for an engine that is made for another vendor's GPUs; otherwise None."""
        runs = self.engine.vendor in (None, self.vendor)
        return None if runs else f"{self.engine.name} does not run on {self.gpu.name}"

    @cached_property
    def support_by_case(self) -> support.Supports:
        return support.by_case(self)

    @cached_property
    def support_in_all_cases(self) -> support.Supports:
        return support.by_case(self, plain=False)

    @property
    def single_gpu_support(self) -> Support:
        """How the engine runs the model on one GPU. What it refuses there, it refuses in every layout."""
        return self.support_by_case.distinct[0]

    @property
    def stages_transfers(self) -> bool:
        """Whether caches pass through buffers that gather each GPU's heads. Else each token goes apart."""
        return self.unequal_tp and self.role.disaggregated and bool(self.single_gpu_support.stages_other_tp)

    @property
    def memory_limit_gib(self) -> float:
        return round(self.gpu.memory_gib * (1 - self.memory_margin), 3)

    @property
    def runs_grouped_kernels(self) -> bool:
        """Whether DeepGEMM runs the experts behind an all-to-all."""
        return self.profile.always_grouped_kernels or (self.vendor == "nvidia" and not self.engine.own_expert_kernels)

    @cached_property
    def precision(self) -> Precision:
        return self.model.precision.with_experts(self.expert_dtype)

    @cached_property
    def formats(self) -> Formats:
        return self.precision.formats

    def math_dtype(self, weights: WeightFormat) -> MathDtype:
        """What the tensor cores multiply in. Weights that they cannot take are widened to BF16 as they are read."""
        tflops = self.gpu.fp4_tflops if weights.dtype in ("nvfp4", "mxfp4") else self.gpu.fp8_tflops
        return weights.activations if tflops else "bf16"

    @cached_property
    def traits(self) -> dict[str, list[str]]:
        """The tags that scope coefficients, by what they describe."""
        experts = self.precision.experts
        widened = experts != "bf16" and self.math_dtype(self.formats.experts) == "bf16"
        return {
            "hardware": [*self.kernels.tags, *(["rack"] if self.gpu.domain_gpus > self.gpu.gpus_per_node else [])],
            "network": [self.gpu.network],
            "engine": [self.engine.name],
            "weights": [experts, *(["widened"] if widened else [])],
            "attention": self.model.attention_kinds,
            "phase": [self.phase],
            "work": ["decoding"] if self.role.decodes else [],
            "gpu": [f"gpu={self.gpu.name.replace('+', ' ')}"],
        }

    @cached_property
    def tags(self) -> frozenset[str]:
        return frozenset(tag for tags in self.traits.values() for tag in tags)

    @cached_property
    def parameters(self) -> Parameters:
        return self.trial_parameters or self.profile.parameters(self.tags)

    @cached_property
    def family(self) -> str:
        return "/".join([self.model.family, *self.model.attention_kinds])

    @cached_property
    def model_key(self) -> str:
        """What shares one model's error. It has no name in it, so a config.json counts as the preset of its shape."""
        model = self.model
        return f"{self.phase} {self.family} {model.layers}x{model.hidden}x{model.experts} {self.precision.experts}"

    @property
    def cluster(self) -> tuple[str, str, bool]:
        """What one posterior is for. A measurement moves nothing else."""
        return self.gpu.name, self.engine.name, self.role.decodes

    @cached_property
    def posterior(self) -> Posterior:
        rows = tuple(row for row in self.profile.own if (row.gpu, row.engine, row.decodes) == self.cluster)
        return posterior(self.profile.error_sizes, rows)

    @cached_property
    def nearest_evidence(self) -> NearestEvidence:
        return NearestEvidence(self)

    def with_a_cache_that_runs(self) -> Self:
        """Switches the cache to FP8 where the engine refuses the usual BF16, or one that the model overrides anyway."""
        may_switch = self.kv_dtype == "bf16" or any(getattr(a, "cache_dtype", None) for a in self.model.attention)
        fp8 = self.replace(kv_dtype="fp8")
        return fp8 if may_switch and self.single_gpu_support.refuses and not fp8.single_gpu_support.refuses else self

    def accept_length(self, drafts: Values) -> Values:
        """Mean tokens that a step yields. A draft counts only if all before it did; the last chance given repeats."""
        fitted = self.parameters.first_acceptance, self.parameters.later_acceptance
        chances = self.acceptance or self.model.acceptance or fitted
        length: Values = 1.0 + 0 * drafts
        survival: Values = 1.0
        for position in range(int(np.max(drafts, initial=0))):
            survival = survival * np.minimum(1.0, chances[min(position, len(chances) - 1)])
            length = length + survival * (drafts > position)
        return length
