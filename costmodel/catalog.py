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
def _tables(folder: str) -> dict[str, dict[str, Any]]:
    paths = sorted((PRESETS / folder).glob("*.toml"), key=lambda path: path.stem)
    return {path.stem: {"name": path.stem, **tomllib.loads(path.read_text("utf-8"))} for path in paths}


def names(folder: str) -> list[str]:
    return list(_tables(folder))


def find(folder: str, name: str) -> dict[str, Any] | None:
    """The preset with this name, alias or Hugging Face id, in any letter case."""
    for table in _tables(folder).values():
        if name.strip().lower() in map(str.lower, [table["name"], *table.get("aliases", ()), *table.get("hf_ids", ())]):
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
