"""The model behind a checkpoint's name in a launch line. Nothing is downloaded for it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from costmodel import catalog
from costmodel.errors import InputError
from costmodel.specs import WeightDtype
from moeplan.files.models import CONFIG

DTYPES: dict[str, WeightDtype] = {  # by a part of the name
    **dict.fromkeys(("nvfp4", "fp4"), "nvfp4"),
    **dict.fromkeys(("awq", "gptq", "int4", "w4a16", "w4afp8"), "int4"),
    "mxfp4": "mxfp4",
    "fp8": "fp8",
    "int8": "int8",
    "bf16": "bf16",
}
# After a preset's name, these words mean a model of another shape.
OTHER_MODELS = {"distill", "reap", "lite", "air", "vl", "flash", "mini"}


class Checkpoint(NamedTuple):
    model: str  # as --model takes it
    expert_dtype: WeightDtype | None = None
    is_guessed: bool = False


def checkpoint_of(names: Sequence[str], folders: Sequence[Path] = ()) -> Checkpoint:
    """The model behind a checkpoint's own name, or else behind the names that it is served under.

    `names` are in that order. A relative path starts in one of `folders`.
    """
    for name in names:
        if catalog.find("models", name):
            return Checkpoint(name)
        for folder in folders:
            if os.access(folder / name / CONFIG, os.R_OK):
                return Checkpoint(str((folder / name).absolute()))
    for name in names:
        for part in reversed(re.split(r"/|--", name)):  # a hub cache has models--owner--name/snapshots/hash
            if found := _preset_in(part.lower().replace("_", "-")):
                return found
    said = f"name the model {names[0]}, which is no preset" if names else "do not name the model"
    raise InputError(f"the launch files {said}. Give --model: a preset, its config.json, or its Hugging Face id.")


def _preset_in(text: str) -> Checkpoint | None:
    """The preset with the longest name that starts the text."""
    presets = map(catalog.model, catalog.names("models"))
    by_name = {
        name.rpartition("/")[2].lower(): preset
        for preset in presets
        for name in (preset.name, *preset.aliases, *preset.hf_ids)
    }
    for name in sorted(by_name, key=len, reverse=True):
        if text == name:
            return Checkpoint(by_name[name].name)
        if text.startswith(f"{name}-"):
            rest = text.removeprefix(name).split("-")
            dtypes = [DTYPES[word] for word in rest if word in DTYPES]
            return None if OTHER_MODELS & set(rest) else Checkpoint(by_name[name].name, min(dtypes, default=None), True)
    return None
