"""What engines and DeepEP refuse to run. Facts about one engine are in its preset; the rules are here."""

import numpy as np

from constraints.check import Check, at_most, forbid, multiple
from costmodel.arrays import Flags
from costmodel.candidates import Candidates
from costmodel.memory import low_latency_tokens
from costmodel.serving import Estimates
from costmodel.specs import GIB, Support
from costmodel.support import Supports, supports
from costmodel.system import System

LOW_LATENCY_BUFFER_GIB = 32


def engine_checks(system: System, c: Candidates) -> list[Check]:
    """Each rule finishes a sentence that starts with the engine's name, and marks the candidates that break it."""
    engine = system.engine
    model = system.model
    tp = c.attention_tp
    table = supports(system, c)
    all_to_all = table.each(lambda support: support.library.has_all_to_all)
    two_batches = c.microbatches > 1
    has_sms = table.each(lambda support: support.library.sets_sms) & system.role.prefills
    fewest_sms = min(engine.comm_sms)
    most_sms = max(engine.comm_sms)
    leaves_domain = c.ep > system.gpu.domain_gpus
    uneven = not engine.uneven_ep_across_domains and leaves_domain & (model.experts % c.ep > 0)
    gpus = c.stage_gpus
    under_a_gpu_per_node = engine.stage_counts_all_nodes and c.ep * system.gpu.gpus_per_node < c.gpus
    rules = {
        "does not split experts, so EP must equal the GPUs": not engine.expert_tp and c.ep < gpus,
        "runs EP1, or EP over all the GPUs": not engine.partial_ep and (c.ep > 1) & (c.ep < gpus),
        "runs attention TP 1, or TP over all the GPUs": not engine.partial_attention_dp and (tp > 1) & (tp < gpus),
        "needs no more GPUs than experts": not engine.more_gpus_than_experts and gpus > model.experts,
        "has an all-to-all across NVLink domains only at an EP that divides the experts": all_to_all & uneven,
        "has no two-batch overlap for this model": not engine.overlaps(model, system.role) and two_batches,
        "overlaps two batches only with an all-to-all, which needs full EP and attention DP": two_batches & ~all_to_all,
        "needs EP above 1 for redundant experts": (c.ep == 1) & (c.redundant_experts > 0),
        "needs an EP of at least the pipeline's nodes for redundant experts": under_a_gpu_per_node
        & (c.redundant_experts > 0),
        f"gives communication at most {most_sms} SMs": has_sms & (c.comm_sms > most_sms),
        f"gives communication at least {fewest_sms} SMs": has_sms & (c.comm_sms < fewest_sms),
        "sets SMs aside only for prefill's all-to-all, and not for nvlink's": ~has_sms & (c.comm_sms > 0),
        "needs an even number of communication SMs": c.comm_sms % 2 > 0,
    }
    for number, support in enumerate(table.distinct):
        for rule, broken in _table_rules(system, c, support).items():
            rules[rule] = rules.get(rule, False) | (broken & (table.of == number))
    rules["overlaps at most two microbatches; more need --expert-gpus"] = c.microbatches > 2
    rules["uses m2n only with --expert-gpus"] = table.each(lambda support: support.library_name == "m2n")
    colocated = np.logical_not(c.apart)
    checks = [forbid("engine", broken & colocated, f"{engine.name} {rule}") for rule, broken in rules.items()]
    no_drafter = "has nothing to draft with: the model has no MTP layer; give --draft-model"
    checks.append(forbid("engine", not model.mtp_layers and c.draft_tokens > 0, f"{engine.name} {no_drafter}"))
    unmodelled = c.apart & ((c.pp > 1) | (c.cp > 1) | (c.ep < c.expert_gpus) | (c.comm_sms > 0))
    return [*checks, forbid("engine", unmodelled, "expert GPUs need EP over all of them, and no pp, cp or comm_sms")]


