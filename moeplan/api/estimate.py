"""`estimate`: from rows of given instances to their scores."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from costmodel.arrays import one
from costmodel.calibration.profile import Profile
from costmodel.errors import InputError
from costmodel.layout import FIELDS
from costmodel.specs import Spec
from moeplan.api.rows import as_fleets, as_points
from moeplan.documents.profile import resolve_profile
from studies.explain.breakdown import breakdown
from studies.points import Point, batches
from studies.scoring import Score, score, score_batch, score_fleets

if TYPE_CHECKING:
    import polars as pl


T = TypeVar("T")


def estimate(rows: pl.DataFrame, *, calibration: str | Path | None = None) -> pl.DataFrame:
    """Score each row. The columns are those of a points file; a row that cannot be scored gets an `error`."""
    import polars as pl

    if not isinstance(rows, pl.DataFrame):
        raise InputError(f"rows must be a polars DataFrame, not {type(rows).__name__}. Wrap them in polars.DataFrame.")
    texts = ("id", "bottleneck", "reason", "extrapolation", "error")
    schema = {
        name: pl.String if name in texts else pl.Boolean if name == "fits" else pl.Float64
        for name in ("id", *Score.model_fields, "error")
    }
    return pl.DataFrame(scored_rows(rows.drop("error", strict=False).iter_rows(named=True), calibration), schema=schema)


def scored_rows(rows: Iterable[Mapping[str, Any]], calibration: str | Path | None) -> list[dict[str, Any]]:
    """In order, each a Score with its id, or an id and an error."""
    return _scored(as_points(rows), score, calibration)


def scored_fleets(rows: Iterable[Mapping[str, Any]], calibration: str | Path | None) -> list[dict[str, Any]]:
    """In order, each a FleetScore with its id, or an id and an error."""
    return _scored(as_fleets(rows), score_fleets, calibration)


def _scored(
    parsed: Sequence[tuple[str, T | str]],
    rate: Callable[[list[T], Profile], Sequence[Spec]],
    calibration: str | Path | None,
) -> list[dict[str, Any]]:
    scores = iter(rate([row for _, row in parsed if not isinstance(row, str)], resolve_profile(calibration)))
    return [
        {"id": id_} | ({"error": row} if isinstance(row, str) else next(scores).model_dump()) for id_, row in parsed
    ]


def detailed(row: Mapping[str, Any], calibration: str | Path | None) -> dict[str, Any]:
    """One row's Score, with the instance as it was understood, time per operator and memory per part."""
    [(_, point)], profile = as_points([row]), resolve_profile(calibration)
    if not isinstance(point, Point):
        raise InputError(re.sub(r"\b(\w+) is missing", lambda key: f"--{key[1].replace('_', '-')} is missing", point))
    [batch] = batches([point], profile)
    system, c = batch.system, batch.candidates(batch.system)
    [own], e = score_batch(batch)
    parts = breakdown(e)
    role, support = system.role, e.step.work.groups.supports.one()
    shown = [name for name, declared in FIELDS.items() if role in declared.roles]
    shown += ["accept_length", "decode_context"] * role.decodes + ["input_len", "new_len"] * role.prefills
    shown += ["output_len"] * (role.prefills and role.decodes)
    names = {"model": system.model.name, "gpu": system.gpu.name, "engine": system.engine.name, "phase": system.phase}
    names |= {
        "network": system.gpu.network,
        "a2a_library": support.library_name,
    }
    dtypes = {"expert_dtype": system.precision.experts, "kv_dtype": system.kv_dtype}
    routing = "Routing is forced to be uniform." if point.balanced else "Assumes a balancer, on synthetic expert loads."
    if support.no_balancer and point.ep_size > 1 and not point.balanced:
        routing = f"Synthetic expert loads in checkpoint order: {system.engine.name} {support.no_balancer}."
    cautious = [
        f"Scored {1 - 1 / one(c.caution):.0%} slower, as this kind of layout has less evidence than others."
    ] * (one(c.caution) >= 1.01)
    return {
        "instance": names | dtypes | {name: round(float(c.column(name)[0]), 3) for name in shown},
        **own.model_dump(),
        **parts.model_dump(exclude={"memory_gib"}),
        "memory_parts_gib": parts.memory_gib,
        "assumptions": [routing, *cautious, *filter(None, [system.model.caveat])],
    }
