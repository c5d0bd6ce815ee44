"""From a benchmark's runs to measured rows. What a result records wins over defaults, and may contradict no option."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from costmodel import catalog
from costmodel.errors import InputError, warn
from costmodel.layout import FIELDS
from costmodel.roles import AGGREGATED, MODES, ROLES
from costmodel.specs import Model
from moeplan.api.rows import DEFAULTS
from moeplan.documents import tasks
from moeplan.documents.plan import PlanDocument
from moeplan.files.models import resolve_model
from moeplan.files.points import FLEETS
from moeplan.files.results.reader import BenchResult, read_bench_results
from studies.calibration.data import Row
from studies.fleets import FleetPoint
from studies.points import Point

HIT_SHORTFALL = 0.1  # a hit rate so far below the expected one gets a warning
TOLERANCES = {"cache_hit": 0.05, "accept_length": 0.1}  # how far a measured mean may be from its option
_PLAN_FIX = "Give --plan the plan that was exported."


def planned_row(plan: PlanDocument, run: BenchResult) -> Row:
    """The row of a run against the fleet, or the part that its tag names. A phase's largest pool stands for all."""
    if run.tag and run.tag.scope == "alone":
        raise InputError(f"{run.source} is of a benchmark that `moeplan tune` asked for. Give it to `tune --results`.")
    check_engine(run, plan.problem.engine, _PLAN_FIX)
    check_model(run, plan.problem.model_spec(), _PLAN_FIX)
    systems = tasks.systems(plan.problem)
    points = {}
    instances = {}
    one_of_each = run.tag is not None and run.tag.scope == "instance"
    run = run.as_requests_met_it() if run.tag else run.while_filled()
    traffic = {"input_len": run.input_len, "output_len": run.output_len, "cache_hit": _cache_hit(plan, run)}
    for role in MODES[plan.mode]:
        pools = [pool for pool in plan.pools if pool.role is role]
        system = systems[role.phase]
        if not pools:
            raise InputError(f"the plan has no {role} pool. {_PLAN_FIX}")
        pool = max(pools, key=lambda pool: pool.instances * pool.gpus)
        if len(pools) > 1 and not one_of_each:
            warn(f"the plan has {len(pools)} {role} pools; the one of {pool.gpus} GPUs stands for all of them.")
        fields = {name: getattr(system, name) for name in Point.model_fields if hasattr(system, name)}
        fields |= pool.model_dump(include={*FIELDS, "accept_length"}) | traffic | {"id": run.source}
        fields["arrivals"] = "poisson" if run.paced else "staggered"
        if run.accept_length and pool.draft_tokens:
            fields["accept_length"] = run.accept_length
        if run.recorded.layout.get("phase", AGGREGATED.phase) == role.phase:
            sizes = {name: fields[name] for name in ("gpus", "attention_tp", "pp")}
            check_layout(run, run.recorded.layout, sizes, f"the plan's {role} pool has {{name}} {{value}}. {_PLAN_FIX}")
        points[role] = Point.parse(fields, run.source)
        instances[role] = 1 if one_of_each else sum(p.instances * p.gpus for p in pools) / pool.gpus
    if aggregated := points.get(AGGREGATED):
        return aggregated.replace(**decoding_figures(run, instances[AGGREGATED] * aggregated.gpus))
    fields = {role.phase: point for role, point in points.items()} | {f"{r}_instances": n for r, n in instances.items()}
    measured = {name: getattr(run, name) for name in FLEETS.measured} | {"concurrency": max(run.concurrency, 1.0)}
    return FleetPoint.parse(fields | measured | {"paced": run.paced}, run.source)


def _cache_hit(plan: PlanDocument, run: BenchResult) -> float:
    if run.tag is None:
        if (hit := recorded_hit(run)) is not None:
            return hit
        if plan.workload.cache_hit:
            warn(
                f"{run.source} does not record its cache hits, so the plan's {plan.workload.cache_hit:.0%} are assumed."
            )
        return plan.workload.cache_hit
    if run.cache_hit is None:
        return run.tag.hit
    if run.cache_hit < run.tag.hit - HIT_SHORTFALL:
        warn(
            f"{run.source}: {run.cache_hit:.0%} of the prompts' tokens were cached, and {run.tag.hit:.0%} should have "
            "been. The fit allows for that, but plans do not: check the router's policy, or plan with a lower hit rate."
        )
    return run.cache_hit


def decoding_figures(run: BenchResult, gpus: float) -> dict[str, float | None]:
    """The batch is by Little's law: requests that still wait for their first token are not in it."""
    running = run.output_tok_s * run.tpot_ms / 1e3 if run.tpot_ms else run.concurrency
    return {"tok_s_per_gpu": run.output_tok_s / gpus, "tpot_ms": run.tpot_ms, "batch_per_gpu": running / gpus}


