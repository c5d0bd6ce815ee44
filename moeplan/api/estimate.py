"""`estimate`: from given instances, or a plan's pools, to their scores."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from costmodel.arrays import one
from costmodel.calibration.profile import Profile
from costmodel.deployment import Group, as_run
from costmodel.errors import InputError
from costmodel.layout import BATCH_FIELDS, FIELDS
from costmodel.specs import Spec, Workload
from costmodel.system import System
from moeplan.api.arguments import known_keywords
from moeplan.api.notes import APART_NOTE
from moeplan.api.plan import Plan
from moeplan.api.rows import as_fleets, as_points, rows_with_a_cache, warn_of_other_caches
from moeplan.documents import tasks
from moeplan.documents.profile import resolve_profile
from moeplan.files.points import POINTS
from studies.explain.breakdown import breakdown
from studies.points import Point, batches
from studies.pools import PoolSummary, pool_names
from studies.scoring import Score, score, score_batch, score_fleets

if TYPE_CHECKING:
    import polars as pl

T = TypeVar("T")
ProfileSource = str | Path | Profile | None


@known_keywords()
def estimate(rows: pl.DataFrame | Plan, *, calibration: ProfileSource = None) -> pl.DataFrame:
    """Score each row of a frame with the columns of a points file, or each pool of a plan.

    A row that cannot be scored gets an `error`.
    """
    import polars as pl

    if isinstance(rows, pl.DataFrame):
        scores = scored_rows(rows_with_a_cache(rows, {}, POINTS), calibration)
    elif isinstance(rows, Plan):
        scores = detailed_pools(rows, {}, calibration)
    else:
        raise InputError(f"rows is a {type(rows).__name__}. Give a polars DataFrame, or a plan from `load_plan`.")
    texts = ("id", "kv_dtype", "bottleneck", "reason", "extrapolation", "error")
    dtypes = dict.fromkeys(texts, pl.String) | {"fits": pl.Boolean}
    schema = {name: dtypes.get(name, pl.Float64) for name in ("id", *Score.model_fields, "error")}
    return pl.DataFrame({name: [row.get(name) for row in scores] for name in schema}, schema=schema)


def scored_rows(rows: Iterable[Mapping[str, Any]], calibration: ProfileSource) -> list[dict[str, Any]]:
    """In order, each a Score with its id, or an id and an error."""
    parsed = as_points(rows)
    warn_of_other_caches(point for _, point in parsed if isinstance(point, Point))
    return _scored(parsed, score, calibration)


def scored_fleets(rows: Iterable[Mapping[str, Any]], calibration: ProfileSource) -> list[dict[str, Any]]:
    """In order, each a FleetScore with its id, or an id and an error."""
    parsed = as_fleets(rows)
    warn_of_other_caches(fleet.decode for _, fleet in parsed if not isinstance(fleet, str))
    return _scored(parsed, score_fleets, calibration)


def _scored(
    parsed: Sequence[tuple[str, T | str]],
    score_all: Callable[[list[T], Profile], Sequence[Spec]],
    calibration: ProfileSource,
) -> list[dict[str, Any]]:
    scores = iter(score_all([row for _, row in parsed if not isinstance(row, str)], resolve_profile(calibration)))
    return [
        {"id": id_} | ({"error": row} if isinstance(row, str) else next(scores).model_dump()) for id_, row in parsed
    ]


def detailed(row: Mapping[str, Any], calibration: ProfileSource) -> dict[str, Any]:
    """One row's Score, with the instance as it was understood, time per operator and memory per part."""
    [(_, point)] = as_points([{**row, "cache_as_planned": True}])
    profile = resolve_profile(calibration)
    if not isinstance(point, Point):
        missing = rf"\b({'|'.join(Point.model_fields)}) is missing"
        raise InputError(re.sub(missing, lambda key: f"{_flag(key[1])} is missing", point))
    [batch] = batches([point], profile)
    return _in_detail(batch, "as given" if point.packing else None)


