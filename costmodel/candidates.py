"""Instances to score: one array per field."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from costmodel.specs.workload import Workload

Array = Any  # a numpy array over [candidate], or one number for all of them


@dataclass(frozen=True)
class Candidates:
    # Layout
    gpus: Array
    ep: Array
    attention_tp: Array = 1
    redundant_experts: Array = 0
    shared_expert_gpus: Array = 0  # GPUs whose redundant slots hold the shared expert, which is then routed
    node_limited: Array = False  # each routing group lives on one node
    microbatches: Array = 1
    comm_sms: Array = 0
    draft_tokens: Array = 0

    # Load
    batch_per_gpu: Array = 0.0
    tokens_per_gpu: Array = 0.0

    # Routing
    packing: Array = 1.0  # the placement's imbalance on the loads that it was made for
    balanced: Array = False  # routing is forced to be uniform
    accept_length: Array = 1.0

    # Traffic, as in Workload
    input_len: Array = 1.0
    new_len: Array = 1.0
    output_len: Array = 1.0
    decode_context: Array = 1.0
    prefill_context: Array = 1.0
    longest: Array = 1.0

    def __len__(self) -> int:
        return np.size(self.gpus)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(**{name: value[index] if np.ndim(value) else value for name, value in vars(self).items()})

    def replace(self, **changes: Array) -> Self:
        return replace(self, **changes)

    def serving(self, workload: Workload) -> Self:
        return self.replace(new_len=workload.new_len, **workload.model_dump(exclude={"cache_hit"}))

    @property
    def dp(self) -> Array:
        return self.gpus / self.attention_tp