def _table_rules(system: System, c: Candidates, support: Support) -> dict[str, Flags | bool]:
    name = support.library_name
    library = support.library
    rules: dict[str, Flags | bool] = {}
    if support.refuses:
        rules[support.refuses] = True
    if support.unconfirmed and not (system.allow_unconfirmed or name == system.a2a_library != "none"):
        rules[f"{support.unconfirmed}; --allow-unconfirmed plans it anyway"] = True
    if support.balancing(system.recorded_loads) == "none":
        rules[f"{support.no_balancer}, so it has no redundant experts"] = np.asarray(c.redundant_experts > 0)
    if not support.draft_has_redundancy and system.model.mtp_layers:
        drafts = (c.draft_tokens > 0) | system.role.sends_cache  # prefill loads the draft layer if decode does
        uneven = np.asarray(drafts & (system.model.experts % c.ep > 0))
        rules["gives this model's draft layer no redundant experts, so EP must divide the experts"] = uneven
    if support.no_redundancy:
        rules[support.no_redundancy] = np.asarray(c.redundant_experts > 0)
    if support.no_drafts:
        rules[support.no_drafts] = np.asarray(c.draft_tokens > 0)
    if support.no_attention_tp:
        rules[support.no_attention_tp] = np.asarray(c.attention_tp > 1)
    if support.no_partial_cp:
        rules[f"{support.no_partial_cp}, so cp must equal attention_tp"] = np.asarray(c.cp < c.attention_tp)
    if support.passed_over:
        rules[f"{support.passed_over}, so it cannot overlap two batches"] = np.asarray(c.microbatches > 1)
    if library.vendor not in (None, system.vendor):
        rules[f"runs {name} only on {library.vendor} GPUs"] = True
    if not library.crosses_nics:
        rules[f"runs {name} only within an NVLink domain"] = np.asarray(c.ep > system.gpu.domain_gpus)
    return rules


def _uses_deepep(table: Supports) -> Flags:
    return table.each(lambda support: support.library.deepep_limits)


def deepep_checks(system: System, c: Candidates) -> list[Check]:
    deepep = system.engine.deepep
    model = system.model
    if deepep is None:
        return []
    used = _uses_deepep(supports(system, c))
    slots = model.experts + c.redundant_experts
    across_nodes = used & (c.ep > 8)
    checks = [multiple("engine", c.ep, 8, "DeepEP needs an EP below 8 or a multiple of 8, not {value:g}", across_nodes)]
    if system.role.prefills:
        message = "DeepEP's normal mode has no EP{ep:g}; it has " + ", ".join(map(str, deepep.normal_eps))
        checks.append(forbid("engine", used & ~np.isin(c.ep, deepep.normal_eps), message, ep=c.ep))
        queues_gib = np.maximum(*deepep.queue_bytes(model.hidden, c.ep, c.comm_sms)) / GIB
        message = "DeepEP's buffers must each stay under {limit} GiB, and these communication SMs need {need:.2f}"
        checks.append(at_most("engine", queues_gib, 2, message, across_nodes))
        message = "within a node, DeepEP's normal mode takes {limit} expert slots per GPU, not {need:g}"
        checks.append(at_most("engine", slots / c.ep, deepep.max_slots_within_node, message, used & ~across_nodes))
        if pairs := deepep.queue_pairs:
            message = f"with its {pairs} queue pairs, DeepEP takes {2 * pairs} communication SMs, or at most {pairs}"
            checks.append(forbid("engine", across_nodes & (c.comm_sms > pairs) & (c.comm_sms != 2 * pairs), message))
    if system.role.decodes:
        limits = [
            ("top-k", model.top_k, deepep.max_low_latency_top_k),
            ("hidden size", model.hidden, deepep.max_low_latency_hidden),
            ("number of expert slots", slots, deepep.slots_per_sm * system.gpu.sms),
        ]
        checks += [
            at_most("engine", need, limit, f"DeepEP's low-latency mode limits the {what} to {{limit}}", used)
            for what, need, limit in limits
        ]
        if deepep.low_latency_hiddens and model.hidden not in deepep.low_latency_hiddens:
            checks.append(
                forbid("engine", used, f"DeepEP has no low-latency kernel for a hidden size of {model.hidden}")
            )
    return checks


def deepep_batch_checks(system: System, c: Candidates, e: Estimates) -> list[Check]:
    deepep = system.engine.deepep
    model = system.model
    if deepep is None or not system.role.decodes:
        return []
    used = _uses_deepep(e.step.work.groups.supports)
    tokens = low_latency_tokens(c, deepep)
    buffer_gib = tokens * (model.experts + c.redundant_experts) * (8 * model.hidden / GIB)
    too_many = "DeepEP's low-latency mode takes {limit} tokens per rank, not {need:g}"
    too_large = "DeepEP's buffer must stay under {limit} GiB, and needs {need:.1f}"
    return [
        at_most("dispatch_tokens", tokens, deepep.max_low_latency_tokens, too_many, used),
        at_most("dispatch_buffer", buffer_gib, LOW_LATENCY_BUFFER_GIB, too_large, used),
    ]
