"""Which expert each slot holds, as placement.json stores it."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from costmodel.arrays import Ints
from costmodel.errors import InputError
from costmodel.limits import MAX_EXPERTS, MAX_LAYERS
from costmodel.specs import KvDtype, Spec
from moeplan.documents.versions import Document, check_version
from moeplan.files.keys import fold_keys
from moeplan.files.output import write_files
from moeplan.files.syntax import read_json
from optimizer.placement import Dispatch, Packing, Topology
from optimizer.placement.validity import first_fault

Index = Annotated[int, Field(ge=0, lt=MAX_EXPERTS)]


class Move(Spec):
    """One copy of an expert's weights into a slot."""

    layer: NonNegativeInt
    slot: NonNegativeInt
    gpu: NonNegativeInt
    old_expert: NonNegativeInt
    new_expert: NonNegativeInt


class Before(Spec):
    """What a placement would replace."""

    placement: Literal["running", "checkpoint order"]
    imbalance: float
    moved_experts: NonNegativeInt  # over all layers: those that a GPU must load because it lacks them
    moved_bytes: NonNegativeInt | None = None  # needs a model


class Throughput(Spec):
    """The prediction for one decode instance on a placement's GPUs, without drafts. No figures if it cannot run."""

    gpu: str
    engine: str
    context: PositiveInt  # mean cached tokens per request
    kv_dtype: KvDtype | None = None
    batch_per_gpu: PositiveInt | None = None
    tok_s_before: float | None = None
    tok_s: float | None = None
    note: str | None = None  # why it cannot run, or that the engine would not load the placement


class Placement(Document):
    """Which expert each slot of each MoE layer holds. Slot `i` is on GPU `i // slots_per_gpu`."""

    format_version: Literal[1] = 1
    gpus: PositiveInt
    nodes: PositiveInt = 1
    groups: PositiveInt | None = None
    dispatch: Dispatch = "even"
    num_experts: PositiveInt = Field(le=MAX_EXPERTS)
    loads: Literal["recorded", "synthetic"]
    imbalance: float  # busiest GPU over the mean GPU, averaged over layers and windows
    lower_bound: float  # no valid placement has a lower imbalance
    total_layers: PositiveInt | None = Field(None, le=MAX_LAYERS)  # dense ones included
    layers: list[NonNegativeInt] = Field(min_length=1, max_length=MAX_LAYERS)
    physical_to_logical_map: list[list[Index]]  # [MoE layer, slot]
    # From a running placement:
    imbalance_before: float | None = None
    moved_bytes: NonNegativeInt | None = None  # needs a model
    moves: list[Move] | None = None
    # From `place`:
    before: Before | None = None
    throughput: Throughput | None = None  # needs a model

    @model_validator(mode="after")
    def _valid(self) -> Self:
        rows = self.physical_to_logical_map
        if len(rows) != len(self.layers) or len(set(map(len, rows))) > 1:
            raise ValueError(
                f"physical_to_logical_map needs {len(self.layers)} rows of one length, one for each layer."
            )
        if any(a >= b for a, b in pairwise([*self.layers, self.total_layers or MAX_LAYERS])):
            raise ValueError("layers must rise, and stay below total_layers.")
        self.topology.check(self.num_experts)
        if fault := first_fault(self.slots, self.num_experts, self.topology):
            raise ValueError(f"in layer {self.layers[fault[0]]}, {fault[1]}.")
        return self

    @classmethod
    def from_packing(
        cls,
        packing: Packing,
        topology: Topology,
        layers: Sequence[int],
        loads: Literal["recorded", "synthetic"],
        total_layers: int | None = None,
    ) -> Self:
        return cls(
            gpus=topology.gpus,
            nodes=topology.nodes,
            groups=topology.groups,
            dispatch=topology.dispatch,
            num_experts=packing.slots.shape[1] - topology.redundant,
            loads=loads,
            imbalance=packing.imbalance,
            lower_bound=packing.lower_bound,
            total_layers=total_layers,
            layers=list(layers),
            physical_to_logical_map=packing.slots.tolist(),
        )

    @property
    def slots(self) -> Ints:
        """`physical_to_logical_map` as an array."""
        return np.array(self.physical_to_logical_map, dtype=np.int64)

    @property
    def redundant(self) -> int:
        return len(self.physical_to_logical_map[0]) - self.num_experts

    @property
    def slots_per_gpu(self) -> int:
        return self.topology.slots_per_gpu(self.num_experts)

    @property
    def topology(self) -> Topology:
        return Topology(self.gpus, self.redundant, self.nodes, self.groups, self.dispatch)

    def _brief(self) -> str:
        sizes = f"{len(self.layers):,} layers of {self.num_experts:,} experts on {self.gpus:,} GPUs"
        return f"{sizes}, imbalance {self.imbalance:.4f}" + (f", {len(self.moves):,} moves" if self.moves else "")

    def save(self, path: str | Path) -> None:
        """Write the placement to a `.json` file, or as `placement.json` in a folder."""
        path = Path(path)
        file = path if path.suffix.lower() == ".json" else path / "placement.json"
        write_files(file.parent, f"save {file.name}", {file.name: self.to_json()})


def read_placement(path: Path) -> Placement:
    """Reads a placement file in moeplan's format."""
    return parse_placement(fold_keys(read_json(path), path, Placement.model_fields), path)


def parse_placement(document: dict[str, Any], path: Path) -> Placement:
    if "format_version" not in document:
        raise InputError(f"{path} has no format_version. Name a placement file that moeplan wrote.")
    check_version(document["format_version"], path)
    if "physical_to_logical_map" not in document:
        raise InputError(
            f"{path} has no physical_to_logical_map. Name a placement file; a plan names one for each pool."
        )
    return Placement.parse(document, str(path))
