"""Checks what programs pass to the Python functions, as click does for the commands."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from costmodel.errors import InputError, unknown
from studies.points import Point

if TYPE_CHECKING:
    import polars as pl

Measurements: TypeAlias = "str | Path | pl.DataFrame | Sequence[str | Path | pl.DataFrame]"
MAX_SEED = 2**31 - 1


def sources(measurements: Measurements) -> list[Path | pl.DataFrame]:
    import polars as pl

    given: list[Any] = list(measurements) if isinstance(measurements, list | tuple) else [measurements]
    if not given or not all(isinstance(own, str | os.PathLike | pl.DataFrame) for own in given):
        raise InputError(f"the measurements are {measurements!r:.60}. Give a path, a polars frame, or a list of them.")
    return [own if isinstance(own, pl.DataFrame) else Path(own) for own in given]


def checked_layout(layout: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given to describe an instance."""
    known = [*Point.model_fields, "draft_model"]
    for name in layout.keys() - known:
        raise unknown("option", name, known)
    for name, value in layout.items():
        if value != value:  # in a row, NaN is a blank cell
            raise InputError(f"{name} is {value}. Give a number, or leave it out.")
    given = {name: value for name, value in layout.items() if value is not None}
    return given | ({"gpus": whole("gpus", given["gpus"], 1)} if "gpus" in given else {})


def checked_seed(seed: Any) -> int:
    if whole("seed", seed) > MAX_SEED:
        raise InputError(f"seed is {seed}. Give one from 0 to {MAX_SEED}.")
    return int(seed)


def whole(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    return operator.index(value)
