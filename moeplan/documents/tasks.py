"""Turns a resolved Problem into what the optimizer takes, reading its trace and loads."""

import hashlib
import math
import warnings
from pathlib import Path
from typing import Any

from constraints import Slo, pairing_fault
from costmodel.calibration.failures import with_wider_margin
from costmodel.context import kept_context
from costmodel.errors import Infeasible, InputError, InputWarning
from costmodel.limits import MAX_GPUS
from costmodel.roles import DECODE, PREFILL, Phase
from costmodel.specs import LIBRARIES, Model, Trace, Workload
from costmodel.system import System
from costmodel.traffic import Traffic
from moeplan.documents.migrations import released_study_texts
from moeplan.documents.problem import DTYPES, Problem
from moeplan.documents.profile import stored_profile
from moeplan.documents.units import parse_pins
from optimizer.budget import Budget, Supply
from optimizer.fleet import Preference
from optimizer.goal import Goal
from optimizer.placement import condensed
from optimizer.placer import Placer
from optimizer.promise import SERVED_SHARE, Promise
from optimizer.task import Task

HOST_SHARE = 0.7  # of a node's memory, for prefixes; assumed. The rest is for the engine and for loading weights.
USUAL_TPOT_S = 0.05  # without an SLO, a conversation's next turn waits for an answer at this pace


def trace(problem: Problem) -> Trace | None:
    if not problem.trace:
        return None
    from moeplan.files.traces.reader import read_trace

    tpot_s = problem.tpot_s if math.isfinite(problem.tpot_s) else USUAL_TPOT_S
    return read_trace(problem.trace, problem.trace_block_size, problem.trace_clock, problem.trace_columns, tpot_s)


def systems(problem: Problem, workload: Workload | None = None) -> dict[Phase, System]:
    """The system of each phase. Given the workload, they keep the room for long requests that a search keeps."""
    model = problem.model_spec()
    engine = problem.engine_spec()
    profile = problem.profile()
    kept = problem.max_context or (kept_context(model, workload) if workload else 0)
    contexts = {"min_context": kept, "max_context": problem.max_context or max(model.max_context or 0, kept) or None}
    settings = problem.model_dump(include={*DTYPES, "a2a_library", "allow_unconfirmed", "acceptance"})
    settings["unequal_tp"] = _pins_unequal_tp(problem)

    def system(phase: Phase) -> System:
        gpu = problem.gpu_spec(phase).on(problem.network)
        margin = engine.margin_on(gpu) if problem.memory_margin is None else problem.memory_margin
        recorded = bool(problem.loads_of(phase))
        host_gib = HOST_SHARE * gpu.host_memory_gib if problem.host_cache_gib is None else problem.host_cache_gib
        base = System(model, gpu, engine, phase, profile, memory_margin=margin, recorded_loads=recorded, **settings)
        return with_wider_margin(base.replace(host_cache_gib=host_gib, **contexts).with_a_cache_that_runs())

    return {phase: system(phase) for phase in problem.phases}


def _pins_unequal_tp(problem: Problem) -> bool:
    pins = parse_pins(problem.pin)
    prefill, decode = (set(pins.get(f"{role.phase}.attention_tp", ())) for role in (PREFILL, DECODE))
    return bool(prefill and decode) and prefill.isdisjoint(decode)


def with_a_cache_that_runs(problem: Problem) -> Problem:
    """The problem with a cache dtype that its engine runs. Warns if that overrides one that was given."""
    system = next(iter(systems(problem).values()))
    if system.kv_dtype == problem.kv_dtype:
        return problem
    if "kv_dtype" in problem.model_fields_set:
        message = (
            f"{system.engine.name} has no {problem.kv_dtype} cache for this model; the plan has {system.kv_dtype}."
        )
        warnings.warn(message, InputWarning, stacklevel=2)
    return problem.replace(kv_dtype=system.kv_dtype)


def budget(problem: Problem) -> Budget:
    """Under --demand, every supply has no GPUs yet."""
    gpu = problem.gpu_spec()
    separate = (PREFILL.phase,) if problem.prefill_gpu else ()
    shared = tuple(phase for phase in problem.phases if phase not in separate)
    supplies = [Supply.of(gpu, problem.gpus or (problem.nodes or 0) * gpu.gpus_per_node, shared)]
    if separate:
        supplies.append(Supply.of(problem.gpu_spec(PREFILL.phase), problem.prefill_gpus or 0, separate))
    return Budget(tuple(supplies))


def goal(problem: Problem) -> Goal:
    supplies = budget(problem)
    if supplies.total > MAX_GPUS:
        raise InputError(f"{supplies.total:,} GPUs are past the limit of {MAX_GPUS:,}. Give a smaller budget.")
    demand = None if problem.demand is None else problem.demand * rate_factor(problem)
    return Goal(supplies, Preference(problem.prefer == "dependable", problem.survive), demand)


def rate_factor(problem: Problem) -> float:
    """Under --attain, headroom raises the rate that must be attained. Otherwise it is a floor on spare capacity."""
    return 1 + (problem.headroom or 0.0) if problem.attain else 1.0


def promise(problem: Problem) -> Promise:
    slo = Slo(problem.tpot_s, problem.ttft_s)
    if problem.attain:
        return Promise(slo, problem.attain)
    if problem.demand and problem.headroom != 0:
        return Promise(slo, SERVED_SHARE, of_idle=True, headroom=problem.headroom or 0.0)
    return Promise(slo)


