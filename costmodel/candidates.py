"""Instances to score all at once: a layout with an array in each field, and their routing and traffic."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from costmodel.arrays import Condition, Floats, Values
from costmodel.layout import Layout
from costmodel.specs import Workload


@dataclass(frozen=True)
class Candidates(Layout[Values, Condition, Values]):
    splits_prompts: Condition = False  # `cp` is prefill's context parallelism, not decode's

    # Routing
    shared_expert_gpus: Values = 0  # GPUs whose redundant slots hold the shared expert, which is then routed
    packing: Values = 1.0  # the placement's imbalance on the loads that it was made for
    balanced: Condition = False  # routing is forced to be uniform
    accept_length: Values = 1.0

    # Factors on the time of each pass; see calibration/
    pace: Values = 1.0  # for an ordinary cluster
    caution: Values = 1.0  # for a kind of layout that is further from the measurements than others
    slowdown: Values = 1.0  # a what-if, such as one end of the interval

    # Traffic, as in Workload
    input_len: Values = 1.0
    new_len: Values = 1.0
    output_len: Values = 1.0
    decode_context: Values = 1.0
    prefill_context: Values = 1.0
    longest: Values = 1.0
    context_spread: Values = 0.0
    length_spread: Values = 0.0
    waves: Condition = False  # requests of one length start and end together; otherwise they are staggered
    bunched: Condition = False  # staggered prompts reach several attention ranks at once, as they do in benchmarks

    @classmethod
    def stacked(cls, singles: Sequence[Self]) -> Self:
        return cls(**{name: np.array([getattr(c, name) for c in singles]) for name in cls.__dataclass_fields__})

    def single(self, index: int) -> Self:
        """One candidate, with a plain number in each field."""
        values = {name: np.asarray(getattr(self, name)) for name in self.__dataclass_fields__}
        return type(self)(**{name: value.item(index if value.ndim else 0) for name, value in values.items()})

    def __len__(self) -> int:
        return np.size(self.gpus)

    def __getitem__(self, index: Any) -> Self:
        return self.replace(**{name: value[index] for name, value in self._fields.items() if getattr(value, "ndim", 0)})

    def replace(self, **changes: Any) -> Self:
        return type(self)(**self._fields | changes)

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def compact(self) -> Self:
        """A copy with one number for each rarely used field that all share, which saves the arithmetic on an array."""
        columns = {name: getattr(self, name) for name in ("pp", "cp", "comm_sms")}
        shared = {
            name: column.item(0) for name, column in columns.items() if np.size(column) > 1 and np.ptp(column) < 1
        }
        return self.replace(**shared)

    def column(self, name: str) -> Floats:
        """A field with one entry for each candidate, even where they all share one value."""
        return np.broadcast_to(getattr(self, name), len(self))

    def serving(self, workload: Workload) -> Self:
        return self.replace(new_len=workload.new_len, **workload.model_dump(exclude={"cache_hit"}))

    @cached_property
    def stage_gpus(self) -> Values:
        return self.gpus / self.pp

    @cached_property
    def apart(self) -> Condition:
        """Whether attention and the routed experts have GPUs of their own."""
        return self.expert_gpus > 0

    @cached_property
    def attention_gpus(self) -> Values:
        return self.stage_gpus - self.expert_gpus

    @cached_property
    def routed_gpus(self) -> Values:
        """The GPUs of a stage that hold routed experts."""
        return self.stage_gpus - self.attention_gpus * self.apart

    @cached_property
    def rank_requests(self) -> Values:
        """Requests running on one attention rank, in one stage."""
        return self.batch_per_gpu * self.attention_tp * (self.stage_gpus / self.attention_gpus)

    @cached_property
    def prompt_cp(self) -> Values:
        """Groups of `attention_tp` GPUs that each take a share of a chunk's tokens, and all keep its whole cache."""
        return 1 + (self.cp - 1) * self.splits_prompts

    @cached_property
    def cache_cp(self) -> Values:
        """GPUs of an attention rank that each keep a share of a request's tokens."""
        return self.cp / self.prompt_cp

    @cached_property
    def rank_gpus(self) -> Values:
        """GPUs of one attention rank, in one stage."""
        return self.attention_tp * self.prompt_cp

    @cached_property
    def chunk(self) -> Values:
        """Prompt tokens in one pass of an attention rank."""
        return self.tokens_per_gpu * self.rank_gpus

    @cached_property
    def dp(self) -> Values:
        return self.attention_gpus / self.rank_gpus
