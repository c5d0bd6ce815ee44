"""The search space of one phase: every layout that the pins allow and the engine can run."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from constraints import TOLERANCE, Check, excesses, layout_checks, pairing_checks, passing, reasons
from costmodel.arrays import Condition, Ints
from costmodel.calibration.evidence import centred
from costmodel.candidates import Candidates
from costmodel.errors import Infeasible
from costmodel.groups import balancing, uses_all_to_all
from costmodel.layout import BATCH_FIELDS, FIELDS, SWITCHES
from costmodel.roles import DECODE, PREFILL, Phase
from costmodel.system import System
from optimizer.max_batch import Batcher
from optimizer.placer import placings
from optimizer.task import Pins, Task

TP_SIZES = (1, 2, 4, 8, 16)
MAX_GPUS_PER_EXPERT = 1.25  # DeepSeek's EP320 for 256 experts is the widest on record
MAX_GATHERING_GPUS = 32  # without an all-to-all, every GPU receives every token
LONG_REQUEST = 32_768  # tokens, from which pipelines and context parallelism are tried without a pin
STAGES = range(1, 9)
EXPERT_GPUS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)
FAMILY = ("gpus", "attention_tp", "pp", "cp", "draft_tokens", "microbatches", "expert_gpus")
SMALL_CHUNK = 2048  # aggregated instances also try it, for the memory that it saves


class Space:
    """The layouts of one phase, and what is needed to score and place them. It never changes."""

    def __init__(self, task: Task, phase: Phase) -> None:
        self.task = task
        self.phase = phase
        self.system = task.systems[phase]
        self.placer = task.placers[phase]
        self.pins = task.pins.get(phase, {})
        self.batcher = Batcher(self.system, self.system.role.batch_field in self.pins)
        self.hit_curve = task.traffic.hit_curve if self.system.role.prefills else None
        self.batcher_with_hits = replace(self.batcher, hit_curve=self.hit_curve)
        self.layouts = _runnable(self.system, _enumerate(self.system, self.pins, task), task)
        self.gpus = self.layouts.column("gpus")
        self.size = self.gpus.astype(int)
        self.placings, self.placing_of = placings(self.system, self.layouts)

    @cached_property
    def family(self) -> Ints:
        """For each layout, a number that it shares with those that differ from it in nothing but speed.

        The family decides the slowest requests' times and, with the redundant experts, the room for prefixes.
        """
        c = self.layouts
        columns = [c.column(name) for name in FAMILY] + [c.ep == c.routed_gpus]
        if self.hit_curve:
            columns.append(c.redundant_experts < c.ep)
        ranks = [np.unique(np.broadcast_to(column, len(c)), return_inverse=True)[1] for column in columns]
        codes = np.ravel_multi_index(ranks, [rank.max() + 1 for rank in ranks])  # far quicker to sort than rows
        return np.unique(codes, return_inverse=True)[1]


def _runnable(system: System, c: Candidates, task: Task) -> Candidates:
    if system.phase in task.running:
        return _serving(system, c, task)
    if refusal := system.single_gpu_support.refuses:
        raise Infeasible(f"{system.engine.name} {refusal}.")
    checks = [*layout_checks(system, c), *_pairing_checks(system, c, task)]
    valid = passing(checks, len(c))
    if not valid.any():
        broken = (excesses(checks, len(c)) > TOLERANCE).sum(axis=0)
        why = reasons(checks, len(c), int(broken.argmin())) if len(c) else "the sizes do not fit together"
        raise Infeasible(f"no {system.phase} layout can run ({why}).")
    return _serving(system, _keeping_hits(system, c[valid], task), task)


def _serving(system: System, c: Candidates, task: Task) -> Candidates:
    c = centred(system, c.serving(task.traffic.workload))
    return c.replace(accept_length=system.accept_length(c.draft_tokens))


def router_bars_layouts(task: Task, system: System) -> bool:
    """Whether the traffic's hits need a router that reaches each cache, and the engine's own does not."""
    if not (task.traffic.needs_routing and system.role.prefills) or system.allow_unconfirmed or task.trusts_router:
        return False
    return system.single_gpu_support.follows_prefix_to != "rank"


def _keeping_hits(system: System, c: Candidates, task: Task) -> Candidates:
    """The layouts with one cache per instance, where the router reaches no more.

    Pins may leave none. A trace or conversations then keep their hits, as under Dynamo's router.
    """
    if not router_bars_layouts(task, system):
        return c
    if system.single_gpu_support.follows_prefix_to == "pool":
        raise Infeasible(
            f"the router of {system.engine.name} {system.engine.version} sends no prompt to the prefill instance that "
            "has its prefix. Give --mode aggregated, or a later --engine-version."
        )
    one_cache = c.column("dp") == 1
    if one_cache.any():
        return c[one_cache]
    if task.traffic.requests_differ:
        return c
    raise Infeasible(f"the router of {system.engine.name} sends no prompt to the DP rank that has its prefix.")


def _pairing_checks(system: System, c: Candidates, task: Task) -> list[Check]:
    """Pools are chosen apart, so every prefill layout must suit every decode layout. Prefill yields to decode's drafts
    and pins, and decode's pipelines and context parallelism to the prefill layouts that are left."""
    if not (system.role.disaggregated and {PREFILL.phase, DECODE.phase} <= task.systems.keys()):
        return []
    prefill, decode = task.systems[PREFILL.phase], task.systems[DECODE.phase]
    if system.role.sends_cache:
        pins = task.pins.get(DECODE.phase, {})
        pp, cp = (min(pins.get(name, [1])) for name in ("pp", "cp"))
        drafts = max(pins.get("draft_tokens", [decode.model.mtp_layers]))
        return pairing_checks(prefill, c, decode, Candidates(pp * cp, 1, cp, draft_tokens=drafts, pp=pp, cp=cp))
    if not np.any((c.pp > 1) | (c.cp > 1)):
        return []
    senders = Space(task, PREFILL.phase).layouts
    _, kinds = np.unique([senders.column("pp"), senders.column("cp")], axis=1, return_index=True)
    return [check for kind in kinds for check in pairing_checks(prefill, senders[kind], decode, c)]


