"""The presets that ship with moeplan: one TOML file each under presets/."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from costmodel.calibration.profile import Profile
from costmodel.errors import unknown
from costmodel.specs import Engine, Gpu, Kernels, Model

PRESETS = Path(__file__).parent / "presets"


@cache
def _read(folder: str, name: str) -> dict[str, Any]:
    return {"name": name, **tomllib.loads((PRESETS / folder / f"{name}.toml").read_text("utf-8"))}


@cache
def names(folder: str) -> list[str]:
    return sorted(path.stem for path in (PRESETS / folder).glob("*.toml"))


def find(folder: str, name: str) -> dict[str, Any] | None:
    """The preset with this name, alias or Hugging Face id, in any letter case."""
    name = name.strip().lower()
    if name in names(folder):
        return _read(folder, name)
    for preset in names(folder):
        table = _read(folder, preset)
        if name in map(str.lower, [*table.get("aliases", ()), *table.get("hf_ids", ())]):
            return table
    return None


def _table(folder: str, what: str, name: str) -> dict[str, Any]:
    table = find(folder, name)
    if table is None:
        raise unknown(what, name, names(folder))
    return table


@cache
def model(name: str) -> Model:
    return Model.model_validate(_table("models", "model", name))


@cache
def gpu(name: str) -> Gpu:
    return Gpu.model_validate(_table("gpus", "GPU", name))


@cache
def engine(name: str) -> Engine:
    return Engine.model_validate(_table("engines", "engine", name))


@cache
def kernels(name: str) -> Kernels:
    table = _table("kernels", "kernel set", name)
    stand_in = _table("kernels", "kernel set", table["like"]) if "like" in table else {}
    return Kernels.model_validate(stand_in | table)


@cache
def profile() -> Profile:
    """The coefficients that `moeplan calibrate --from-scratch` fitted on public measurements."""
    return Profile.model_validate_json((PRESETS / "profile.json").read_text("utf-8"))
