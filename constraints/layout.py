"""Whether a layout can run at all: whole nodes, divisibility, and the engine's rules."""

import numpy as np

from constraints.check import Check, at_most, forbid, multiple
from costmodel.candidates import Candidates
from costmodel.specs.attention import Gqa, Linear
from costmodel.specs.dtypes import WeightDtype
from costmodel.specs.gpu import GIB
from costmodel.system import System
from costmodel.work import ffn_tp, uses_all_to_all

# A tensor-parallel shard of a weight must hold whole scale blocks. Engines pad MXFP4 shards instead.
SCALE_BLOCK: dict[WeightDtype, int] = {"bf16": 1, "fp8": 128, "nvfp4": 16, "mxfp4": 1, "int4": 32}


def layout_checks(system: System, c: Candidates) -> list[Check]:
    return [*_topology(system, c), *_sharding(system, c), *_engine(system, c), *_deepep(system, c)]


def _topology(system: System, c: Candidates) -> list[Check]:
    gpu, model, node = system.gpu, system.model, system.gpu.gpus_per_node
    nodes = np.ceil(c.gpus / node)
    return [
        multiple("whole_nodes", c.gpus, node, "{value:g} GPUs are not whole nodes of {unit}", c.gpus > node),
        multiple("whole_nodes", node, c.gpus, "{unit:g} GPUs do not divide a node of {value}", c.gpus < node),
        at_most("domain", c.attention_tp, 2 * gpu.domain_gpus, "attention TP {need:g} spans more than two domains"),
        forbid(
            "node_limited",
            c.node_limited & ((model.groups % nodes > 0) | (c.ep % nodes > 0)),
            "{groups} routing groups and EP{ep:g} do not divide among {nodes:g} nodes",
            groups=model.groups,
            ep=c.ep,
            nodes=nodes,
        ),
    ]


def _sharding(system: System, c: Candidates) -> list[Check]:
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
    shards = ffn_tp(system, c)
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


def _engine(system: System, c: Candidates) -> list[Check]:
    engine, model = system.engine, system.model
    all_to_all, two = uses_all_to_all(system, c), c.microbatches > 1
    has_sms = all_to_all & (system.phase != "decode")
    rules = [
        (not engine.expert_tp and c.ep < c.gpus, "does not split experts, so EP must equal the GPUs"),
        (not engine.partial_ep and (c.ep > 1) & (c.ep < c.gpus), "runs EP1, or EP over all the GPUs"),
        (
            not engine.partial_attention_dp and (c.attention_tp > 1) & (c.attention_tp < c.gpus),
            "runs attention TP 1, or TP over all the GPUs",
        ),
        (not engine.more_gpus_than_experts and c.gpus > model.experts, "needs no more GPUs than experts"),
        (
            not engine.uneven_ep_across_domains
            and all_to_all & (c.ep > system.gpu.domain_gpus) & (model.experts % c.ep > 0),
            "has an all-to-all across NVLink domains only at an EP that divides the experts",
        ),
        (not engine.overlaps(model, system.phase) and two, "has no two-batch overlap for this model"),
        (
            two & ~all_to_all,
            "overlaps two batches only with an all-to-all, which needs EP over all GPUs and attention DP",
        ),
        (model.family in engine.no_balancer and c.redundant_experts > 0, "has no redundant experts for this model"),
        ((c.ep == 1) & (c.redundant_experts > 0), "needs EP above 1 for redundant experts"),
        (not model.mtp_layers and c.draft_tokens > 0, "has nothing to draft with: the model has no MTP layer"),
        (has_sms & (c.comm_sms > max(engine.comm_sms)), f"gives communication at most {max(engine.comm_sms)} SMs"),
        (has_sms & (c.comm_sms < min(engine.comm_sms)), f"gives communication at least {min(engine.comm_sms)} SMs"),
        (~has_sms & (c.comm_sms > 0), "sets SMs aside only for prefill's all-to-all"),
        (c.comm_sms % 2 > 0, "needs an even number of communication SMs"),
    ]
    return [forbid("engine", broken, f"{engine.name} {rule}") for broken, rule in rules]


def _deepep(system: System, c: Candidates) -> list[Check]:
    deepep, model = system.engine.deepep, system.model
    if deepep is None:
        return []
    used = uses_all_to_all(system, c)
    checks = [
        multiple("engine", c.ep, 8, "DeepEP needs an EP below 8 or a multiple of 8, not {value:g}", used & (c.ep > 8))
    ]
    if system.phase != "decode":
        message = "DeepEP's normal mode has no EP{ep:g}; it has " + ", ".join(map(str, deepep.normal_eps))
        checks.append(forbid("engine", used & ~np.isin(c.ep, deepep.normal_eps), message, ep=c.ep))
        queues_gib = np.maximum(*deepep.queue_bytes(model.hidden, c.ep, c.comm_sms)) / GIB
        message = "DeepEP's buffers must each stay under {limit} GiB, and these communication SMs need {need:.2f}"
        checks.append(at_most("engine", queues_gib, 2, message, used & (c.ep > 8)))
    if system.phase != "prefill":
        limits = [
            ("top-k", model.top_k, deepep.max_low_latency_top_k),
            ("hidden size", model.hidden, deepep.max_low_latency_hidden),
            ("number of expert slots", model.experts + c.redundant_experts, deepep.slots_per_sm * system.gpu.sms),
        ]
        checks += [
            at_most("engine", need, limit, f"DeepEP's low-latency mode limits the {what} to {{limit}}", used)
            for what, need, limit in limits
        ]
    return checks