def usually_node_limited(system: System, c: Candidates) -> Condition:
    """Engines' own balancers keep routing groups on nodes wherever they divide; ours does only where it may pay."""
    nodes = np.ceil(c.stage_gpus / system.gpu.gpus_per_node)
    placed = balancing(system, c)
    possible = (nodes > 1) & (system.model.groups % nodes == 0) & (c.ep == c.stage_gpus)
    pays = uses_all_to_all(system, c) & (c.stage_gpus > system.gpu.domain_gpus) & system.role.sends_cache
    return possible & ((placed == "balancer") | ((placed == "placement") & pays))


def _enumerate(system: System, pins: Pins, task: Task) -> Candidates:
    """Every layout, simplest first, so that a tie goes to the simpler. The sweep finds the batch, if not pinned."""
    engine = system.engine
    model = system.model
    role = system.role
    rows: list[tuple[float, ...]] = [
        (gpus * pp, ep, tp, redundant, pp, cp, 0.0)
        for pp, cp, gpus in _stages(system, pins, task.traffic.workload.longest >= LONG_REQUEST)
        if gpus * pp <= (task.max_instance_gpus or np.inf)
        for ep in pins.get("ep", [gpus, *(ep for ep in TP_SIZES if ep < gpus <= TP_SIZES[-1])])
        for tp in _attention_tps(gpus / cp if role.sends_cache else gpus, pins)
        if ep <= gpus and tp <= gpus and (cp <= tp or role.sends_cache)
        for redundant in pins.get("redundant_experts", _redundancies(model.experts, int(ep), ep == gpus > tp))
    ]
    tries_expert_gpus = role.receives_cache and (task.attention_ffn or any(pins.get("expert_gpus", ())))
    if tries_expert_gpus:
        if 0 not in pins.get("expert_gpus", [0]):
            rows = []
        rows += _with_expert_gpus(system, pins, task)
        pins = {"microbatches": (1, 2, 3, 4), **pins}
    gpus, ep, tp, redundant, pp, cp, expert_gpus = np.array(rows, float).reshape(-1, 7).T
    c = Candidates(gpus, ep, tp, redundant, pp=pp, cp=cp, splits_prompts=role.sends_cache)
    if tries_expert_gpus:
        c = c.replace(expert_gpus=expert_gpus)
    for name, declared in FIELDS.items():
        if declared.tried:
            tried = declared.tried(system) if role in declared.roles else [declared.default or 0]
            c = _cross(c, name, pins.get(name, tried))
    c = c.replace(**{name: c.column(name) > 0 for name in SWITCHES})
    usual = usually_node_limited(system, c)
    takes_placement = balancing(system, c) == "placement"
    if system.phase not in task.running:
        c = c[(c.node_limited == usual) | (takes_placement & ("node_limited" in pins or usual))]

    if role.prefills and role.decodes and "tokens_per_gpu" not in pins:
        c = _cross(c, "tokens_per_gpu", (engine.usual_chunk, SMALL_CHUNK))
        c = c.replace(tokens_per_gpu=c.tokens_per_gpu / c.attention_tp)
    for name in BATCH_FIELDS:
        if name in pins:
            c = _cross(c, name, pins[name])
    if not pins.keys() & {"gpus", "ep", "dp"}:
        c = c[uses_all_to_all(system, c) | (c.stage_gpus <= MAX_GATHERING_GPUS)]
    if "dp" not in pins:  # prefill's context parallelism is run with one attention rank
        c = c[(c.prompt_cp == 1) | (c.dp == 1)]
    return c


