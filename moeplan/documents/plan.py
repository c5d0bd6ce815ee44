"""The answer of `optimize`, as plan.json stores it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import Field, PrivateAttr

from costmodel.deployment import Deployment
from costmodel.roles import Mode, Phase
from costmodel.specs import Spec, Workload
from costmodel.system import System
from moeplan.documents.placement import Placement, read_placement
from moeplan.documents.problem import Problem
from moeplan.documents.versions import json_by_rows
from studies.advice import Advice
from studies.attention_ffn import AttentionFfn
from studies.explain.explanation import Explanation
from studies.pools import FrontPoint, PlannedPool
from studies.prefix_cache import PrefixCache
from studies.shortlist import Goodput, NodeLoss, Shortlisted
from studies.tune.record import TuningRecord

if TYPE_CHECKING:
    import polars as pl


class Gpus(Spec):
    budget: int
    used: int
    idle: int


class Sizing(Spec):
    binding_slos: list[str]  # "tpot", "ttft", both or neither
    attainment: float | None  # in replay at the demand; None under --headroom 0
    gpus_low: int | None = None  # the GPUs that these layouts need at the fast end of the 80% interval
    gpus_high: int | None = None  # at the slow end; None if they miss an SLO there at any size


class PlanDocument(Spec):
    format_version: Literal[1] = 1
    moeplan_version: str
    problem: Problem
    workload: Workload
    mode: Mode
    gpus: Gpus
    idle_reason: str | None
    tok_s: float
    tok_s_low: float
    tok_s_high: float
    tok_s_per_gpu: float
    tok_s_per_user: float
    tpot_ms: float
    ttft_ms: float
    requests_per_s: float
    max_context: int | None = None  # the longest request that it takes; None in a plan that was stored without it
    cost_per_million_tokens: float | None
    cost_per_hour: float | None = None
    optimality_gap: float
    trials: int | None
    mode_tok_s: dict[Mode, float | None]
    mode_chance: float | None = None  # the chance that the plan delivers more than the best fleet of the other mode
    node_loss: NodeLoss
    surviving_tok_s: float | None = None
    shortlist: list[Shortlisted] = []
    sizing: Sizing | None
    goodput: Goodput | None = None
    prefix_cache: PrefixCache | None = None  # None where no prompt repeats
    attention_ffn: AttentionFfn | None = None
    idle_slo_misses: float | None = None  # the share of the requests that miss an SLO even on an idle fleet
    advice: list[Advice] = []  # best first
    tuning: TuningRecord | None = None
    assumptions: list[str]
    extrapolations: list[str]
    pools: list[PlannedPool] = Field(min_length=1)
    points: list[FrontPoint] = Field(alias="front")
    explanation: Explanation

    _placements: dict[str, Placement] = PrivateAttr(default_factory=dict)
    _folder: Path | None = PrivateAttr(None)  # of a loaded plan, whose placements are read when they are asked for

    @property
    def front(self) -> pl.DataFrame:
        """One row per point, by rising speed."""
        import polars as pl

        return pl.from_dicts([point.model_dump() for point in self.points], infer_schema_length=None)

    def placement(self, pool: PlannedPool) -> Placement:
        if pool.placement not in self._placements:
            self._placements[pool.placement] = read_placement((self._folder or Path()) / Path(pool.placement).name)
        return self._placements[pool.placement]

    def deployment(self, systems: Mapping[Phase, System]) -> Deployment:
        """The plan's deployment on the systems of its problem, or of a problem that was changed to ask what if."""
        prefill_first = sorted(self.pools, key=lambda pool: not pool.role.prefills)
        limited = {
            phase: system.replace(max_context=self.max_context or system.max_context)
            for phase, system in systems.items()
        }
        return Deployment(tuple(pool.pool(limited[pool.phase]) for pool in prefill_first))

    def to_json(self) -> str:
        return json_by_rows(self.model_dump(mode="json", by_alias=True))
