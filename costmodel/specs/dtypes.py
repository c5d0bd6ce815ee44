"""Number formats of weights and caches."""

from typing import Literal, NamedTuple

WeightDtype = Literal["bf16", "fp8", "nvfp4", "mxfp4", "int4", "int8"]
KvDtype = Literal["bf16", "fp8", "fp4"]
MathDtype = Literal["bf16", "fp8", "fp4"]


class WeightFormat(NamedTuple):
    dtype: WeightDtype
    block: int  # a tensor-parallel shard's width is a multiple of it, so that it holds whole scale blocks
    bytes: float  # bytes of a weight, with its share of the scales and zero points
    activations: MathDtype  # what the weights are multiplied with, on a GPU that can. INT8 counts as FP8.


# The formats of the publishers' own checkpoints.
USUAL_FORMATS: dict[WeightDtype, WeightFormat] = {
    "bf16": WeightFormat("bf16", 1, 2.0, "bf16"),
    "fp8": WeightFormat("fp8", 128, 1 + 4 / 128**2, "fp8"),
    "nvfp4": WeightFormat("nvfp4", 16, 0.5 + 1 / 16, "fp4"),
    "mxfp4": WeightFormat("mxfp4", 1, 0.5 + 1 / 32, "fp8"),  # engines pad its shards to whole blocks
    "int4": WeightFormat("int4", 32, 0.5 + 2 / 32, "bf16"),
    "int8": WeightFormat("int8", 128, 1 + 2 / 128, "bf16"),
}
KV_BYTES: dict[KvDtype, float] = {"bf16": 2.0, "fp8": 1.0, "fp4": 0.5625}
# An activation on the wire, with its scales.
WIRE_BYTES: dict[MathDtype, float] = {"bf16": 2.0, "fp8": 1.03125, "fp4": 0.5625}