def _with_expert_gpus(system: System, pins: Pins, task: Task) -> Iterator[tuple[float, ...]]:
    """Layouts whose experts have GPUs of their own: up to half of an instance, unless they are pinned."""
    if 1 not in pins.get("pp", [1]) or 1 not in pins.get("cp", [1]):
        return
    for gpus in pins.get("gpus", _sizes(system, {})):
        for ep in pins.get("expert_gpus", pins.get("ep", [size for size in EXPERT_GPUS if 2 * size <= gpus])):
            if 0 < ep < gpus <= (task.max_instance_gpus or np.inf) and ep in pins.get("ep", [ep]):
                extras = pins.get("redundant_experts", _redundancies(system.model.experts, int(ep), ep > 1)[:2])
                tps = (tp for tp in _attention_tps(gpus - ep, pins) if tp <= gpus - ep)
                yield from ((gpus, ep, tp, redundant, 1, 1, ep) for tp in tps for redundant in extras)


def _stages(system: System, pins: Pins, long: bool) -> Iterator[tuple[float, float, float]]:
    """Pipeline stages, context parallelism, and a stage's GPUs. Unless they are pinned, both keep to small stages."""
    for pp in pins.get("pp", STAGES if long else (1,)):
        for cp in pins.get("cp", TP_SIZES if long else (1,)):
            sizes = [gpus / pp for gpus in pins["gpus"] if gpus % pp == 0] if "gpus" in pins else _sizes(system, pins)
            parts = cp if system.role.sends_cache and "dp" in pins and not pins.keys() & {"gpus", "ep"} else 1
            wide = pp == cp == 1 or pins.keys() & {"gpus", "ep", "dp"} or (pp == 1 and system.role.decodes)
            yield from ((pp, cp, gpus * parts) for gpus in sizes if wide or gpus <= max(TP_SIZES[-1], cp))


def _sizes(system: System, pins: Pins) -> list[float]:
    """The GPU counts of a stage: parts of a node, then whole nodes. A pinned EP or DP brings those it implies."""
    node = system.gpu.gpus_per_node
    widest = max(int(MAX_GPUS_PER_EXPERT * system.model.experts), TP_SIZES[-1], node)
    if "ep" in pins:
        return sorted({*pins["ep"], *(size for size in TP_SIZES if size >= min(pins["ep"]))})
    if "dp" in pins:
        return sorted({dp * tp for dp in pins["dp"] for tp in pins.get("attention_tp", TP_SIZES)})
    return [*(size for size in TP_SIZES if size < node), *range(node, widest + 1, node)]


def _attention_tps(gpus: float, pins: Pins) -> list[float]:
    """The attention TP sizes to try. With several attention ranks, each stays within eight GPUs."""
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
