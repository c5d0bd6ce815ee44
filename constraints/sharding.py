"""Whether the model's experts, heads and weights divide among the GPUs."""

import numpy as np

from constraints.check import Check, at_most, multiple
from costmodel.candidates import Candidates
from costmodel.groups import gpu_groups
from costmodel.specs.attention import Gqa, Linear
from costmodel.specs.dtypes import WeightDtype
from costmodel.system import System

# A tensor-parallel shard of a weight must hold whole scale blocks. Engines pad MXFP4 shards instead.
SCALE_BLOCK: dict[WeightDtype, int] = {"bf16": 1, "fp8": 128, "nvfp4": 16, "mxfp4": 1, "int4": 32}


def sharding_checks(system: System, c: Candidates) -> list[Check]:
    model, precision, tp = system.model, system.precision, c.attention_tp
    slots = model.experts + c.redundant_experts
    split = "{what} {{value}} does not split into shards of whole scale blocks (needs a multiple of {{unit:g}})"
    checks = [
        multiple("divisibility", c.gpus, c.ep, "EP{unit:g} does not divide {value:g} GPUs"),
        multiple("divisibility", c.gpus, tp, "attention TP {unit:g} does not divide {value:g} GPUs"),
        multiple("divisibility", slots, c.ep, "{value:g} expert slots do not divide over EP{unit:g}; {above:g} would"),
        at_most("divisibility", slots / c.ep, model.experts, "{need:g} slots per GPU would hold some expert twice"),
        multiple(
            "sharding",
            model.expert_width,
            c.gpus / c.ep * SCALE_BLOCK[precision.experts],
            split.format(what="the expert width"),
            c.gpus > c.ep,
        ),
    ]
    shards = gpu_groups(system, c).ffn_tp
    if model.dense_layer_ids:
        unit = shards * SCALE_BLOCK[precision.shared]
        checks.append(multiple("sharding", model.dense_width, unit, split.format(what="the dense width"), shards > 1))
    for a in model.attention:
        heads = a.key_heads if isinstance(a, Linear) else a.heads
        checks.append(multiple("sharding", heads, tp, "attention TP {unit:g} does not divide {value} heads"))
        if isinstance(a, Gqa):
            large, small = np.maximum(tp, a.kv_heads), np.minimum(tp, a.kv_heads)
            checks.append(
                multiple("sharding", large, small, "KV heads and attention TP must divide: {value:g}, {unit:g}")
            )
    return checks