def task(problem: Problem, trace: Trace | None) -> Task:
    model = problem.model_spec()
    workload = _workload(problem, trace, model)
    by_phase = systems(problem, workload)
    for system in by_phase.values():
        if system.vendor_fault:
            raise Infeasible(f"{system.vendor_fault}. Give another --engine or --gpu.")
    if problem.prefill_gpu and (fault := pairing_fault(by_phase[PREFILL.phase], by_phase[DECODE.phase])):
        raise Infeasible(fault)
    placer_by_paths: dict[tuple[Path, ...], Placer] = {}
    placers = {}
    for phase in by_phase:
        paths = problem.loads_of(phase)
        if paths not in placer_by_paths:
            placer_by_paths[paths] = _placer(paths, model, problem.seed)
        placers[phase] = placer_by_paths[paths]
    pins = parse_pins(problem.pin)
    return Task(
        systems=by_phase,
        placers=placers,
        traffic=Traffic.of(workload, trace, problem.conversations, problem.scale_trace or "rate"),
        promise=promise(problem),
        pins={
            phase: {key.partition(".")[2]: v for key, v in pins.items() if key.startswith(phase)} for phase in by_phase
        },
        max_instance_gpus=problem.max_instance_gpus,
        attention_ffn=problem.attention_ffn,
    )


def check_library(task: Task) -> None:
    """A library that was asked for must run in some layout. Else the search would be left with those that need none."""
    if task.attention_ffn or any(any(pins.get("expert_gpus", ())) for pins in task.pins.values()):
        return  # no engine's rules apply to expert GPUs
    faults = [_library_fault(system) for system in task.systems.values()]
    if all(faults):
        raise Infeasible(f"{faults[0]}. Drop --a2a-library, or give another.")


def _library_fault(system: System) -> str | None:
    name = system.a2a_library
    engine = system.engine.name
    if name is None or name == "none" or system.single_gpu_support.refuses:
        return None
    if name == "m2n":
        return "m2n is for experts on GPUs of their own, which take --attention-ffn"
    if (vendor := LIBRARIES[name].vendor) not in (None, system.vendor):
        return f"{engine} runs {name} only on {vendor} GPUs"
    refusals = [support.refuses for support in system.support_by_case.distinct if support.library_name == name]
    return f"{engine} {refusals[0]}" if refusals and all(refusals) else None


def _placer(paths: tuple[Path, ...], model: Model, seed: int) -> Placer:
    if not paths:
        return Placer.synthetic(model)
    from moeplan.files.loads.reader import read_loads
    from moeplan.files.loads.shapes import Known

    return Placer(condensed(read_loads(paths, Known(model)).counts), True, seed)


def _workload(problem: Problem, trace: Trace | None, model: Model) -> Workload:
    if trace:
        workload = Workload.of_trace(trace)
    else:
        workload = Workload.fixed(problem.input_len or 0, problem.output_len or 0, problem.cache_hit or 0)
    if workload.new_len < 1:
        raise InputError("the cache hits leave less than one token of a prompt to compute. Lower --cache-hit.")
    if problem.max_context:
        _check_max_context(problem.max_context, workload, trace)
        workload = workload.replace(longest=problem.max_context)
    if model.max_context and workload.longest > model.max_context:
        message = (
            f"a request has {workload.longest:,.0f} tokens, past the {model.max_context:,} in {model.name}'s config."
        )
        warnings.warn(f"{message} The engine will need a longer context.", InputWarning, stacklevel=2)
    return workload


def _check_max_context(most: int, workload: Workload, trace: Trace | None) -> None:
    if most < (mean := workload.input_len + workload.output_len):
        raise InputError(f"--max-context {most:,} is less than the mean request, of {mean:,.0f} tokens. Raise it.")
    if trace and (longer := int((trace.input_len + trace.output_len > most).sum())):
        message = f"{longer:,} of the trace's requests are longer than --max-context, so the engine would refuse them."
        warnings.warn(f"{message} The longest has {workload.longest:,.0f} tokens.", InputWarning, stacklevel=3)


def fingerprints(problem: Problem, task: Task, profile_file: str | None = None) -> list[str]:
    """Hashes of all that decides what a study's trials find: the current one, then those of earlier releases.

    Files count by their content, so that workers may keep them anywhere.
    """
    hardware = {"network", "host_memory_gib", "host_gb_s"}
    unimportant: dict[str, Any] = dict.fromkeys(("trials", "seed", "price", "prefill_price"), True)
    unimportant |= dict.fromkeys(("trace", "loads", "prefill_loads"), True)
    unimportant |= {"gpu": hardware, "prefill_gpu": hardware}
    plain = problem.replace(headroom=problem.headroom or None, prefer="peak")
    texts = [plain.model_dump_json(exclude=unimportant | {"prefer": True}, exclude_defaults=True)]
    stored = stored_profile(profile_file) if profile_file and problem.storage else None
    texts += released_study_texts(plain.model_dump_json(exclude=unimportant, exclude_defaults=True), stored)
    contents = task.traffic.workload.model_dump_json(exclude={"context_spread", "length_spread"}).encode()
    for placer in task.placers.values():
        contents += placer.loads.round(6).tobytes() if placer.recorded else b"synthetic"
    return [hashlib.sha256(text.encode() + contents).hexdigest() for text in texts]
