"""Whether the model's experts, heads and weights divide among the GPUs."""

import numpy as np

from constraints.check import Check, at_most, multiple
from costmodel.arrays import Values
from costmodel.candidates import Candidates
from costmodel.groups import gpu_groups
from costmodel.specs import Gqa, Linear, WeightFormat
from costmodel.system import System


def sharding_checks(system: System, c: Candidates) -> list[Check]:
    model = system.model
    groups = gpu_groups(system, c)
    tp = c.attention_tp
    slots = model.experts + c.redundant_experts
    checks = [
        multiple("divisibility", c.routed_gpus, c.ep, "EP{unit:g} does not divide {value:g} GPUs"),
        multiple("divisibility", c.attention_gpus, tp, "attention TP {unit:g} does not divide {value:g} GPUs"),
        *_long_context_checks(system, c),
        multiple("divisibility", slots, c.ep, "{value:g} expert slots do not divide over EP{unit:g}; {above:g} would"),
        at_most("divisibility", slots / c.ep, model.experts, "{need:g} slots per GPU would hold some expert twice"),
        _whole_blocks("expert", model.expert_width, groups.experts.tp, system.formats.experts),
    ]
    if model.shared_width:
        checks.append(_whole_blocks("shared expert", model.shared_width, groups.ffn_tp, system.formats.shared))
    if model.dense_layer_ids:
        checks.append(_whole_blocks("dense", model.dense_width, groups.dense_tp, system.formats.shared))
    for a in model.attention:
        heads = a.key_heads if isinstance(a, Linear) else a.heads
        checks.append(multiple("sharding", heads, tp, "attention TP {unit:g} does not divide {value} heads"))
        checks.append(_whole_blocks("attention output", a.output_width, tp, system.formats.attention_output))
        if isinstance(a, Gqa):
            message = "KV heads and attention TP must divide: {value:g}, {unit:g}"
            checks.append(multiple("sharding", np.maximum(tp, a.kv_heads), np.minimum(tp, a.kv_heads), message))
    return checks


def _long_context_checks(system: System, c: Candidates) -> list[Check]:
    if not np.any((c.pp > 1) | (c.cp > 1)):
        return []
    model = system.model
    tp = c.attention_tp
    splits_cache = c.cache_cp > 1
    copies = tp / max((a.kv_heads for a in model.attention if isinstance(a, Gqa)), default=1)
    too_many = "decode's context parallelism of {need:g} is past the {limit:g} GPUs that would hold the same cache"
    return [
        multiple("divisibility", c.gpus, c.pp, "{unit:g} stages do not divide {value:g} GPUs"),
        at_most("divisibility", c.pp, model.layers, "{need:g} stages are more than the {limit} layers"),
        multiple("divisibility", c.stage_gpus, c.rank_gpus, "cp × attention_tp, {unit:g}, does not divide {value:g}"),
        multiple("divisibility", tp, c.cache_cp, "cp {unit:g} does not divide attention TP {value:g}"),
        at_most("sharding", c.cache_cp, np.maximum(copies, 1), too_many, splits_cache),
    ]


def _whole_blocks(what: str, width: int, shards: Values, weights: WeightFormat) -> Check:
    message = " width {value} does not split into shards of whole scale blocks (needs a multiple of {unit:g})"
    return multiple("sharding", width, shards * weights.block, f"the {what}{message}", shards > 1)
