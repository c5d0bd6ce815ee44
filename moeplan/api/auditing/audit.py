"""`audit`: reads a deployment and its load, and says how it is doing and what to change."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import SkipValidation

from constraints import Slo
from costmodel.errors import Infeasible, InputError, warn
from costmodel.roles import MODES, ROLES
from costmodel.traffic import SHARED_PREFIX
from moeplan.api.arguments import checked, known_keywords
from moeplan.api.auditing import health
from moeplan.api.auditing.changes import advice
from moeplan.api.auditing.loads import Seen, seen_in_metrics, seen_in_results
from moeplan.api.auditing.outcome import Audit, AuditedPool
from moeplan.api.auditing.placements import placement_changes, with_running_placements
from moeplan.api.auditing.question import problem_of
from moeplan.api.auditing.running_plan import running_plan
from moeplan.api.auditing.workbench import Variant, Workbench
from moeplan.api.benchmark_rows import check_engine, check_model
from moeplan.api.calibrate import Calibration
from moeplan.api.optimize import plan_for
from moeplan.api.plan import Plan
from moeplan.documents import tasks
from moeplan.documents.problem import Problem
from moeplan.documents.problem_file import config_files, merged_options
from moeplan.documents.units import NO_SLO
from moeplan.files.metrics.reader import observe
from moeplan.launch.reading.reader import read_running
from moeplan.launch.reading.running import Running, RunningPool
from studies.calibration.data import Data
from studies.calibration.profiles import calibrate
from studies.outlook import Promised, outlooks

MEASURED_HITS = (
    "The measured cache hits are taken to come from a prefix that all prompts share, and so to last at any load. "
    "If they come from conversations, this cache would lose some of them at full load; give --conversations."
)
Texts = str | Path | Sequence[str | Path]


@known_keywords(Problem.model_fields)
@checked
def audit(
    paths: Texts,
    *,
    metrics: Texts = (),
    prometheus: str | None = None,
    window: str = "1h",
    metrics_label: Texts = (),
    results: Texts = (),
    set: Mapping[str, str | int] | Texts = (),
    config: SkipValidation[Problem | str | Path | None] = None,
    **options: Any,
) -> Audit:
    """Say how the deployment that these files launch is doing, and what to change.

    The arguments are the options of `moeplan audit`. `set` gives the files' undefined variables.
    """
    # 1. Read what runs, and what it was seen to do.
    given = _options(config, options)
    gpu = Problem(slo=NO_SLO, gpus=1, gpu=given["gpu"]).gpu_spec()
    running = read_running(list(map(Path, _listed(paths))), _variables(set), gpu)
    runs = seen_in_results(list(map(Path, _listed(results))))
    live, notes = _live(running, _listed(metrics), prometheus, window, _listed(metrics_label))
    seen = live or (runs[-1] if runs else Seen())
    if seen.cache_hit:  # the engine has a cache, whatever its flags seem to say
        running = running.with_prefix_cache()
    problem, assumed = problem_of(running, seen, {"slo": NO_SLO} | given, list(map(Path, _listed(paths))))
    for load in runs:
        if load.run:
            check_engine(load.run, problem.engine, "Give a benchmark of this deployment.")
            check_model(load.run, problem.model_spec(), "Give a benchmark of this deployment.")

    # 2. Compare that with the prediction, and learn from it.
    ordinary = problem.profile()
    full = _at_full_load(_workbench(problem, running))
    loads = [*runs, live] if live else runs
    rows = [row for load in loads for row in health.rows_of(full, load)]
    pace = health.pace_of(rows, ordinary)
    predicted = health.predicted_speed(full, seen, ordinary)
    if rows:
        problem = problem.replace(calibration=calibrate(Data(rows), ordinary))
        full = _at_full_load(_workbench(problem, running))
    has_slo = "slo" in given
    if not has_slo and full.delivery.tpot_s:
        problem = problem.replace(slo=f"{math.ceil(1e4 * full.delivery.tpot_s) / 10:g}ms")
        assumed.append(
            f"No --slo is given, so it is {problem.slo} a token, which the deployment keeps when it is full."
        )

    # 3. Find what it can take, and what would take more.
    bench = _workbench(problem, running)
    if not seen.cache_hit or "cache_hit" in given:
        bench = bench.with_hits_that_fit()
        full = _at_full_load(bench)
    elif not problem.conversations and (bench.today or full).lacks_room_for_hits:
        problem = problem.replace(conversations=SHARED_PREFIX)
        bench = _workbench(problem, running)
        assumed.append(MEASURED_HITS)
    today = bench.today
    is_whole = len(bench.pools) == len(MODES[full.fleet.mode])
    best = _best_plan(problem) if is_whole else None
    with_cache = _workbench(problem, running, turns_cache_on=True) if running.lacks_prefix_cache else None
    placements = placement_changes(bench, full)
    tok_s = today.delivery.tok_s if today else 0.0
    low, high = _interval(today, bench.task.slo)
    at_full_load = (today or full).delivery
    slo = bench.task.slo if has_slo else Slo(ttft_s=problem.ttft_s)
    if today is None:
        limit = health.missed_slo(full, bench.task.slo)
    else:
        limit = health.limit_of(today if has_slo else full, seen)
    result = Audit(
        model=problem.model_spec().name,
        engine=problem.engine,
        gpu=gpu.name,
        pools=_pools(bench, full),
        workload=full.delivery.workload,
        slo=problem.slo,
        predicted=predicted or health.speed_of(at_full_load),
        measured=health.Speed(tok_s=seen.tok_s, tpot_ms=seen.tpot_ms, ttft_ms=seen.ttft_ms) if live or runs else None,
        load=seen.load,
        pace=pace,
        findings=[*health.troubles(seen, slo), *health.refused_requests(bench), *health.missing_cuda_graphs(bench)],
        tok_s=tok_s,
        tok_s_low=tok_s * low,
        tok_s_high=tok_s * high,
        headroom=health.headroom(today, seen, slo),
        limited_by=limit,
        advice=advice(bench, with_cache, best, has_slo),
        placements=[change for change, _ in placements],
        unread_flags=running.unread_flags,
        assumptions=[
            *assumed,
            *running.notes,
            *notes,
            *_notes(running.pools, is_whole),
            _calibration_note(bool(rows), bool(live or runs)),
        ],
    )
    result._plan = running_plan(bench, full, best) if is_whole else None
    result._best = best
    result._files = {change.file: placement.to_json() for change, placement in placements}
    result._files["calibration.json"] = Calibration(**dict(problem.profile())).to_json()
    result._inputs = (*config_files(config), *problem.input_files)
    return result


def _listed(texts: Texts) -> list[str]:
    return [str(texts)] if isinstance(texts, str | Path) else list(map(str, texts))


def _variables(given: Mapping[str, str | int] | Texts) -> dict[str, str]:
    if isinstance(given, Mapping):
        return {name: str(value) for name, value in given.items()}
    pairs = [text.partition("=") for text in _listed(given)]
    if not all(name and equals for name, equals, _ in pairs):
        raise InputError("--set takes NAME=VALUE, such as --set TP_SIZE=8.")
    return {name: value for name, _, value in pairs}


def _options(config: Problem | str | Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The options that have a value, from the file and the flags. Unlike elsewhere, the SLO may be missing."""
    options = merged_options(config, flags, needs_slo=False)
    options = {name: value for name, value in options.items() if value is not None and value not in ((), [])}
    if "gpu" not in options:
        raise InputError("--gpu is missing. Launch files do not say which GPU they run on; see `moeplan list gpus`.")
    return options


