"""Number formats of weights and caches."""

from typing import Literal

WeightDtype = Literal["bf16", "fp8", "nvfp4", "mxfp4", "int4"]
KvDtype = Literal["bf16", "fp8", "fp4"]
MathDtype = Literal["bf16", "fp8", "fp4"]

# Scales included: one FP32 per 128 × 128 block (FP8), one byte per 16 (NVFP4) or 32 (MXFP4), two per 32 (INT4).
WEIGHT_BYTES: dict[WeightDtype, float] = {
    "bf16": 2.0,
    "fp8": 1 + 4 / 16384,
    "nvfp4": 0.5625,
    "mxfp4": 0.53125,
    "int4": 0.5625,
}
# A tensor-parallel shard of a weight must hold whole scale blocks. Engines pad MXFP4 shards instead.
SCALE_BLOCK: dict[WeightDtype, int] = {"bf16": 1, "fp8": 128, "nvfp4": 16, "mxfp4": 1, "int4": 32}
KV_BYTES: dict[KvDtype, float] = {"bf16": 2.0, "fp8": 1.0, "fp4": 0.5625}
# An activation on the wire, with its scales.
WIRE_BYTES: dict[MathDtype, float] = {"bf16": 2.0, "fp8": 1.03125, "fp4": 0.5625}