def benchmark_rows(path: Path, options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A row with a point's columns for each run in a file of benchmark results."""
    for run in read_bench_results(path):
        layout = _layout(run, options)
        if missing := [f"--{name}" for name in ("model", "gpu", "gpus", "phase") if name not in layout]:
            raise InputError(
                f"{path} is a benchmark result, which does not record the whole layout. Give {', '.join(missing)}, "
                "and --ep, --attention-tp and the rest where they are not the usual; or give --plan."
            )
        if run.accept_length and run.accept_length > 1 and "draft_tokens" not in layout:
            raise InputError(f"{run.source} ran with MTP, but does not record how many drafts. Give --draft-tokens.")
        gpus = layout["gpus"] * run.recorded.replicas
        new_len = run.input_len * (1 - layout.get("cache_hit", 0))
        if layout["phase"] not in ROLES or ROLES[layout["phase"]].decodes:
            measured = decoding_figures(run, gpus)
        else:
            measured = {"tok_s_per_gpu": run.output_tok_s / gpus * new_len / run.output_len}
        lengths = {"input_len": run.input_len, "output_len": run.output_len}
        yield {"id": run.source, **lengths, **measured, **layout, "engine": _engine(path, run, options.get("engine"))}


def _layout(run: BenchResult, options: Mapping[str, Any]) -> dict[str, Any]:
    """The run's recorded layout, with options for the rest. An option wins over a hit rate that was only aimed at."""
    measured = {"cache_hit": run.cache_hit, "accept_length": run.accept_length}
    recorded = run.recorded.layout | {name: value for name, value in measured.items() if value is not None}
    check_layout(run, recorded, options, "--{flag} is {value}. Drop that option, and the file's own counts.")
    usual = run.recorded.usual | ({"cache_hit": run.recorded.cache_hit} if run.recorded.cache_hit else {})
    if "model" in options:
        check_model(run, resolve_model(str(options["model"])), "Drop --model, or name that one.")
    elif preset := _preset(run):
        usual["model"] = preset.name
    return usual | dict(options) | recorded


def recorded_hit(run: BenchResult) -> float | None:
    return run.recorded.cache_hit if run.cache_hit is None else run.cache_hit


def check_layout(run: BenchResult, recorded: Mapping[str, Any], given: Mapping[str, Any], message_end: str) -> None:
    """Raises where the two layouts differ. `message_end` is a template of the given `name`, `flag` and `value`."""
    for name, ran_with in recorded.items():
        if name not in given:
            continue
        value = given[name]
        if name in TOLERANCES:
            differs = abs(ran_with - value) > TOLERANCES[name]
        else:
            differs = str(ran_with) != str(value).lower()
        if differs:
            shown = round(ran_with, 3) if name in TOLERANCES else ran_with
            ending = message_end.format(name=name, flag=name.replace("_", "-"), value=value)
            raise InputError(f"{run.source} ran with {name} {shown}, but {ending}")


def _preset(run: BenchResult) -> Model | None:
    """The preset that the checkpoint's id, or the end of its path, names. None for a name of the user's own."""
    by_name = {
        name.rpartition("/")[2].lower(): model
        for model in map(catalog.model, catalog.names("models"))
        for name in (model.name, *model.aliases, *model.hf_ids)
    }
    found = (by_name.get(name.rstrip("/").rpartition("/")[2].lower()) for name in run.recorded.models)
    return next((model for model in found if model), None)


def check_model(run: BenchResult, model: Model, fix: str) -> None:
    """Raises if the run was on another model. Only shapes count, so a config.json or another precision passes."""

    def shape(spec: Model) -> tuple[object, ...]:
        return spec.layers, spec.hidden, spec.experts, spec.attention_kinds

    if (recorded := _preset(run)) and shape(recorded) != shape(model):
        raise InputError(f"{run.source} was measured on {recorded.name}, not on {model.name}. {fix}")


def _engine(path: Path, run: BenchResult, given: str | None) -> str:
    if given:
        check_engine(run, given, "Drop --engine.")
        return given
    engine = run.engine or DEFAULTS["engine"]
    if run.engine_from == "client":
        warn(f"{path} does not say which engine served it, so {engine} is assumed. If not, give --engine or --plan.")
    return engine


def check_engine(run: BenchResult, engine: str, fix: str) -> None:
    """Raises if the run was on another engine. A client's `backend` may name only the protocol, so it is ignored."""
    stated = run.engine if run.engine_from == "metadata" else None
    if stated in catalog.names("engines") and stated != catalog.engine(engine).name:
        raise InputError(f"{run.source} was measured on {stated}, and says nothing about {engine}. {fix}")