def _live(
    running: Running, sources: Sequence[str], prometheus: str | None, window: str, labels: Sequence[str]
) -> tuple[Seen | None, list[str]]:
    if not (sources or prometheus):
        return None, []
    phases = list(dict.fromkeys(pool.settings.phase for pool in running.pools))
    names = list(dict.fromkeys(name for pool in running.pools for name in (pool.served_name, pool.model) if name))
    observed = observe(sources, prometheus, window, phases, names, labels)
    if observed.engine not in (None, running.pools[0].engine):
        raise InputError(
            f"the metrics are of {observed.engine}, and the files launch {running.pools[0].engine}. Check both."
        )
    seen, notes = seen_in_metrics(observed, running.pools)
    return seen, [*observed.notes, *notes]


def _workbench(problem: Problem, running: Running, turns_cache_on: bool = False) -> Workbench:
    """While the prefix cache is off, no prompt is cached, however many could be."""
    trace = tasks.trace(problem)
    if running.lacks_prefix_cache and not turns_cache_on:
        if trace:
            trace = replace(trace, cached_len=0 * trace.cached_len, blocks=None)
        else:
            problem = problem.replace(cache_hit=0.0, conversations=None)
    task = tasks.task(problem.replace(mode="auto", pin=()), trace)
    return Workbench.of(problem, with_running_placements(task, problem, running.pools), running.pools)


def _at_full_load(bench: Workbench) -> Variant:
    if bench.full:
        return bench.full
    problem = bench.problem
    raise Infeasible(
        f"by moeplan's count, {problem.model_spec().name} does not fit these instances of {problem.gpu_spec().name} "
        "with one such request. Check --gpu, --model and --expert-dtype, or lower --memory-margin."
    )


def _best_plan(problem: Problem) -> Plan | None:
    try:
        return plan_for(problem)
    except Infeasible as fault:
        warn(f"there is no best plan to compare with: {fault}")
        return None


def _interval(today: Variant | None, slo: Slo) -> tuple[float, float]:
    return outlooks([Promised(today.fleet.deployment, today.delivery.workload, slo)])[0].interval() if today else (0, 0)


def _pools(bench: Workbench, full: Variant) -> list[AuditedPool]:
    pools = []
    for pool in full.pools:
        running = bench.pools[pool.phase]
        field = ROLES[pool.phase].batch_field
        limit = {field: getattr(running.settings, field) or getattr(pool, field)}
        pools.append(AuditedPool(**dict(pool) | limit, full_batch=getattr(pool, field), where=running.where))
    return pools


def _notes(pools: Sequence[RunningPool], is_whole: bool) -> list[str]:
    phases = [pool.settings.phase for pool in pools]
    notes = [
        f"The {phase} instances differ; the largest pool stands for all of their GPUs."
        for phase in dict.fromkeys(phases)
        if phases.count(phase) > 1
    ]
    if not is_whole:
        notes.append(
            f"The files start only {phases[0]} instances, so there is no plan.json. Give the other phase's too."
        )
    return notes


def _calibration_note(is_calibrated: bool, was_seen: bool) -> str:
    if is_calibrated:
        return "The capacity and the advice are predicted, by a model that has learnt from your measurement."
    fix = "That takes a TPOT, with a rate or running requests." if was_seen else "Give --metrics or --results."
    return f"No measurement calibrates these figures. {fix}"