def detailed_pools(plan: Plan, options: Mapping[str, Any], calibration: ProfileSource) -> list[dict[str, Any]]:
    """As `detailed`, for each pool of a plan, with its `id`. `options` may choose a phase and another batch."""
    if refused := options.keys() - {"phase", *BATCH_FIELDS}:
        raise InputError(f"--plan gives the system, the layout and the traffic, so drop {_flag(min(refused))}.")
    problem = plan.problem.replace(calibration=resolve_profile(calibration)) if calibration else plan.problem
    systems = tasks.systems(problem, plan.workload)
    phases = [pool.phase for pool in plan.pools]
    if options.get("phase", phases[0]) not in phases:
        raise InputError(f"the plan has no {options['phase']} pool. Give --phase {' or '.join(dict.fromkeys(phases))}.")
    if not systems.keys() >= set(phases):
        raise InputError("the plan's pools do not serve its problem. Optimize again.")
    return [
        {"id": name} | _in_detail(_batch_of(pool, systems[pool.phase], plan.workload, options), "as in the plan")
        for name, pool in zip(pool_names(phases), plan.pools, strict=True)
        if options.get("phase", pool.phase) == pool.phase
    ]


def _batch_of(pool: PoolSummary, system: System, workload: Workload, sizes: Mapping[str, Any]) -> Group:
    """People edit a plan to ask what if, so its pool is checked as a point is."""
    where = f"the {pool.phase} pool"
    layout = {name: sizes.get(name, getattr(pool, name)) for name, field in FIELDS.items() if pool.role in field.roles}
    if missing := [name for name, value in layout.items() if value is None]:
        raise InputError(f"{where} has no {missing[0]}. Give {_flag(missing[0])}.")
    hardware = {"model": system.model, "gpu": system.gpu, "engine": system.engine}
    Point.parse(hardware | layout | pool.model_dump(include={"phase", "packing", "accept_length"}), where)
    return Group(system, pool.replace(**layout).candidate(workload), np.zeros(1, int))


def _in_detail(batch: Group, packing_source: str | None) -> dict[str, Any]:
    """The detailed score of one instance. `packing_source` is None where its packing is from synthetic loads."""
    system = batch.system
    c = as_run(system, batch.instances)
    [instance_score], e = score_batch(batch)
    parts = breakdown(e)
    role = system.role
    support = e.step.work.groups.supports.one()
    shown = [name for name, declared in FIELDS.items() if role in declared.roles]
    if role.decodes:
        shown += ["accept_length", "decode_context"]
    if role.prefills:
        shown += ["input_len", "new_len"]
    if role.prefills and role.decodes:
        shown.append("output_len")
    names = {"model": system.model.name, "gpu": system.gpu.name, "engine": system.engine.name, "phase": system.phase}
    names |= {"network": system.gpu.network, "a2a_library": support.library_name}
    if system.expert_gpu:
        names["expert_gpu"] = system.expert_gpu.name
    dtypes = {"expert_dtype": system.precision.experts, "kv_dtype": system.kv_dtype}
    if np.any(c.balanced):
        routing = "Routing is forced to be uniform."
    elif packing_source:
        routing = f"The placement's imbalance is {one(c.packing):.2f}, {packing_source}."
    elif support.no_balancer and one(c.ep) > 1:
        routing = f"Synthetic expert loads in checkpoint order: {system.engine.name} {support.no_balancer}."
    else:
        routing = "Assumes a balancer, on synthetic expert loads."
    assumptions = [routing]
    if (caution := one(c.caution)) >= 1.01:
        assumptions.append(
            f"Scored {1 - 1 / caution:.0%} slower, as this kind of layout has less evidence than others."
        )
    if system.model.caveat:
        assumptions.append(system.model.caveat)
    if parts.expert_gpu_gib:
        assumptions.append(APART_NOTE)
    return {
        "instance": names | dtypes | {name: round(float(c.column(name)[0]), 3) for name in shown},
        **instance_score.model_dump(),
        **parts.model_dump(exclude={"memory_gib"}),
        "memory_parts_gib": parts.memory_gib,
        "assumptions": assumptions,
    }


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
