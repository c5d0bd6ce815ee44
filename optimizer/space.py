"""The search space of one phase: every layout that the pins allow and the engine can run."""

from collections.abc import Iterable

import numpy as np

from constraints.check import failures, passing
from constraints.layout import layout_checks
from costmodel.candidates import Array, Candidates
from costmodel.errors import Infeasible
from costmodel.roles import Phase
from costmodel.system import System
from costmodel.work import uses_all_to_all
from optimizer.task import Pins, Task

TP_SIZES = (1, 2, 4, 8, 16)
MAX_GPUS_PER_EXPERT = 1.25  # DeepSeek's EP320 for 256 experts is the widest on record
MAX_GATHERING_GPUS = 32  # without an all-to-all, every GPU receives every token
SMALL_CHUNK = 2048  # aggregated instances also try it, for the memory that it saves


def layouts(task: Task, phase: Phase) -> Candidates:
    """Simplest first, so that a tie goes to the simpler. Loads are left for the sweep, unless they are pinned."""
    system, pins = task.systems[phase], task.pins.get(phase, {})
    c = _enumerate(system, pins, task.max_instance_gpus)
    checks = layout_checks(system, c)
    valid = passing(checks, len(c))
    if not valid.any():
        broken = sum(np.broadcast_to(~check.passes, len(c)).astype(int) for check in checks)
        nearest = failures(checks, len(c), int(np.argmin(broken))) if len(c) else []
        why = "; ".join(check.explain(int(np.argmin(broken))) for check in nearest) or "the sizes do not fit together"
        raise Infeasible(f"no {phase} layout can run ({why}). Change or drop a --pin, or --max-instance-gpus.")
    c = c[valid].serving(task.workload)
    return c.replace(accept_length=system.accept_length(c.draft_tokens, task.acceptance))


def usually_node_limited(system: System, c: Candidates) -> Array:
    """Engines' own balancers keep routing groups on nodes wherever they divide; ours does only where it may pay."""
    divides = system.model.groups % np.ceil(c.gpus / system.gpu.gpus_per_node) == 0
    possible = uses_all_to_all(system, c) & (c.gpus > system.gpu.domain_gpus) & divides
    return possible & (system.phase == "prefill" or not system.engine.takes_placement)


def _enumerate(system: System, pins: Pins, max_gpus: int | None) -> Candidates:
    engine, model, phase = system.engine, system.model, system.phase
    rows = [
        (gpus, ep, tp, redundant)
        for gpus in _sizes(system, pins)
        if gpus <= (max_gpus or gpus)
        for ep in pins.get("ep", [gpus, *(ep for ep in TP_SIZES if ep < gpus <= TP_SIZES[-1])])
        for tp in _attention_tps(gpus, pins)
        if ep <= gpus and tp <= gpus
        for redundant in pins.get("redundant_experts", _redundancies(model.experts, int(ep), ep == gpus > tp))
    ]
    gpus, ep, tp, redundant = np.array(rows, float).reshape(-1, 4).T
    c = Candidates(gpus, ep, tp, redundant)
    drafts = range(1 + engine.max_drafts if model.mtp_layers and phase != "prefill" else 1)
    c = _cross(c, "draft_tokens", pins.get("draft_tokens", drafts))
    c = _cross(c, "microbatches", pins.get("microbatches", (1, 2)))

    sms = {"prefill": engine.comm_sms, "decode": (), "aggregated": (engine.usual_comm_sms,)}[phase]
    c = _cross(c, "comm_sms", pins.get("comm_sms", sorted({0, *sms})))
    c = _cross(c, "node_limited", pins.get("node_limited", (0, 1)))
    c = c.replace(node_limited=c.node_limited > 0)
    usual = usually_node_limited(system, c)
    if not engine.takes_placement:
        c = c[c.node_limited == usual]
    elif "node_limited" not in pins:
        c = c[c.node_limited <= usual]

    if phase == "aggregated" and "tokens_per_gpu" not in pins:
        c = _cross(c, "tokens_per_gpu", (engine.usual_chunk, SMALL_CHUNK))
        c = c.replace(tokens_per_gpu=c.tokens_per_gpu / c.attention_tp)
    for load in ("batch_per_gpu", "tokens_per_gpu"):
        c = _cross(c, load, pins[load]) if load in pins else c
    if not pins.keys() & {"gpus", "ep", "dp"}:
        c = c[uses_all_to_all(system, c) | (c.gpus <= MAX_GATHERING_GPUS)]
    return c


def _sizes(system: System, pins: Pins) -> list[float]:
    """Parts of a node, then whole nodes. A pinned EP or DP brings the sizes that it implies."""
    if "gpus" in pins:
        return list(pins["gpus"])
    node = system.gpu.gpus_per_node
    widest = max(int(MAX_GPUS_PER_EXPERT * system.model.experts), TP_SIZES[-1], node)
    if "ep" in pins:
        return sorted({*pins["ep"], *(size for size in TP_SIZES if size >= min(pins["ep"]))})
    if "dp" in pins:
        return sorted({dp * tp for dp in pins["dp"] for tp in pins.get("attention_tp", TP_SIZES)})
    return [*(size for size in TP_SIZES if size < node), *range(node, widest + 1, node)]


def _attention_tps(gpus: float, pins: Pins) -> list[float]:
    """With several attention ranks, each stays within eight GPUs."""
    if "dp" in pins:
        implied = [gpus / dp for dp in pins["dp"] if gpus % dp == 0]
        return [tp for tp in implied if tp in pins.get("attention_tp", implied)]
    return list(pins.get("attention_tp", [tp for tp in TP_SIZES if tp <= 8 or tp == gpus]))


def _redundancies(experts: int, ep: int, data_parallel: bool) -> list[int]:
    """The fewest that divide the slots evenly, one more slot per GPU, and doublings of that up to half the experts."""
    least = -experts % ep
    if not data_parallel:
        return [least]
    return [least + ep * extra for extra in (0, 1, 2, 3, 4, 8, 16) if extra <= 1 or least + ep * extra <= experts / 2]


def _cross(c: Candidates, name: str, values: Iterable[float]) -> Candidates:
    options = np.array(list(values), float)
    return c[np.repeat(np.arange(len(c)), len(options))].replace(**{name: np.tile(options, len(c))})
