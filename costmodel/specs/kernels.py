"""Fitted coefficients of one GPU generation's kernels. kernel_time.py and operators/ hold the formulas."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from costmodel.specs.base import Spec
from costmodel.specs.dtypes import MathDtype

Family = Literal[
    "gemm",
    "fused_experts",
    "masked_experts",
    "contiguous_experts",
    "mla_decode",
    "gqa_decode",
    "mla_prefill",
    "gqa_prefill",
    "sparse_attention",
    "indexer",
]


class Form(Spec):
    t0_us: NonNegativeFloat
    compute: float = Field(gt=0, le=1)  # share of peak FLOPS
    memory: float = Field(gt=0, le=1)  # share of peak bandwidth
    p: float | None = Field(None, ge=1)  # norm that joins compute and memory time; None takes the longer
    a: NonNegativeFloat = 0.0  # GEMM: µs per 1,000 of k. Experts: passes over the activations.
    k0: NonNegativeFloat = 0.0  # prefill attention: the sequence length at which it reaches half its rate


class Links(Spec):
    """Timings inside one domain. Rates are what the kernels reach on a link that is not itself the limit."""

    low_latency_us: PositiveFloat
    low_latency_gb_s: PositiveFloat
    normal_us: PositiveFloat
    normal_gb_s: PositiveFloat
    sm_gb_s: PositiveFloat  # payload that one SM moves in normal mode
    reduce_us: PositiveFloat
    reduce_a: NonNegativeFloat
    reduce_gb_s: PositiveFloat


class Kernels(Spec):
    name: str
    tags: tuple[str, ...]  # scopes of end-to-end coefficients, the vendor first
    like: str | None = None  # the set that stands in where nothing was measured
    compute_share: float = Field(1.0, gt=0, le=1)  # derates that stand-in
    forms: dict[Family, dict[MathDtype, Form]]
    links: Links

    def form(self, family: Family, dtype: MathDtype) -> tuple[Form, MathDtype]:
        """The family's form for `dtype`, or else for the next wider dtype that has a kernel."""
        forms = self.forms[family]
        order: list[MathDtype] = ["fp4", "fp8", "bf16"]
        found = next(d for d in [*order[order.index(dtype) :], *forms] if d in forms)
        return forms[found], found
