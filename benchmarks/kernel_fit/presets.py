"""Fits a preset's forms, compares them with those that ship, and writes them as TOML."""

import textwrap
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from costmodel import catalog
from kernel_fit import solve, timings
from kernel_fit.forms import Kernel, time_us
from kernel_fit.recipes import FIELDS, PRESETS, RECIPES, Key, Recipe
from kernel_fit.solve import Fit


def fit_all(folder: Path) -> dict[Key, Fit]:
    fits: dict[Key, Fit] = {}
    for key, recipe in RECIPES.items():
        given = {name: fits[x].values[name] if isinstance(x, Key) else x for name, x in recipe.given.items()}
        rows = {gpu: timings.read(folder, key.family, key.dtype, gpu) for gpu in recipe.gpus}
        found = solve.fit(key.family, key.dtype, rows, [n for n in FIELDS[key.family] if n not in given], given)
        fits[key] = found._replace(values={name: found.values[name] for name in FIELDS[key.family]})
    return fits


def keys(preset: str) -> list[Key]:
    order = list(FIELDS)
    preset_keys = [key for key in RECIPES if key.preset == preset]
    return sorted(preset_keys, key=lambda key: (order.index(key.family), ["bf16", "fp8", "fp4", None].index(key.dtype)))


def changes(folder: Path, key: Key, values: Mapping[str, float]) -> NDArray[np.float64]:
    """The relative changes of time from the shipped preset, in an uncalibrated plan, at every timed shape."""
    shipped = catalog.kernels(key.preset).model_dump()
    rows = timings.read(folder, key.family, key.dtype)
    before = shipped["forms"][key.family][key.dtype] if key.dtype else shipped["links"]
    kernels = [Kernel(key.family, key.dtype, catalog.gpu(gpu), values, timed=False) for gpu in PRESETS[key.preset].gpus]
    return np.concatenate([time_us(k, rows) / time_us(k._replace(values=before), rows) - 1 for k in kernels])


def _comment(key: Key, recipe: Recipe) -> list[str]:
    origins: dict[str, list[str]] = {}
    for name in FIELDS[key.family]:
        given = recipe.given.get(name)
        if given is None:
            continue
        origin = "assumed"
        if isinstance(given, Key):
            origin = "from " + " ".join(
                part for part, key_part in zip(given, key, strict=True) if part and part != key_part
            )
        origins.setdefault(origin, []).append(name)
    parts = [f"{', '.join(names)} {origin}" for origin, names in origins.items()]
    if recipe.gpus and recipe.gpus != PRESETS[key.preset].gpus:
        parts.insert(0, "Fitted on " + ", ".join(gpu.upper() for gpu in recipe.gpus))
    text = "; ".join(parts) + (f": {recipe.why}" if recipe.why else "")
    return textwrap.wrap(f"{text}.", 120, initial_indent="# ", subsequent_indent="# ") if parts else []


def toml(preset: str, fits: Mapping[Key, Fit]) -> str:
    about = PRESETS[preset]
    fitted = "the mean of each GPU's fit" if len(about.gpus) > 1 else "fitted on its timings"
    lines = [
        f"# {about.about}",
        f"# Written by benchmarks/fit_kernels.py. A value is {fitted} unless a comment names it.",
        "# docs/internals/cost-model.md gives the forms and the sources of the timings.",
        f'tags = ["nvidia", "{about.generation}"]',
    ]
    for key in keys(preset):
        section = f"[forms.{key.family}]" if key.dtype else "[links]"
        if section not in lines:
            lines += ["", section]
        pairs = [f"{name} = {value:g}" for name, value in fits[key].values.items()]
        lines += _comment(key, RECIPES[key])
        lines += [f"{key.dtype} = {{ {', '.join(pairs)} }}"] if key.dtype else pairs
    return "\n".join(lines) + "\n"
