"""What engines and DeepEP refuse to run. Facts about one engine are fields of its preset; the rules are here."""

import numpy as np

from constraints.check import Check, at_most, forbid, multiple
from costmodel.candidates import Candidates
from costmodel.groups import uses_all_to_all
from costmodel.serving import Estimates
from costmodel.specs import GIB
from costmodel.system import System

LOW_LATENCY_BUFFER_GIB = 32


def engine_checks(system: System, c: Candidates) -> list[Check]:
    """Each rule finishes a sentence that starts with the engine's name, and marks the candidates that break it."""
    engine, model, tp = system.engine, system.model, c.attention_tp
    all_to_all, two, redundant = np.asarray(uses_all_to_all(system, c)), c.microbatches > 1, c.redundant_experts > 0
    has_sms, fewest_sms, most_sms = all_to_all & system.role.prefills, min(engine.comm_sms), max(engine.comm_sms)
    name, library, leaves_domain = system.library_name, system.library, c.ep > system.gpu.domain_gpus
    uneven = not engine.uneven_ep_across_domains and leaves_domain & (model.experts % c.ep > 0)
    rules = {
        "does not split experts, so EP must equal the GPUs": not engine.expert_tp and c.ep < c.gpus,
        "runs EP1, or EP over all the GPUs": not engine.partial_ep and (c.ep > 1) & (c.ep < c.gpus),
        "runs attention TP 1, or TP over all the GPUs": not engine.partial_attention_dp and (tp > 1) & (tp < c.gpus),
        "needs no more GPUs than experts": not engine.more_gpus_than_experts and c.gpus > model.experts,
        "has an all-to-all across NVLink domains only at an EP that divides the experts": all_to_all & uneven,
        "has no two-batch overlap for this model": not engine.overlaps(model, system.role) and two,
        "overlaps two batches only with an all-to-all, which needs full EP and attention DP": two & ~all_to_all,
        "has no redundant experts for this model": model.family in engine.no_balancer and redundant,
        "needs EP above 1 for redundant experts": (c.ep == 1) & redundant,
        "has nothing to draft with: the model has no MTP layer": not model.mtp_layers and c.draft_tokens > 0,
        f"gives communication at most {most_sms} SMs": has_sms & (c.comm_sms > most_sms),
        f"gives communication at least {fewest_sms} SMs": has_sms & (c.comm_sms < fewest_sms),
        "sets SMs aside only for prefill's all-to-all": ~has_sms & (c.comm_sms > 0),
        "needs an even number of communication SMs": c.comm_sms % 2 > 0,
        f"runs {name} only on {library.vendor} GPUs": all_to_all & (library.vendor not in (None, system.vendor)),
        f"runs {name} only within an NVLink domain": not library.crosses_nics and all_to_all & leaves_domain,
    }
    return [forbid("engine", broken, f"{engine.name} {rule}") for rule, broken in rules.items()]


def deepep_checks(system: System, c: Candidates) -> list[Check]:
    deepep, model = system.engine.deepep, system.model
    if deepep is None:
        return []
    used = uses_all_to_all(system, c)
    checks = [
        multiple("engine", c.ep, 8, "DeepEP needs an EP below 8 or a multiple of 8, not {value:g}", used & (c.ep > 8))
    ]
    if system.role.prefills:
        message = "DeepEP's normal mode has no EP{ep:g}; it has " + ", ".join(map(str, deepep.normal_eps))
        checks.append(forbid("engine", used & ~np.isin(c.ep, deepep.normal_eps), message, ep=c.ep))
        queues_gib = np.maximum(*deepep.queue_bytes(model.hidden, c.ep, c.comm_sms)) / GIB
        message = "DeepEP's buffers must each stay under {limit} GiB, and these communication SMs need {need:.2f}"
        checks.append(at_most("engine", queues_gib, 2, message, used & (c.ep > 8)))
    if system.role.decodes:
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


def deepep_batch_checks(system: System, c: Candidates, e: Estimates) -> list[Check]:
    deepep = system.engine.deepep
    if deepep is None or not system.role.decodes:
        return []
    used, tokens = e.step.work.groups.all_to_all, c.batch_per_gpu * c.attention_tp * (1 + c.draft_tokens)
    too_many = "DeepEP's low-latency mode takes {limit} tokens per rank, not {need:g}"
    too_large = "DeepEP's buffer must stay under {limit} GiB, and needs {need:.1f}"
    return [
        at_most("dispatch_tokens", tokens, deepep.max_low_latency_tokens, too_many, used),
        at_most("dispatch_buffer", e.memory.buffers / GIB, LOW_LATENCY_BUFFER_GIB, too_large, used),
    ]
